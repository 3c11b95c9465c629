"""Tells the real tokens of a batch from its padding, whose values mean nothing."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.nn.layer_types import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from torch_qdq.workflow.model_tree import modules_of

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
_IMAGES = "pixel_values"  # A vision tower's patches are no tokens, even if there are as many.


class Padding:
    """Follows the masks that a model's modules are called with, or those that `mask` gives.

    A tensor has tokens if it begins with a mask's two sizes, in either order or flattened. If the
    masks of two sequences fit, a position that either takes as real is kept.
    """

    def __init__(self, model: nn.Module, mask: MaskOf | None) -> None:
        if mask is not None and not callable(mask):
            raise TypeError(f"mask must be callable as mask(batch), but got {type(mask).__name__}")
        self._model, self._mask_of = model, mask
        attention = modules_of(model, nn.MultiheadAttention).values()
        self._has_tokens_first = any(not each.batch_first for each in attention)
        self._outermost: list[Tensor] = []  # These go on to hold for heads and outputs.
        self._scopes: list[list[Tensor] | None] = []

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
        orders = [mask.T, mask] if self._has_tokens_first else [mask, mask.T]
        if tensor.dim() == 2:
            return orders[0].flatten() if len(tensor) == mask.numel() else None
        return next((each for each in orders if each.shape == tensor.shape[:2]), None)

    def _innermost(self) -> list[Tensor] | None:
        return next((each for each in reversed(self._scopes) if each is not None), None)

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        names = _parameters_of(type(module))
        given = dict(zip(names, args, strict=False)) | kwargs
        masks = {
            name: mask
            for name in _SEQUENCES
            if (name in names or name in given) and (mask := _real_tokens(name, given)) is not None
        }
        has_own = not masks.keys().isdisjoint(_OWN_SEQUENCES)
        scope = list(masks.values()) if has_own else [] if given.get(_IMAGES) is not None else None
        if scope and self._innermost() is None:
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
