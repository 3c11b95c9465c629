"""Finds the layers whose float weight a run reads outside their own call.

The simulation quantizes no such read, so a packed weight would give it other values.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from torch_qdq.nn import QuantizedLayer, model_tree
from torch_qdq.run.dataflow import TorchCall, Watcher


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

    def see(call: TorchCall) -> None:
        for each in call.read if isinstance(call.result, Tensor | tuple | list) else ():
            for value in each if isinstance(each, tuple | list) else (each,):
                if id(value) in layers and running.isdisjoint(holders[id(value)]):
                    found.update(layers[id(value)])

    with contextlib.ExitStack() as stack:
        for module in set().union(*holders.values()):
            enter, leave = module.register_forward_pre_hook, module.register_forward_hook
            stack.enter_context(enter(lambda each, _: running.add(each), prepend=True))
            stack.enter_context(leave(lambda each, *_: running.discard(each), always_call=True))
        if layers:
            stack.enter_context(Watcher(see))
        yield
