"""Finds the masks that a model is called with, and can give the masked inputs other padding."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_qdq._compat import tree_map_only
from torch_qdq.integrations import transformers
from torch_qdq.readers.mode import name_of
from torch_qdq.run.dataflow import hooked, tensors_in

MaskOf = Callable[[Any], Tensor | None]

# Each argument that masks a sequence, and those that may hold it.
_SEQUENCES = {
    "attention_mask": ("input_ids", "inputs_embeds"),
    "decoder_attention_mask": ("decoder_input_ids", "decoder_inputs_embeds"),
    "src_key_padding_mask": ("src",),
    "tgt_key_padding_mask": ("tgt",),
}


class NoPadding(BaseException):
    """Ends a run as soon as that is known. It is no error, so nobody is to handle it."""


class GivenMasks:
    """`found` has those of the last run that have padding, as [batch, tokens] and true there."""

    def __init__(self, model: nn.Module, *, can_stop: bool) -> None:
        self.found: list[Tensor] = []
        self._model, self._can_stop = model, can_stop
        self._names = {module: _parameters_of(module) for module in model.modules()}
        self._takers = {m for m, names in self._names.items() if _SEQUENCES.keys() & names}
        self.may_be_given = bool(self._takers) or "**" in self._names[model]

    @contextlib.contextmanager
    def attached(self, given: Tensor | None, *, changes_padding: bool) -> Iterator[None]:
        """`given` is the user's own, for the first input that it fits, in place of all others."""
        self.found, self._given = [] if given is None else [given], given
        self._other = _OtherPadding() if changes_padding else None
        modules = {self._model, *self._takers} if given is None else self._names
        hook = self._follow_names if given is None else self._follow_given
        hooks = hooked(modules, hook, before=True, prepend=True, with_kwargs=True)
        with self._other or contextlib.nullcontext(), hooks:
            yield

    def _follow_given(self, module: nn.Module, *arguments: Any) -> Any:
        mask = self._given
        if mask is None or not (fitting := _sequences_for(mask, tensors_in(arguments))):
            return None
        self._given = None
        return self._changed(arguments, fitting[0], mask)

    def _follow_names(self, module: nn.Module, *arguments: Any) -> Any:
        given = dict(zip(self._names[module], arguments[0], strict=False)) | arguments[1]
        for name in _SEQUENCES.keys() & given.keys():
            if (mask := _padding_in(name, given[name], module)) is None or not mask.any():
                continue
            self.found.append(mask)
            named = [given.get(each) for each in _SEQUENCES[name]]
            others = [each for key, each in given.items() if key != name]
            fitting = _sequences_for(mask, tensors_in(named) or tensors_in(others))
            if len(fitting) == 1:
                attention = (m for m in module.modules() if isinstance(m, nn.MultiheadAttention))
                has_tokens_first = "key" in name and not getattr(
                    next(attention, 0), "batch_first", 1
                )
                arguments = self._changed(
                    arguments, fitting[0], mask.T if has_tokens_first else mask
                )
        is_all_known = transformers.is_theirs(module) or self._takers <= {module}
        if module is self._model and self._can_stop and is_all_known and not self.found:
            raise NoPadding
        return arguments

    def _changed(self, arguments: Any, sequence: Tensor, mask: Tensor) -> Any:
        if self._other is None:
            return arguments
        other = self._other.of(sequence, next(layouts_of(mask, sequence)))
        return tree_map_only(Tensor, lambda each: other if each is sequence else each, arguments)


class _OtherPadding(TorchFunctionMode):
    """Tokens change only as they are embedded, because a model may look for its padding token."""

    def __init__(self) -> None:
        super().__init__()
        self._tokens: list[Tensor] = []  # Each is stacked on its padding.
        self._generator = torch.Generator().manual_seed(0)

    def of(self, sequence: Tensor, padded: Tensor) -> Tensor:
        if not sequence.is_floating_point():
            self._tokens.append(torch.stack([sequence, padded.expand_as(sequence).to(sequence)]))
            return sequence
        noise = torch.randn(sequence.shape, generator=self._generator, device="cpu")
        return torch.where(padded, noise.to(sequence), sequence)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) == "embedding" and len(args) > 1:
            indices, weight = sorted(args[:2], key=Tensor.is_floating_point)
            for both in [each.to(indices) for each in self._tokens]:
                for ours, at in both, both.transpose(1, -1):
                    if indices.flatten().equal(ours.flatten()):
                        other = ((ours + at) % len(weight)).reshape(indices.shape)
                        args = [other if each is indices else each for each in args]
        return func(*args, **(kwargs or {}))


def checked_mask(mask: object) -> Tensor | None:
    """From what the user's function returns to a mask that is true at the padding."""
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"mask must return None or a tensor of [batch, tokens], but got {found}")
    return None if mask is None else mask == 0


def layouts_of(mask: Tensor, tensor: Tensor) -> Iterator[Tensor]:
    """Each way in which the tensor may have the mask's tokens, in a shape that broadcasts to it."""
    mask, rank = mask.to(tensor.device), tensor.dim()
    for each in mask, mask.T:
        if tensor.shape[:2] == each.shape:
            yield each.reshape(*each.shape, *[1] * (rank - 2))
        if rank in (1, 2) and len(tensor) == each.numel():
            yield each.reshape(-1, *[1] * (rank - 1))
    for dim in range(2, rank):
        if (len(tensor), tensor.size(dim)) == mask.shape:
            yield mask.reshape(len(mask), *[1] * (dim - 1), -1, *[1] * (rank - 1 - dim))


def _sequences_for(mask: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    def is_sequence(each: Tensor) -> bool:
        if each.is_nested or each.dtype == torch.bool or not [*layouts_of(mask, each)]:
            return False
        return not (each.shape == mask.shape and each.equal((~mask).to(each)))

    return list(filter(is_sequence, tensors))


def _padding_in(name: str, mask: object, module: nn.Module) -> Tensor | None:
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return None
    is_declared = name.endswith("padding_mask") or transformers.is_theirs(module)
    if mask.size(0) == mask.size(1) and not is_declared:  # It may be one of [tokens, tokens].
        return None
    # torch marks the padding, and so does a mask that is added to the scores.
    if name.endswith("padding_mask") or not mask.any() or (mask < 0).any():
        return mask != 0
    # Elsewhere than in transformers it may mark the padding too, with which no row would begin.
    return mask == 0 if transformers.is_theirs(module) or mask[:, :1].all() else None


def _parameters_of(module: nn.Module) -> list[str]:
    forward = inspect.getattr_static(type(module), "forward")
    if not inspect.isfunction(forward):  # As in TorchScript.
        return []
    code = inspect.unwrap(forward).__code__
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    return [*names, *["**"] * bool(code.co_flags & inspect.CO_VARKEYWORDS)]
