"""Folds BatchNorm into the convolution before it, as the runtimes' converters do."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from torch_qdq._checks import check_flags
from torch_qdq._compat import has_hooks, has_own_convolution
from torch_qdq.graph import QuantizedGraph
from torch_qdq.graph.folding import folded, norm_as_affine
from torch_qdq.nn import QuantizedLayer, model_tree
from torch_qdq.nn.layer_types import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, registered_base
from torch_qdq.preparation import eligibility
from torch_qdq.run.batches import Forward, checked_forward, cloned
from torch_qdq.run.dataflow import tensors_in, watching
from torch_qdq.run.modes import inspecting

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
    modules = model_tree.unwrapped(model).modules()
    if any(isinstance(each, QuantizedLayer | QuantizedGraph) for each in modules):
        raise ValueError("model is prepared already; call fold_batch_norm before prepare")
    with torch.inference_mode(False):
        result = model if inplace else model_tree.copy_of(model)
        inner = model_tree.unwrapped(result)
        with inspecting(inner):
            flow = _Flow(_convolutions(inner), _batch_norms(inner))
            pairs = flow.exclusive_pairs(inner, lambda: forward(inner, cloned(batch)))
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


class _Flow:
    """What reads each convolution's output, and each layer's own tensors, in one run."""

    def __init__(self, convolutions: list[nn.Module], norms: list[nn.Module]) -> None:
        self.convolutions, self.norms = convolutions, norms
        self.owners = {
            id(tensor): layer
            for layer in (*convolutions, *norms)
            for tensor in (*layer.parameters(), *layer.buffers())
        }
        self.producers = WeakTensorKeyDictionary()
        self.readers: dict[nn.Module, set[nn.Module | None]] = collections.defaultdict(set)
        self.sources: dict[nn.Module, set[nn.Module | None]] = collections.defaultdict(set)
        self.unsafe: set[nn.Module] = set()
        self.inside: nn.Module | None = None

    def exclusive_pairs(self, model: nn.Module, run: Callable[[], Any]) -> dict[Any, Any]:
        """Convolutions whose output goes to one BatchNorm alone, which takes nothing else."""
        with contextlib.ExitStack() as hooks:
            for layer in *self.convolutions, *self.norms:
                hooks.enter_context(layer.register_forward_pre_hook(self._enter))
                hooks.enter_context(layer.register_forward_hook(self._leave, prepend=True))
            with watching(model, self._note_call):
                result = run()
                self._note_reads([*self.producers.keys(), *tensors_in(result)])
        return {
            source: norm
            for norm in self.norms
            for source in self.sources[norm]
            if source is not None
            and (self.sources[norm], self.readers[source]) == ({source}, {norm})
            and self.unsafe.isdisjoint([source, norm])
        }

    def _enter(self, layer: nn.Module, args: Any) -> None:
        self.inside = layer
        self.sources[layer].add(self.producers.get(args[0]) if args else None)

    def _leave(self, layer: Any, args: Any, output: Tensor) -> None:
        self.inside = None
        if hasattr(layer, "kernel_size"):
            self.producers[output] = layer
            # Without a batch dimension, the BatchNorm takes positions for channels.
            if output.dim() != len(layer.kernel_size) + 2:
                self.unsafe.add(layer)

    def _note_call(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        self._note_reads(tensors_in(args, kwargs))

    def _note_reads(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor in self.producers:
                self.readers[self.producers[tensor]].add(self.inside)
            if (owner := self.owners.get(id(tensor))) not in (None, self.inside):
                self.unsafe.add(owner)


@torch.no_grad()
def _fold(convolution: Any, norm: Any) -> None:
    affine = norm_as_affine(norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps)
    weight, groups = convolution.weight, convolution.groups if convolution.transposed else None
    parameters: Any = folded(weight.double(), convolution.bias, *affine, groups)
    scaled, bias = (each.to(weight.dtype) for each in parameters)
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
