"""Finds a state that a model assigns for its next call, which a trace would freeze."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq._compat import MODULE_INTERNALS, tree_leaves
from torch_qdq.graph import structure
from torch_qdq.nn.model_tree import joined
from torch_qdq.run import models, modes
from torch_qdq.run.dataflow import TorchCall, Watcher

Tensors = dict[int, Tensor]  # By identity. Holding them keeps that theirs.


class _Following:
    """`read` has each tensor that an op has computed with, and `varying` those of the inputs."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.read: Tensors = {}
        self.varying = _by_identity(inputs)

    def see(self, call: TorchCall) -> None:
        written = call.args[:1] if call.name == "setitem" else tree_leaves(call.result)
        if results := _by_identity(written):
            self.read |= (operands := _by_identity(tree_leaves(call.read)))
            if not self.varying.keys().isdisjoint(operands):
                self.varying |= results


def refuse_carried_state(model: nn.Module, arguments: Any, inputs: list[Tensor]) -> None:
    """Calls a copy twice, as a state may start as None.

    A cache that the input plays no part in is none, nor is a result that is only stored.
    """
    model = models.copy_of(model, shares_parameters=True)

    def call() -> _Following:
        tensors = [each.detach().clone() for each in inputs]
        args, kwargs = structure.filled(arguments, iter(tensors))
        following, devices = _Following(tensors), modes.accelerators_of(tensors)
        random = modes.drawing_from(modes.random_state(devices), devices)
        with torch.no_grad(), random, Watcher(following.see):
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
