"""Finds a state that a model assigns for its next call, which a trace would freeze."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_qdq._compat import tree_leaves
from torch_qdq.nn.model_tree import joined

Tensors = dict[int, Tensor]  # By identity. Holding them keeps that theirs.


class _Following(TorchFunctionMode):
    """`read` has each tensor that an op has computed with, and `varying` those of the inputs."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.read: Tensors = {}
        self.varying = _by_identity(inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if results := _by_identity(tree_leaves(result)):
            self.read |= (operands := _by_identity(tree_leaves((args, kwargs))))
            if not self.varying.keys().isdisjoint(operands):
                self.varying |= results
        return result


@contextlib.contextmanager
def refusing_carried_state(model: nn.Module, inputs: list[Tensor]) -> Iterator[None]:
    """A cache that the input plays no part in is none, nor is a result that is only stored."""
    before = {} if model.training else _held_by(model)
    if not before:
        yield
        return
    with _Following(inputs) as following:
        yield
    for name, new in _held_by(model).items():
        is_replaced = name in before and new is not before[name]
        if is_replaced and id(before[name]) in following.read and id(new) in following.varying:
            raise ValueError(
                f"it keeps a state in {name!r} for its next call, which a graph cannot do. Make "
                "that an argument and a result"
            )


def _held_by(model: nn.Module) -> dict[str, Tensor]:
    attributes = {
        joined(path, name): each
        for path, module in model.named_modules()
        for name, each in vars(module).items()
        if isinstance(each, Tensor)
    }
    return attributes | dict(model.named_buffers())


def _by_identity(values: Iterable[Any]) -> Tensors:
    return {id(each): each for each in values if isinstance(each, Tensor)}
