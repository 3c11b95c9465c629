"""Tells the real tokens of a batch from its padding, whose values mean nothing."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.graph import QuantizedOp, WeightedOp
from torch_qdq.nn.layer_types import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from torch_qdq.nn.model_tree import modules_of
from torch_qdq.readers import QuantizedWeight, WeightReader
from torch_qdq.run.dataflow import tensors_in

MaskOf = Callable[[Any], Tensor | None]

# In transformers and torch.nn: each argument that masks a sequence, and those that hold it.
_OWN_SEQUENCES = {
    "attention_mask": ("input_ids", "inputs_embeds"),
    "src_key_padding_mask": ("src",),
    "tgt_key_padding_mask": ("tgt",),
}
_SEQUENCES = _OWN_SEQUENCES | {
    "decoder_attention_mask": ("decoder_input_ids", "decoder_inputs_embeds", "labels"),
    "encoder_attention_mask": ("encoder_hidden_states",),
    "memory_key_padding_mask": ("memory",),
}
_COMPANIONS = {"labels", "position_ids", "token_type_ids"}  # Of a sequence, and not another one.
_IMAGES = "pixel_values"  # A vision tower's patches are no tokens, even if there are as many.


class Padding:
    """Follows the masks that a model's modules are called with, or those that `mask` gives.

    A tensor has tokens if it begins with a mask's two sizes, in either order or flattened. To drop
    a real token does far more harm than to keep padding, so any doubt is settled for keeping.
    """

    def __init__(self, model: nn.Module, mask: MaskOf | None) -> None:
        if mask is not None and not callable(mask):
            raise TypeError(f"mask must be callable as mask(batch), but got {type(mask).__name__}")
        self._model, self._mask_of = model, mask
        attention = modules_of(model, nn.MultiheadAttention).values()
        # Within itself, attention always has the tokens first.
        self._has_tokens_first = any(
            not each.batch_first or isinstance(each, WeightReader) for each in attention
        )
        self._convolves = any(op.is_convolution for op in modules_of(model, WeightedOp).values())
        self._outermost: list[Tensor] = []  # These go on to hold for heads and outputs.
        self._scopes: list[list[Tensor] | None] = []
        self._outermost_arguments: dict[str, Any] = {}

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in self._model.modules() if self._mask_of is None else ():
                names = _parameters_of(type(module))
                if module is self._model or not {*_OWN_SEQUENCES, _IMAGES}.isdisjoint(names):
                    hooks.enter_context(
                        module.register_forward_pre_hook(self._enter, with_kwargs=True)
                    )
                    hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def start(self, batch: Any) -> None:
        """Call it before each run."""
        mask = None if self._mask_of is None else self._mask_of(batch)
        if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
            found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
            raise ValueError(
                f"mask must return None or a tensor of [batch, tokens], but got {found}"
            )
        self._outermost, self._scopes = [] if mask is None else [mask != 0], []

    def real_positions(self, tensor: Tensor) -> Tensor | None:
        """A mask for the tensor's first one or two dimensions. None if nothing is padding."""
        scope = self._innermost()
        masks = self._outermost if scope is None else scope
        fitted = [
            fit.to(tensor.device) for each in masks if (fit := self._fit(each, tensor)) is not None
        ]
        real = functools.reduce(torch.logical_or, fitted) if fitted else None
        return None if real is None or real.all() else real

    def blanked(self, tensor: Tensor, layer: Any) -> Tensor:
        """An input or output of `layer` with NaN for its padding, which statistics pass over."""
        if isinstance(layer, QuantizedWeight):
            return tensor if layer.is_stack else self._blanked(tensor)  # Experts sort the tokens.
        if isinstance(layer, QuantizedOp):
            # Within a graph, the second size may count channels or heads, and equal the mask's.
            is_plain = tensor.dim() == 2 or (tensor.dim() == 3 and tensor.size(1) != tensor.size(2))
            return self._blanked(tensor) if is_plain and not self._convolves else tensor
        if not isinstance(layer, CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS):
            return self._blanked(tensor)
        # A wider kernel carries the padding's values into real tokens, so they do matter.
        is_pointwise = getattr(layer, "kernel_size", None) == (1,) and tensor.dim() == 3
        return self._blanked(tensor.mT).mT if is_pointwise else tensor

    def _blanked(self, tensor: Tensor) -> Tensor:
        real = self.real_positions(tensor) if tensor.is_floating_point() else None
        if real is None:
            return tensor
        return tensor.where(
            real.reshape(*real.shape, *[1] * (tensor.dim() - real.dim())), torch.nan
        )

    def _fit(self, mask: Tensor, tensor: Tensor) -> Tensor | None:
        if tensor.dim() == 2:
            fits = [each.flatten() for each in (mask, mask.T) if len(tensor) == mask.numel()]
        else:
            fits = [each for each in (mask, mask.T) if each.shape == tensor.shape[:2]]
        if len(fits) == 2 and self._has_tokens_first:  # Such a model may use both orders.
            return fits[0] | fits[1]
        return fits[0] if fits else None

    def _innermost(self) -> list[Tensor] | None:
        return next((each for each in reversed(self._scopes) if each is not None), None)

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        names = _parameters_of(type(module))
        given = dict(zip(names, args, strict=False)) | kwargs
        if not self._scopes:
            self._outermost_arguments = given | {"*": args[len(names) :]}
        is_users_own = not any(
            each.__module__.startswith("transformers.") for each in type(module).__mro__
        )
        masks = {
            name: mask
            for name in _SEQUENCES
            if (name in names or name in given) and (mask := _real_tokens(name, given)) is not None
        }
        scope: list[Tensor] | None = None if given.get(_IMAGES) is None else []
        if not masks.keys().isdisjoint(_OWN_SEQUENCES):
            scope = [] if is_users_own and _is_in_doubt(masks, given) else list(masks.values())
        if scope and self._innermost() is None:
            is_whole_model = not self._scopes
            if is_whole_model or not _has_another_sequence(masks, self._outermost_arguments):
                self._outermost += scope
        self._scopes.append(scope)

    def _leave(self, *call: Any) -> None:
        del self._scopes[-1:]


