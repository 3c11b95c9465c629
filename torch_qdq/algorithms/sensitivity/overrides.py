"""Writes the overrides that prepare a model again as it is, but for its weights' widths.

They take the place of those that it was prepared with, and it does not record which of its
settings came from there. So each layer gets all of its settings.
"""

import collections
import glob
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from torch_qdq.graph import QuantizedGraph, QuantizedOp, WeightedOp
from torch_qdq.nn import FakeQuantize, QuantizedLayer, Table, model_tree
from torch_qdq.nn.settings import ActivationSpec, WeightSpec
from torch_qdq.preparation import eligibility
from torch_qdq.preparation.patterns import NameIndex

Options = dict[str, Any]

# The reasons to stay in float that an override may have caused.
_BY_SETTINGS = (
    eligibility.BY_REQUEST,
    eligibility.NEEDS_EMBEDDINGS,
    eligibility.ADDED_LATER,
    "its integer kernel needs static ranges",
)


def overrides_for(model: nn.Module, widths: Mapping[nn.Module, int]) -> dict[str, Options | None]:
    """`widths` has an entry for each layer that has a quantized weight."""
    entries: dict[str, Options | None] = dict.fromkeys(_left_in_float(model))
    for name, layer in model_tree.quantized_layers(model).items():
        if isinstance(layer, QuantizedLayer | QuantizedOp):
            entries[name] = _layer_options(layer, widths.get(layer))
        elif isinstance(layer, Table) and _was_made_by_prepare(layer, name):
            entries[name] = _table_options(layer)
    return {glob.escape(name): entries[name] for name in _outermost_first(model, entries)}


def _left_in_float(model: nn.Module) -> Iterator[str]:
    yield from (name for name, reason in eligibility.float_layers(model) if reason in _BY_SETTINGS)
    if not isinstance(model, QuantizedGraph):
        in_tables = {table.fn for table in model_tree.modules_of(model, Table).values()}
        for name, module in model.named_modules():
            if eligibility.is_table_activation(module) and module not in in_tables:
                yield name


def _layer_options(layer: QuantizedLayer | QuantizedOp, width: int | None) -> Options:
    quantizers: dict[str, Any] = model_tree.quantizers_of(layer)
    weight, options = quantizers.pop("weight", None), Options()
    if isinstance(layer, QuantizedLayer | WeightedOp):
        options["weights"] = None if width is None else _weight_spec(weight, width)
    # A tensor between a graph's ops has the widest of their widths, so the narrowest is safe.
    own = min(quantizers.values(), key=lambda each: each.num_bits, default=None)
    options["activations"] = None if own is None else _activation_spec(own)
    learners = [weight] if weight else quantizers.values()
    options["learn_ranges"] = any(each.log_gain is not None for each in learners)
    if isinstance(layer, QuantizedLayer):
        options["outputs"] = "output" in quantizers
    return options


def _weight_spec(quantizer: FakeQuantize, width: int) -> WeightSpec:
    return WeightSpec(width, quantizer.block_size, quantizer.axis is not None, quantizer.symmetric)


def _activation_spec(quantizer: FakeQuantize) -> ActivationSpec:
    return ActivationSpec(
        quantizer.num_bits,
        per_token=quantizer.per_token,
        symmetric=quantizer.symmetric,
        dynamic=quantizer.per_call and not quantizer.per_token,
    )


def _was_made_by_prepare(table: Table, name: str) -> bool:
    """The float model's own tables take no overrides. `prepare` names the layer in its labels."""
    return table.input_quantizer.label.endswith(repr(name))


def _table_options(table: Table) -> Options:
    inputs = table.input_quantizer
    return {
        "tables": True,
        "activations": 16 if inputs.code_dtype == torch.int16 else 8,
        "learn_ranges": inputs.log_gain is not None,
    }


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
