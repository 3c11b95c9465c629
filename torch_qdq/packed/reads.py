"""Finds the layers whose float weight a run reads outside their own call.

The simulation quantizes no such read, so a packed weight would give it other values.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_qdq.nn import QuantizedLayer, model_tree
from torch_qdq.readers.mode import name_of

_LIKE_ANOTHER = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


class _Watcher(TorchFunctionMode):
    def __init__(self, see: Callable[[Any], None]) -> None:
        super().__init__()
        self.see = see

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple | list) and not isinstance(result, torch.Size):
            for each in read_by(name_of(func), (*args, *(kwargs or {}).values())):
                for leaf in each if isinstance(each, tuple | list) else (each,):
                    self.see(leaf)
        return result


def read_by(name: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Without those that only lend their shape, dtype or device."""
    if name.partition("_")[0] == "new" or name.endswith("_like"):
        return arguments[1:]
    return arguments[:1] if name in _LIKE_ANOTHER else arguments


def layers_without_readers(model: nn.Module) -> list[QuantizedLayer]:
    layers = model_tree.modules_of(model, QuantizedLayer).values()
    return [each for each in layers if each.weight_quantizer is not None and not each.has_reader]


@contextlib.contextmanager
def noting_reads(model: nn.Module, found: set[Any]) -> Iterator[None]:
    """Adds them to `found`. Layers that share a weight cannot be told apart."""
    weights = {layer: layer.placed_weights()[0].tensors for layer in layers_without_readers(model)}
    layers = collections.defaultdict(set)
    for layer, tensors in weights.items():
        for each in tensors:
            layers[id(each)].add(layer)
    # A float module that is tied to a layer keeps its own weight.
    holders = collections.defaultdict(set, {key: set[Any](each) for key, each in layers.items()})
    for module in model.modules():
        if not isinstance(module, nn.utils.parametrize.ParametrizationList):
            for key in layers.keys() & map(id, module.parameters(recurse=False)):
                holders[key].add(module)
    running: set[nn.Module] = set()

    def see(value: Any) -> None:
        if id(value) in layers and running.isdisjoint(holders[id(value)]):
            found.update(layers[id(value)])

    with contextlib.ExitStack() as stack:
        for module in set().union(*holders.values()):
            enter, leave = module.register_forward_pre_hook, module.register_forward_hook
            stack.enter_context(enter(lambda each, _: running.add(each), prepend=True))
            stack.enter_context(leave(lambda each, *_: running.discard(each), always_call=True))
        if layers:
            stack.enter_context(_Watcher(see))
        yield