def _parameters_of(cls: type[nn.Module]) -> list[str]:
    forward = inspect.getattr_static(cls, "forward")
    if not inspect.isfunction(forward):  # As in TorchScript.
        return []
    return _named_parameters(forward)[1:]


@functools.lru_cache(maxsize=1024)
def _named_parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _is_in_doubt(masks: dict[str, Tensor], given: dict[str, Any]) -> bool:
    """Outside transformers, an `attention_mask` may be true at the padding, which comes last."""
    may_be_inverted = "attention_mask" in masks and not masks["attention_mask"][:, :1].all()
    return may_be_inverted or _has_another_sequence(masks, given)


def _has_another_sequence(masks: dict[str, Tensor], given: dict[str, Any]) -> bool:
    """Whether more arguments have the masks' sizes than there are masks."""
    sizes = {shape for each in masks.values() for shape in (each.shape, each.T.shape)}
    others = [
        each
        for name, each in given.items()
        if name not in _COMPANIONS and not name.endswith("mask")
    ]
    sequences = [
        each for each in tensors_in(others) if not each.is_nested and each.shape[:2] in sizes
    ]
    return len(sequences) > len(masks)


def _real_tokens(name: str, given: dict[str, Any]) -> Tensor | None:
    mask = given.get(name)
    if mask is None:  # A sequence with no padding, which another's mask must not cover.
        holders = (given.get(each) for each in _SEQUENCES[name])
        data = next((each for each in holders if isinstance(each, Tensor)), None)
        if data is None or data.dim() < 2 or data.is_nested:
            return None
        return data.new_ones(data.shape[:2], dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return None
    # torch marks the padding, and so does a mask that is added to the scores.
    marks_padding = name.endswith("padding_mask") or not mask.any() or bool((mask < 0).any())
    return mask == 0 if marks_padding else mask != 0
