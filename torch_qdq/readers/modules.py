"""The modules that `prepare(all_weights=True)` makes of those that read a weight by themselves."""

from functools import partial
from typing import Any

import torch
from torch import nn

from torch_qdq._compat import COMPILES_FUNCTION_MODES
from torch_qdq.nn import QuantizedLayer
from torch_qdq.nn.host import Host, PlacedWeight
from torch_qdq.nn.mixins import like_forward_of
from torch_qdq.nn.place import Parameters, Place
from torch_qdq.readers.mode import Quantizing, Reachable

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential


class WeightReader(Host):
    """`prepare` gives a module a subclass of this and of its own class, under the same name.

    Its `forward` is the original one. While that runs, its own weights and those of its
    children are quantized wherever they enter a product. Each of its own has a `Place` among its
    children, whose `alias` is the parameter's name.
    """

    has_run = False  # Outside a compiler, so that its places know what it reads.

    @classmethod
    def members_for(cls, float_class: Any) -> dict[str, Any]:
        @like_forward_of(float_class)
        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            mode = Quantizing(self, weights_within_reach(self))
            with mode:
                output = float_class.forward(self, *args, **kwargs)
            if not torch.compiler.is_compiling():
                vars(self)["has_run"] = True
            return mode.with_idle_gains(output)

        return {"forward": forward if COMPILES_FUNCTION_MODES else torch.compiler.disable(forward)}

    def placed_weights(self) -> list[PlacedWeight]:
        def floats(path: str) -> Parameters:
            return self.get_parameter(path), None

        own = [(place, place.alias) for place, *_ in _own_weights(self)]
        found = [PlacedWeight(place, self, [path], partial(floats, path)) for place, path in own]
        return super().placed_weights() + found


def weights_within_reach(module: nn.Module) -> list[Reachable]:
    found = _own_weights(module)
    for child in module.children():
        if isinstance(child, _CONTAINERS) and not isinstance(child, WeightReader):
            found += weights_within_reach(child)
            continue
        # A wrapper, such as an adapter, may show its layer's weight as its own.
        is_wrapper = isinstance(getattr(type(child), "weight", None), property)
        for layer in [child, *(child.children() if is_wrapper else ())]:
            if isinstance(layer, QuantizedLayer) and layer.has_reader:
                found.append((layer, layer, "weight", getattr(child, "merge_adapters", None)))
        found += _own_weights(child)
    return found


def _own_weights(module: nn.Module) -> list[Reachable]:
    found: list[Reachable] = []
    for child in module.children():
        if isinstance(child, Place) and child.alias:
            holder, _, attribute = child.alias.rpartition(".")
            found.append((child, getattr(module, holder) if holder else module, attribute, None))
    return found
