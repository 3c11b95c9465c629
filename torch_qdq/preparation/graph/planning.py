"""Decides which ops of a traced graph are quantized, and with which settings."""

from dataclasses import replace
from typing import Any

from torch import nn
from torch.fx import Node

from torch_qdq.graph.nodes import FOLDED_NORM, MODULE, op_of
from torch_qdq.nn import model_tree
from torch_qdq.nn.settings import (
    ActivationSpec,
    Settings,
)
from torch_qdq.preparation.graph import editing, integer_only, recurrent
from torch_qdq.preparation.graph.matching import Group, Matching
from torch_qdq.preparation.graph.naming import OpName, is_layer, name_ops
from torch_qdq.preparation.graph.placement import Insertions, Placement, left_in_float
from torch_qdq.preparation.graph.precision import needing_floats
from torch_qdq.preparation.graph.tracing import Traced
from torch_qdq.preparation.overrides import Change, Overrides, changes_by_layer, overridden
from torch_qdq.targets import families


def plan(
    model: nn.Module, traced: Traced, defaults: Settings, overrides: Overrides
) -> tuple[Insertions, list[tuple[str, str]]]:
    """Adds the quantized ops to the model. Also returns each op that stays in float, and why."""
    target = defaults.target
    matching = Matching(traced.graph, target, needing_floats(traced.graph, model, target))
    matrices = recurrent.matrices_of(traced.graph)
    if target.integer_only:
        matching.refused |= integer_only.others_in_float(traced.graph, matching)
    if not (matching.groups or matrices or (target.integer_only and matching.refused)):
        raise ValueError("model has no op that the target can run on codes")
    weights = {group.main: group.weight for group in matching.groups}
    ops = [node for node in traced.graph.nodes if node in weights or node in matching.refused]
    names = name_ops(model, {node: weights.get(node) for node in ops})

    aliases: dict[Any, list[str]] = {node: names[node].aliases for node in ops}
    aliases |= model_tree.names_by_module(model)
    aliases |= {group: _aliases(group, names, model) for group in matching.groups}
    aliases |= {node: [str(node.target), *aliases[layer]] for node, layer in matrices.items()}
    changes = changes_by_layer(overrides, aliases, [*matching.groups, *matrices])
    settings = {
        group: _settings_of(group, str(names[group.main]), defaults, changes[group])
        for group in matching.groups
    }

    folded = {
        each: each.main.meta[FOLDED_NORM] for each in settings if FOLDED_NORM in each.main.meta
    }
    for group in folded:  # It stands for the norm too, whose readers get codes.
        group.kernel = replace(group.kernel, can_return_floats=False)
    vars(model)["folded_norms"] = {norm: names[group.main].path for group, norm in folded.items()}

    reasons = dict(matching.refused)
    for group, reason in left_in_float(matching, settings).items():
        reasons[group.main] = reason
        del settings[group]
    if target.integer_only:
        wide = integer_only.wide_groups(traced.graph, settings, changes)
        reasons = integer_only.true_reasons(reasons, matching, settings, wide)
        integer_only.refuse(reasons, names, defaults.target_name)
        placement: Placement = integer_only.IntegerPlacement(matching, settings, names, wide)
    else:
        placement = Placement(matching, settings, names)
    float_ops = [(str(names[node]), reasons[node]) for node in ops if node in reasons]
    editing.annotate(traced.graph, settings, matching.moves, names)
    insertions = placement.carry_out(model)
    own = {each: overridden(defaults, changes[each]) for each in matrices}
    insertions.matrices = recurrent.add_places(model, own)
    return insertions, float_ops


def _settings_of(group: Group, name: str, defaults: Settings, changes: list[Change]) -> Settings:
    """Also makes the kernel return codes, if `outputs` asks for them."""
    if defaults.target.integer_only:  # It has no weights of over 8 bits.
        changes = [
            {"activations": ActivationSpec(each)} if isinstance(each, int) and each > 8 else each
            for each in changes
        ]
    settings = overridden(defaults, changes)
    asked: dict[str, Any] = {}
    for change in changes:
        # None switches `tables` off along with the activations, and a width brings back both.
        if isinstance(change, dict) and change.get("activations", True):
            asked |= change
    is_function = group.is_table or op_of(group.main) in families.ELEMENTWISE + families.aten(
        "sigmoid tanh"
    )
    if is_function and asked.get("tables") is False:
        return replace(settings, activations=None)
    has_codes = settings.activations is not None and settings.activations.has_fixed_codes
    if asked.get("outputs") and (has_codes or group.kernel.weight):
        if not has_codes:
            raise ValueError(
                f"overrides has outputs=True for {name!r}, but a graph quantizes outputs only "
                "with static integer activations"
            )
        group.kernel = replace(group.kernel, can_return_floats=False)
    elif asked.get("outputs") is False and has_codes and not group.kernel.can_return_floats:
        raise ValueError(
            f"overrides has outputs=False for {name!r}, whose integer kernel can only return "
            "codes. Use None to leave the op in float"
        )
    return settings


def _aliases(group: Group, names: dict[Node, OpName], model: nn.Module) -> list[str]:
    """A group of several nodes also answers to the layers that ran them."""
    modules = {node.meta[MODULE] for node in group.nodes} - {"", group.main.meta[MODULE]}
    layers = [name for name in modules if is_layer(model.get_submodule(name))]
    return [*names[group.main].aliases, *layers]
