"""Writes the overrides that prepare a model again as it is, but for its weights' widths.

They take the place of those that it was prepared with, so each place gets all of its settings.
"""

import collections
import glob
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from torch_qdq.graph import QuantizedGraph
from torch_qdq.nn import Table, model_tree
from torch_qdq.nn.place import Place
from torch_qdq.preparation import eligibility
from torch_qdq.preparation.patterns import NameIndex

Options = dict[str, Any]


def overrides_for(model: nn.Module, widths: Mapping[Place, int]) -> dict[str, Options | None]:
    """`widths` has an entry for each place that has a quantized weight."""
    entries: dict[str, Options | None] = dict.fromkeys(_left_in_float(model))
    for name, place in model_tree.places_of(model).items():
        if (settings := place.prepared_with) is not None:
            options = entries[name] = settings.options()
            if place in widths:
                options["weights"] = replace(options["weights"], num_bits=widths[place])
            elif settings.weights is not None:  # It has no weight.
                del options["weights"]
            if not (place.is_whole_layer or settings.outputs):  # In a graph, the kernel decides.
                del options["outputs"]
            if settings.target.integer_only and _is_widened(place, settings):
                del options["activations"]  # Naming them would take back the 16 bits.
    return {glob.escape(name): entries[name] for name in _outermost_first(model, entries)}


def _is_widened(place: Any, settings: Any) -> bool:
    output = place.output_quantizer
    return output is not None and output.num_bits > settings.activations.num_bits


def _left_in_float(model: nn.Module) -> Iterator[str]:
    yield from (
        name for name, why in eligibility.float_layers(model) if why in eligibility.BY_SETTINGS
    )
    if not isinstance(model, QuantizedGraph):
        in_tables = {table.fn for table in model_tree.modules_of(model, Table).values()}
        for name, module in model.named_modules():
            if eligibility.is_table_activation(module) and module not in in_tables:
                yield name


def _outermost_first(model: nn.Module, entries: Mapping[str, Options | None]) -> list[str]:
    """A key covers all that its module holds, under any of their names, and later ones win."""
    aliases = {names[0]: names for names in model_tree.names_by_module(model).values()}
    owners = {alias: name for name in entries for alias in aliases.get(name, [name])}
    index = NameIndex(owners)
    holders = collections.Counter(
        held
        for name in entries
        for held in {owners[alias] for alias in index.matching(glob.escape(name))}
    )
    # Weights come last, as the name of a ReLU also covers each layer that has absorbed it.
    return sorted(entries, key=lambda name: (holders[name], "weights" in (entries[name] or ())))
