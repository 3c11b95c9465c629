"""Sorts a float model's layers, activations and weights by what `prepare` can do with them."""

from typing import Any

from torch import nn

from torch_qdq.integrations import adapters
from torch_qdq.nn import Table, model_tree
from torch_qdq.preparation import eligibility
from torch_qdq.preparation.own_weights import OwnWeight, own_weights


class Candidates:
    """Each is a module or an `OwnWeight`. What merging an adapter removes is none.

    Attributes:
        names: All those of each, and of every other module.
        layers: Those of known types that can be quantized.
        obstacles: Why the others cannot.
        activations: Those that can be tables.
        own_weights: The parameters outside `layers` and embeddings.
        readable: Those of them that can be quantized.
    """

    def __init__(self, model: nn.Module, *, embeddings: bool, all_weights: bool) -> None:
        self.names = dict[Any, list[str]](model_tree.names_by_module(model))
        merged_away = adapters.modules_of_adapters(model)
        known = {
            layer: obstacle
            for layer, obstacle in eligibility.obstacles(model, all_weights=all_weights).items()
            if layer not in merged_away and (embeddings or not eligibility.is_embedding(layer))
        }
        self.layers = [each for each, obstacle in known.items() if obstacle is None]
        self.obstacles = {each: obstacle for each, obstacle in known.items() if obstacle}

        in_tables = {table.fn for table in model_tree.modules_of(model, Table).values()}
        self.activations = [
            each
            for each in model.modules()
            if eligibility.is_table_activation(each) and each not in in_tables
        ]

        taken = {*merged_away, *self.layers}
        others = (m for m in model.modules() if m not in taken and not eligibility.is_embedding(m))
        self.own_weights = [each for module in others for each in own_weights(module)]
        self.readable = [w for w in self.own_weights if all_weights and w.obstacle is None]
        for each in self.own_weights:
            self.names[each] = [model_tree.joined(n, each.path) for n in self.names[each.module]]

    @property
    def quantizable(self) -> list[Any]:
        return [*self.layers, *self.activations, *self.readable]


def module_of(candidate: Any) -> nn.Module:
    return candidate.module if isinstance(candidate, OwnWeight) else candidate
