"""Lets each run start from the same state, of the batch and of the model."""

import collections
import contextlib
import copy
import operator
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_qdq._compat import MODULE_INTERNALS, tree_map_only
from torch_qdq.graph.structure import CONSTANTS
from torch_qdq.integrations.transformers import HOOK_FLAGS
from torch_qdq.nn import Quantizer
from torch_qdq.nn.refinement import Refinement

# Their objects are machinery, such as hooks, locks and loggers, and no state of the model's.
_LIBRARIES = {"torch", "torch_qdq", "accelerate", *sys.stdlib_module_names} - {"__main__"}
# The last two are what readers have learned of the model for `convert`.
_NO_STATE = {*MODULE_INTERNALS, *HOOK_FLAGS, "has_run", "read_along"}
_SEQUENCES = list, collections.deque


class _CloningTensors(TorchFunctionMode):
    """`deepcopy` refuses a tensor that has a history."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def copied(value: Any, model: nn.Module | None = None) -> Any:
    """Also the objects within, such as a cache, but not the parts of `model`."""
    copies: dict[int, Any] = {}

    def copy_of(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf if isinstance(leaf, nn.Parameter) else leaf.clone()
        parts = {} if model is None else {id(each): each for each in model.modules()}
        try:
            with _CloningTensors():
                return copy.deepcopy(leaf, parts)
        except (TypeError, copy.Error):  # Such as an open file.
            return leaf

    def once(leaf: Any) -> Any:
        if id(leaf) not in copies:
            copies[id(leaf)] = copy_of(leaf)
        return copies[id(leaf)]

    return tree_map_only(lambda leaf: not isinstance(leaf, CONSTANTS), once, value)


class Snapshot:
    """Of the buffers and attributes of a model's modules, and of all that those hold."""

    def __init__(self, model: nn.Module) -> None:
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._holders: list[tuple[Any, Any, Any]] = []  # Each with the keys that do not count.
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._seen: set[int] = set()
        for module in model.modules():
            is_wrapper = type(module).__module__.startswith("torch.distributed")
            if not (is_wrapper or isinstance(module, Quantizer | Refinement)):
                self._take(vars(module), _NO_STATE)

    def has_changed(self) -> bool:
        """Not for a tensor that is computed anew, as pruning does with a weight."""
        has_drawn = any(not each.get_state().equal(state) for each, state in self._generators)
        return has_drawn or any(self._changed_tensors()) or any(self._changed_holders(_is_same))

    def restore(self) -> None:
        with torch.inference_mode():  # Which may write to any tensor.
            for tensor, value in self._changed_tensors():
                tensor.copy_(value)
        for generator, state in self._generators:
            generator.set_state(state)
        for holder, items, ignored in self._changed_holders(operator.is_):
            if isinstance(holder, dict):
                for key in holder.keys() - items.keys() - ignored:
                    del holder[key]
                holder.update(items)
            else:
                holder.clear()
                holder.extend(items.values())

    def _take(self, value: Any, ignored: Any = frozenset()) -> None:
        if isinstance(value, (*CONSTANTS, nn.Module, type)) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, np.ndarray):
            with contextlib.suppress(TypeError, ValueError):  # Of a kind that torch has not.
                self._take(torch.from_numpy(value) if value.flags.writeable else None)
        elif isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
        elif type(value) is Tensor:
            if _has_values(value):
                self._tensors.append((value, value.detach().clone()))
        elif isinstance(value, (dict, tuple, *_SEQUENCES)):
            items = _items_of(value, ignored)
            if not isinstance(value, tuple):
                self._holders.append((value, items, ignored))
            for each in items.values():
                self._take(each)
        elif hasattr(value, "__dict__") and not isinstance(value, Tensor | type(sys)):
            library = type(value).__module__.partition(".")[0]
            if library not in _LIBRARIES or library in ("types", "argparse"):
                self._take(vars(value))

    def _changed_tensors(self) -> Iterator[tuple[Tensor, Tensor]]:
        for tensor, value in self._tensors:
            is_like = (tensor.shape, tensor.device) == (value.shape, value.device)
            if is_like and not (tensor.equal(value) or tensor.allclose(value, 0, 0, True)):
                yield tensor, value

    def _changed_holders(self, is_same: Any) -> Iterator[tuple[Any, Any, Any]]:
        for holder, items, ignored in self._holders:
            now = _items_of(holder, ignored)
            if now.keys() != items.keys() or not all(map(is_same, now.values(), items.values())):
                yield holder, items, ignored


def _is_same(a: Any, b: Any) -> bool:
    are_plain = a is not b and all(type(each) is Tensor and _has_values(each) for each in (a, b))
    return (a.dtype, a.device) == (b.dtype, b.device) and a.equal(b) if are_plain else a is b


def _has_values(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)


def _items_of(holder: Any, ignored: Any) -> dict[Any, Any]:
    items = holder.items() if isinstance(holder, dict) else enumerate(holder)
    return {key: each for key, each in items if key not in ignored}
