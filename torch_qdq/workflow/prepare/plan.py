"""Decides what `prepare` changes in a model. Every error comes before any change."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from torch_qdq.nn import Table
from torch_qdq.workflow import adapters, eligibility, model_tree, offloading
from torch_qdq.workflow.model_tree import joined
from torch_qdq.workflow.own_weights import OwnWeight, can_read_weights, own_weights, routers
from torch_qdq.workflow.prepare.overrides import Overrides, changes_by_layer, overridden
from torch_qdq.workflow.prepare.settings import Settings

_MOST_IN_FLOAT = 0.1  # Of the weights, without a warning.
_CALLER = 4  # The stack level of the code that called `prepare`.


@dataclass(frozen=True)
class Plan:
    """By the modules' names, as it is carried out on a copy.

    Attributes:
        weights: By the name of the module that reads each, and by its own within that.
        adapters: Those of peft that are to merge their weight before it is quantized.
    """

    layers: dict[str, Settings]
    weights: dict[tuple[str, str], Settings]
    adapters: list[str]


def plan_for(
    model: nn.Module, defaults: Settings, overrides: Overrides, embeddings: bool, all_weights: bool
) -> Plan:
    names: dict[Any, list[str]] = model_tree.names_by_module(model)
    merged_away = adapters.modules_of_adapters(model)
    obstacles = {
        layer: obstacle
        for layer, obstacle in eligibility.obstacles(model, all_weights=all_weights).items()
        if layer not in merged_away and (embeddings or not eligibility.is_embedding(layer))
    }
    layers = [each for each, obstacle in obstacles.items() if obstacle is None]
    in_tables = {table.fn for table in model_tree.modules_of(model, Table).values()}
    activations = [
        each for each in names if eligibility.is_table_activation(each) and each not in in_tables
    ]
    loose = _loose_weights(model, {*merged_away, *layers})
    names |= {each: [joined(name, each.path) for name in names[each.module]] for each in loose}
    readable = [each for each in loose if all_weights and can_read_weights(each.module)]
    changes = changes_by_layer(overrides, names, [*layers, *activations, *readable])
    if not (layers or activations or readable):
        advice = "torch_qdq.register_layer" if all_weights or not loose else "all_weights=True"
        raise ValueError(f"model has no layer that can be quantized; see {advice}")

    routing = routers(model) if all_weights else set()
    wanted: dict[Any, Settings] = {}
    for each in *obstacles, *activations, *loose:
        settings = _fitted(overridden(defaults, changes[each]), each)
        is_asked = (
            settings.tables if each in activations else settings.weights or settings.activations
        )
        if is_asked and _is_meant(each, names[each], routing, overrides):
            wanted[each] = settings
    quantized = {
        each: wanted[each] for each in (*layers, *activations, *readable) if each in wanted
    }
    holders = {getattr(each, "module", each) for each in quantized}
    _check_offloading(model, holders)
    merging = {
        name: adapter
        for name, adapter in adapters.adapters_of(model).items()
        if not holders.isdisjoint(adapter.modules())
    }
    adapters.check_merges_exactly(model, merging)

    _warn_of_dropout(merging)
    left_out = {
        each: obstacles[each] for each in wanted if obstacles.get(each) and each not in holders
    }
    _warn_of_gaps(names, wanted, quantized, left_out, [*layers, *loose], all_weights)
    own = {each: settings for each, settings in quantized.items() if isinstance(each, OwnWeight)}
    return Plan(
        {names[each][0]: settings for each, settings in quantized.items() if each not in own},
        {(names[each.module][0], each.path): settings for each, settings in own.items()},
        list(merging),
    )


def _loose_weights(model: nn.Module, taken: set[nn.Module]) -> list[OwnWeight]:
    modules = (m for m in model.modules() if m not in taken and not eligibility.is_embedding(m))
    return [each for module in modules for each in own_weights(module)]


def _fitted(settings: Settings, target: Any) -> Settings:
    """An embedding's input is indices, and those of a recurrent layer arise within one kernel."""
    if isinstance(target, OwnWeight):
        has_input = not isinstance(target.module, nn.RNNBase | nn.RNNCellBase)
        return replace(
            settings, activations=settings.activations if has_input else None, outputs=False
        )
    return replace(settings, activations=None) if eligibility.is_embedding(target) else settings


def _is_meant(target: Any, names: list[str], routing: set[str], overrides: Overrides) -> bool:
    """A router, or a parameter that seems to be no weight, takes an override that names it."""
    parts = names[0].split(".")
    above = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
    if router := next((each for each in above if each in routing), None):
        return _is_named([*above[above.index(router) :], *names], overrides)
    is_weight = not isinstance(target, OwnWeight) or target.may_enter_products
    return is_weight or _is_named(names, overrides)


def _is_named(names: list[str], overrides: Overrides) -> bool:
    patterns = [key for key, value in overrides.items() if value is not None and key[-1:] != "*"]
    return any(each == name or fnmatchcase(name, each) for each in patterns for name in names)


def _check_offloading(model: nn.Module, holders: set[Any]) -> None:
    for name, module in model.named_modules():
        if offloading.offloads_its_children(module) and not holders.isdisjoint(module.modules()):
            raise ValueError(
                f"model offloads {name!r} as a whole, which leaves no place for its quantizers; "
                "dispatch it without preload_module_classes"
            )


def _warn_of_dropout(merging: dict[str, Any]) -> None:
    if name := next((name for name, each in merging.items() if adapters.has_dropout(each)), None):
        warnings.warn(
            f"The adapters' dropout, as on {name!r}, has no effect, as they are merged into the "
            "weights on each call",
            stacklevel=_CALLER,
        )


def _warn_of_gaps(
    names: dict[Any, list[str]],
    wanted: dict[Any, Settings],
    quantized: dict[Any, Settings],
    left_out: dict[Any, Any],
    holders: Iterable[Any],
    all_weights: bool,
) -> None:
    if left_out:
        reasons = ", ".join(f"{names[each][0]!r} ({reason})" for each, reason in left_out.items())
        warnings.warn(f"These layers stay in float: {reasons}", stacklevel=_CALLER)
    sizes = {each: _count_weights(each) for each in holders}
    missed = [
        each for each in sizes if each in wanted and wanted[each].weights and each not in quantized
    ]
    share = sum(sizes[each] for each in missed) / max(sum(sizes.values()), 1)
    if share > _MOST_IN_FLOAT:
        largest = names[max(missed, key=sizes.__getitem__)][0]
        advice = (
            "report lists the reasons"
            if all_weights
            else "all_weights=True quantizes those that a module reads by itself"
        )
        warnings.warn(
            f"{share:.0%} of the weights stay in float, embeddings aside, such as {largest!r}; "
            f"{advice}",
            stacklevel=_CALLER,
        )


def _count_weights(holder: Any) -> int:
    if isinstance(holder, OwnWeight):
        return holder.tensor.numel() * holder.may_enter_products
    return 0 if eligibility.is_embedding(holder) else eligibility.weight_of(holder).numel()
