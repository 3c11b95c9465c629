"""Finds a state that a model assigns for its next call, which a trace would freeze."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_qdq._compat import MODULE_INTERNALS, tree_leaves
from torch_qdq.graph import structure
from torch_qdq.nn.model_tree import joined
from torch_qdq.packed.reads import read_by
from torch_qdq.readers.mode import name_of
from torch_qdq.run import models, modes

Tensors = dict[int, Tensor]  # By identity. Holding them keeps that theirs.


class _Following(TorchFunctionMode):
    """`read` has each tensor that an op has computed with, and `varying` those of the inputs."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.read: Tensors = {}
        self.varying = _by_identity(inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), name_of(func)
        if results := _by_identity(args[:1] if name == "__setitem__" else tree_leaves(result)):
            operands = _by_identity(tree_leaves(read_by(name, (*args, *(kwargs or {}).values()))))
            self.read |= operands
            if not self.varying.keys().isdisjoint(operands):
                self.varying |= results
        return result


def refuse_carried_state(model: nn.Module, arguments: Any, inputs: list[Tensor]) -> None:
    """Calls a copy twice, as a state may start as None.

    A cache that the input plays no part in is none, nor is a result that is only stored.
    """
    model = models.copy_of(model, shares_parameters=True)

    def call() -> _Following:
        tensors = [each.detach().clone() for each in inputs]
        args, kwargs = structure.filled(arguments, iter(tensors))
        devices = {each.device for each in tensors if each.is_cuda}
        random = modes.drawing_from(modes.random_state(devices), devices)
        with torch.no_grad(), random, _Following(tensors) as following:
            model.forward(*args, **kwargs)
        return following

    before, first = held_by(model), call()
    states = {k: held for k, held in held_by(model).items() if k in first.varying.keys() - before}
    for key in states.keys() & (call().read if states else ()):
        raise ValueError(
            f"it keeps a state in {states[key][0]!r} for its next call, which a graph cannot do. "
            "Make that an argument and a result"
        )


def held_by(model: nn.Module) -> dict[int, tuple[str, Tensor]]:
    """By identity, its buffers and the tensors in its attributes, each with that name."""
    held = [
        (joined(path, name), leaf)
        for path, module in model.named_modules()
        for name, each in vars(module).items()
        if name not in MODULE_INTERNALS
        for leaf in tree_leaves(each)
        if isinstance(leaf, Tensor)
    ]
    return {id(each): (name, each) for name, each in (*held, *model.named_buffers())}


def _by_identity(values: Iterable[Any]) -> Tensors:
    return {id(each): each for each in values if isinstance(each, Tensor)}
