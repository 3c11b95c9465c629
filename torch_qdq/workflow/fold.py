"""Folds BatchNorm into the convolution before it, as the runtimes' converters do."""

import collections
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from torch_qdq._checks import check_flags
from torch_qdq.nn import QuantizedLayer
from torch_qdq.workflow import survey
from torch_qdq.workflow.dataflow import exclusive_pairs
from torch_qdq.workflow.running import Forward, checked_forward, cloned, inspecting

M = TypeVar("M", bound=nn.Module)


def fold_batch_norm(
    model: M, batch: Any, *, forward: Forward | None = None, inplace: bool = False
) -> M:
    """Returns the model with each BatchNorm that follows a convolution folded into it.

    Call it before `prepare`, and after loading a checkpoint: it uses the running statistics, and
    leaves an Identity in the BatchNorm's place.

    Args:
        model: A float model.
        batch: The model runs once on this, to show which BatchNorm is the only reader of which
            convolution.
        forward: As for `calibrate`.
        inplace: Changes `model` and not a copy.
    """
    forward = checked_forward(forward)
    check_flags(inplace=inplace)
    if survey.modules_of(survey.unwrapped(model), QuantizedLayer):
        raise ValueError("model is prepared already; call fold_batch_norm before prepare")
    result = model if inplace else survey.copy_of(model)
    inner = survey.unwrapped(result)
    with inspecting(inner):
        pairs = exclusive_pairs(
            inner, lambda: forward(inner, cloned(batch)), _convolutions(inner), _batch_norms(inner)
        )
    for convolution, norm in pairs.items():
        _fold(convolution, norm)
        survey.replace_module(inner, norm, nn.Identity().train(norm.training))
    return result


def _convolutions(model: nn.Module) -> list[nn.Module]:
    """Those with a plain forward, and parameters that are theirs alone."""
    owners = collections.Counter(
        id(parameter) for each in model.modules() for parameter in each.parameters(recurse=False)
    )
    return [
        layer
        for layer, obstacle in survey.obstacles(model).items()
        if isinstance(layer, _ConvNd)
        and obstacle is None
        and all(each is None or owners[id(each)] == 1 for each in (layer.weight, layer.bias))
    ]


def _batch_norms(model: nn.Module) -> list[nn.Module]:
    # A subclass's forward may add an activation.
    plain = _BatchNorm.forward, nn.SyncBatchNorm.forward
    norms = survey.modules_of(model, _BatchNorm).values()
    return [each for each in norms if type(each).forward in plain and each.running_var is not None]


@torch.no_grad()
def _fold(convolution: Any, norm: Any) -> None:
    # Not torch's fuse_conv_bn_weights, which fails on a ConvTranspose with groups.
    gain = (norm.running_var.double() + norm.eps).rsqrt()
    if norm.weight is not None:
        gain = gain * norm.weight
    bias = ((0 if convolution.bias is None else convolution.bias) - norm.running_mean) * gain
    if norm.bias is not None:
        bias = bias + norm.bias

    weight, groups = convolution.weight, convolution.groups
    if convolution.transposed:
        gain = gain.view(groups, -1).repeat_interleave(len(weight) // groups, 0)
    weight.copy_(weight * gain.view(*gain.shape, *[1] * (weight.dim() - gain.dim())))
    if convolution.bias is None:
        convolution.bias = nn.Parameter(bias.to(weight.dtype), weight.requires_grad)
    else:
        convolution.bias.copy_(bias)
