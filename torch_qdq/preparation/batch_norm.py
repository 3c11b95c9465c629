"""Folds BatchNorm into the convolution before it, as the runtimes' converters do."""

import collections
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_qdq._checks import check_flags
from torch_qdq._compat import has_hooks, has_own_convolution
from torch_qdq._float64 import back_to, for_float64, in_float64
from torch_qdq.graph import QuantizedGraph
from torch_qdq.graph.folding import folded, norm_as_affine
from torch_qdq.nn import QuantizedLayer
from torch_qdq.nn.layer_types import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, registered_base
from torch_qdq.preparation import eligibility
from torch_qdq.run import models
from torch_qdq.run.batches import Forward, checked_forward
from torch_qdq.run.dataflow import Flow, TorchCall, hooked, watching
from torch_qdq.run.modes import inspecting
from torch_qdq.run.state import Snapshot, copied

_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_BACKWARD_HOOKS = "backward", "backward_pre"

M = TypeVar("M", bound=nn.Module)


def fold_batch_norm(
    model: M, batch: Any, *, forward: Forward | None = None, inplace: bool = False
) -> M:
    """Returns the model with each BatchNorm that follows a convolution folded into it.

    Call it before `prepare`, and after loading a checkpoint: it uses the running statistics, and
    leaves an Identity in the BatchNorm's place. A BatchNorm stays wherever folding could change
    a result, as with a hook, or with another reader of the convolution's output or weight.

    Args:
        model: A float model.
        batch: The model runs once on this, to show which BatchNorm is the only reader of which
            convolution.
        forward: As for `calibrate`.
        inplace: Changes `model` and not a copy.
    """
    forward = checked_forward(forward)
    check_flags(inplace=inplace)
    modules = models.unwrapped(model).modules()
    if any(isinstance(each, QuantizedLayer | QuantizedGraph) for each in modules):
        raise ValueError("model is prepared already; call fold_batch_norm before prepare")
    with torch.inference_mode(False):
        result = model if inplace else models.copy_of(model)
        inner = models.unwrapped(result)
        with inspecting(inner):
            state = Snapshot(inner)
            try:
                pairs = _exclusive_pairs(inner, forward, copied(batch, inner))
            finally:
                state.restore()
        for convolution, norm in pairs.items():
            _fold(convolution, norm)
    return result


def _convolutions(model: nn.Module) -> list[nn.Module]:
    """Those that do nothing but convolve, with parameters that are theirs alone."""
    owners = collections.Counter(
        id(parameter) for each in model.modules() for parameter in each.parameters(recurse=False)
    )
    return [
        layer
        for layer, obstacle in eligibility.obstacles(model).items()
        if (base := registered_base(type(layer))) in CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS
        and obstacle is None
        and not has_own_convolution(layer, base)
        and not has_hooks(layer, "forward", *_BACKWARD_HOOKS)
        and all(each is None or owners[id(each)] == 1 for each in (layer.weight, layer.bias))
    ]


def _batch_norms(model: nn.Module) -> list[nn.Module]:
    """Those that in eval mode do nothing but scale and shift by their running statistics."""
    plain = {cls.forward for cls in _NORMS}  # A subclass's forward may add an activation.
    return [
        each
        for each in model.modules()
        if type(each).forward in plain
        and "forward" not in vars(each)
        and not each.training
        and each.running_var is not None
        and not has_hooks(each, "forward", "forward_pre", *_BACKWARD_HOOKS)
    ]


def _exclusive_pairs(model: nn.Module, forward: Forward, batch: Any) -> dict[Any, Any]:
    """Convolutions whose output goes to one BatchNorm alone, which takes nothing else."""
    convolutions, norms = _convolutions(model), _batch_norms(model)
    outputs, own_tensors = Flow[nn.Module](), Flow[nn.Module]()
    sources: dict[nn.Module, set[Any]] = collections.defaultdict(set)
    inside: list[nn.Module] = []

    def enter(layer: nn.Module, args: Any) -> None:
        inside.append(layer)
        sources[layer].add(outputs.tag_of(args[0]) if args else None)

    def leave(layer: Any, args: Any, output: Tensor) -> None:
        inside.clear()
        if hasattr(layer, "kernel_size"):
            outputs.tags[output] = layer
            # Without a batch dimension, the BatchNorm takes positions for channels.
            if output.dim() != len(layer.kernel_size) + 2:
                outputs.readers[layer].add(None)

    def see(call: Any) -> None:
        for flow in outputs, own_tensors:
            flow.see(call, *inside[-1:])

    layers = *convolutions, *norms
    for layer in layers:
        own_tensors.tags.update(dict.fromkeys((*layer.parameters(), *layer.buffers()), layer))
    with (
        hooked(layers, enter, before=True),
        hooked(layers, leave, prepend=True),
        watching(model, see) as returned,
    ):
        returned.append(forward(model, batch))
        see(TorchCall("return", tuple(returned), {}, None))
        outputs.end()
    return {
        source: norm
        for norm in norms
        for source in sources[norm] - {None}
        if (sources[norm], outputs.readers[source]) == ({source}, {norm})
        and all(own_tensors.readers[each] <= {each} for each in (source, norm))
    }


@torch.no_grad()
def _fold(convolution: Any, norm: Any) -> None:
    affine = norm_as_affine(norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps)
    weight, groups = convolution.weight, convolution.groups if convolution.transposed else None
    bias = None if convolution.bias is None else for_float64(convolution.bias)
    parameters: Any = folded(in_float64(weight), bias, *affine, groups)
    scaled, bias = (back_to(weight.device, weight.dtype, each) for each in parameters)
    if not weight.is_meta and not (scaled.isfinite().all() and bias.isfinite().all()):
        return  # As may happen in float16.
    weight.copy_(scaled)
    if convolution.bias is None:
        convolution.bias = nn.Parameter(bias, weight.requires_grad)
    else:
        convolution.bias.copy_(bias)
    _make_identity(norm)


def _make_identity(norm: nn.Module) -> None:
    """In place, as a model may also reach it through a plain list, or read its attributes."""
    norm.__class__ = nn.Identity
    for members in norm.named_children, norm.named_parameters, norm.named_buffers:
        for name in dict(members()):
            delattr(norm, name)
