"""Decides what `prepare` changes in a model. Every error comes before any change."""

import warnings
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from torch_qdq.integrations import adapters, offloading, transformers
from torch_qdq.nn.settings import Settings
from torch_qdq.preparation import eligibility
from torch_qdq.preparation.candidates import Candidates, module_of
from torch_qdq.preparation.gaps import gaps
from torch_qdq.preparation.overrides import Overrides, changes_by_layer, overridden
from torch_qdq.preparation.own_weights import OwnWeight
from torch_qdq.preparation.rules import Rules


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


def plan_for(model: nn.Module, defaults: Settings, overrides: Overrides, rules: Rules) -> Plan:
    all_weights = rules.all_weights
    found = Candidates(model, embeddings=rules.embeddings, all_weights=all_weights)
    routers = transformers.routers(model) if all_weights else set()
    wanted = _wanted(found, defaults, overrides, routers, rules)
    if not found.quantizable:
        advice = (
            "torch_qdq.register_layer"
            if all_weights or not found.own_weights
            else "all_weights=True"
        )
        raise ValueError(f"model has no layer that can be quantized; see {advice}")
    quantized = {each: wanted[each] for each in found.quantizable if each in wanted}
    quantized = rules.fitted(quantized, {each: found.names[each][0] for each in quantized})
    holders = set(map(module_of, quantized))
    _check_offloading(model, holders)
    with_weights = holders - set(found.activations)
    merging = {
        name: adapter
        for name, adapter in adapters.adapters_of(model).items()
        if not with_weights.isdisjoint(adapter.modules())
    }
    adapters.check_merges_exactly(model, merging, set(found.layers))

    caveats = adapters.caveats(
        merging, learns_ranges=any(s.learn_ranges for s in quantized.values())
    )
    for message in *caveats, *gaps(found, wanted, quantized, all_weights):
        warnings.warn(message, stacklevel=3)
    own = {each: settings for each, settings in quantized.items() if isinstance(each, OwnWeight)}
    return Plan(
        {found.names[each][0]: settings for each, settings in quantized.items() if each not in own},
        {(found.names[each.module][0], each.path): settings for each, settings in own.items()},
        list(merging),
    )


def _wanted(
    found: Candidates, defaults: Settings, overrides: Overrides, routing: set[str], rules: Rules
) -> dict[Any, Settings]:
    """What the options ask to have quantized, whether or not that can be done."""
    changes = changes_by_layer(overrides, found.names, found.quantizable, rules.options_of)
    wanted = {}
    for each in *found.layers, *found.obstacles, *found.activations, *found.own_weights:
        own = rules.defaults_of(each, defaults)
        settings = _fitted(overridden(own, changes[each], rules.varied), each)
        is_table = eligibility.is_table_activation(each)
        is_asked = settings.tables if is_table else settings.weights or settings.activations
        if is_asked and _is_meant(found.names[each], routing, overrides):
            wanted[each] = settings
    return wanted


def _fitted(settings: Settings, target: Any) -> Settings:
    """An embedding's input is indices, and those of a recurrent layer arise within one kernel."""
    if isinstance(target, OwnWeight):
        has_input = not isinstance(target.module, nn.RNNBase | nn.RNNCellBase)
        return replace(
            settings, activations=settings.activations if has_input else None, outputs=False
        )
    return replace(settings, activations=None) if eligibility.is_embedding(target) else settings


def _is_meant(names: list[str], routing: set[str], overrides: Overrides) -> bool:
    """A router takes an override that names it."""
    parts = names[0].split(".")
    above = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
    router = next((each for each in above if each in routing), None)
    if router is None:
        return True
    names = [*above[above.index(router) :], *names]
    patterns = [key for key, value in overrides.items() if value is not None and key[-1:] != "*"]
    return any(each == name or fnmatchcase(name, each) for each in patterns for name in names)


def _check_offloading(model: nn.Module, holders: set[Any]) -> None:
    for name, module in model.named_modules():
        if offloading.offloads_its_children(module) and not holders.isdisjoint(module.modules()):
            raise ValueError(
                f"model offloads {name!r} as a whole, which leaves no place for its quantizers; "
                "dispatch it without preload_module_classes"
            )
