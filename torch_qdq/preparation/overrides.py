"""What `prepare`'s overrides do to the settings of a layer."""

import collections
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar

from torch_qdq._checks import check_type
from torch_qdq.nn.settings import (
    Settings,
    check_target_runs,
    checked_options,
    with_numbers,
)
from torch_qdq.preparation.patterns import NameIndex

L = TypeVar("L")
Overrides = Mapping[str, Mapping[str, Any] | int | str | None]
Change = dict[str, Any] | int | str  # Options of `Settings`, a bit width or a format.

TENSORS = "weights", "activations"
_FLOAT = {"weights": None, "activations": None, "tables": False}


def changes_by_layer(
    overrides: Overrides,
    names: Mapping[L, list[str]],
    candidates: Iterable[L],
    options_of: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict,
) -> dict[L, list[Change]]:
    """In the overrides' order. A shared layer has several names, and any of them may match."""
    check_type("overrides", overrides, Mapping)
    layers = collections.defaultdict(list)
    for layer, aliases in names.items():
        for name in aliases:
            layers[name].append(layer)
    everything = NameIndex(layers)
    # Anything can be left in float, but only these can be given other settings.
    quantizable = NameIndex(name for layer in candidates for name in names[layer])
    changes = collections.defaultdict(list)
    for pattern, value in overrides.items():
        (everything if value is None else quantizable).checked("overrides", pattern)
        given = options_of(value) if isinstance(value, Mapping) else value
        change = _checked_change(pattern, given)
        for layer in {each for name in everything.matching(pattern) for each in layers[name]}:
            changes[layer].append(change)
    return changes


def _checked_change(pattern: str, value: object) -> Change:
    where = f" in overrides[{pattern!r}]"
    if value is None:
        return _FLOAT
    if isinstance(value, Mapping):
        return checked_options(dict(value), where)
    if not isinstance(value, Integral | str):
        raise TypeError(
            f"the value{where} must be None, a bit width, a format or a dict such as "
            f"{{'weights': 4}}, but got {value!r}"
        )
    spec = checked_options({"weights": value}, where)["weights"]
    return spec.format or spec.num_bits


def overridden(
    defaults: Settings, changes: Iterable[Change], varied: Collection[str] = TENSORS
) -> Settings:
    """A width or a format changes only that, for the `varied` tensors.

    A layer all in float is first as it last was.
    """
    settings = last_quantized = defaults
    for change in changes:
        if isinstance(change, int | str):
            specs = {name: getattr(last_quantized, name) for name in TENSORS}
            change = specs | {n: specs[n] and with_numbers(specs[n], change) for n in varied}
        check_target_runs(settings.target_name, change.get("weights"), " in overrides")
        settings = replace(settings, **change)
        if settings.weights or settings.activations:
            last_quantized = settings
    return settings
