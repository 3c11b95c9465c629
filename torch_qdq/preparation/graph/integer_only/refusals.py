"""Finds all that would run in float, so that no one trains a model that cannot be shipped."""

from collections.abc import Collection, Mapping

import torch
from torch import fx
from torch.fx import Node

from torch_qdq.graph.nodes import arguments_of, data_nodes, example, is_float, op_of
from torch_qdq.nn.settings import Settings
from torch_qdq.preparation.graph.matching import Group, Matching
from torch_qdq.preparation.graph.naming import OpName
from torch_qdq.targets.families import MATMULS, NORMS, REARRANGEMENTS, RECURRENT, SELECTIONS, aten
from torch_qdq.targets.litert import refuse_long_rows

_MOST_LISTED = 10
_MOST_AXES = 6
_READING_A_SHAPE = aten("view_as reshape_as expand_as type_as")


def others_in_float(graph: fx.Graph, matching: Matching) -> dict[Node, str]:
    """The ops that `matching` has not judged, as they are not on floats, or only move them."""
    found, data = {}, data_nodes(graph)
    kernels = {node for group in matching.groups for node in group.nodes}
    for node in graph.nodes:
        if node.op != "call_function" or node not in data or node in kernels or not node.users:
            continue
        op, operands = op_of(node), [each for each in node.all_input_nodes if each in data]
        reads_one = operands == [node.args[0]] or op in _READING_A_SHAPE
        is_move = op in (*REARRANGEMENTS, *SELECTIONS, "getitem") and reads_one
        if op in RECURRENT:
            found[node] = "it needs a fixed length, and sequences that are not packed"
        elif node in matching.moves and not reads_one:
            found[node] = "its indices depend on the input"
        elif is_float(node) == any(map(is_float, operands)) and (is_float(node) or is_move):
            continue
        elif node not in matching.refused:
            found[node] = "the target has no integer kernel for it"
    for node in map(matching.source_of, graph.output_node().all_input_nodes):
        if matching.is_input(node) and is_float(node) and node not in kernels:
            found[node] = "the model returns an input as it came"
    return found


def true_reasons(
    reasons: Mapping[Node, str],
    matching: Matching,
    settings: Mapping[Group, Settings],
    wide: Collection[Group],
) -> dict[Node, str]:
    """With the kernels that their settings do not suit, and without the ops that Micro has."""
    unfit = {group.main: _why_unfit(group, each, group in wide) for group, each in settings.items()}
    in_bytes = {
        group.result
        for group, each in settings.items()
        if each.activations and each.activations.num_bits <= 8
        if group not in wide and op_of(group.main) not in NORMS
    }
    for node in reasons:
        if op_of(node) == "aten.argmax":
            is_fit = matching.source_of(node.all_input_nodes[0]) in in_bytes
            unfit[node] = None if is_fit else "it takes only codes of up to 8 bits"
        elif op_of(node) in aten("to type_as") and example(node.args[0]).dtype == torch.uint8:
            unfit[node] = reasons[node] if "returns" in reasons[node] else None
    return {node: reason for node, reason in {**reasons, **unfit}.items() if reason}


def _why_unfit(group: Group, settings: Settings, is_wide: bool) -> str | None:
    activations, weights, node = settings.activations, settings.weights, group.main
    if activations is None or not activations.has_fixed_codes:
        return "its activations must be integers with static ranges"
    if group.weight is not None:
        has_blocks = weights and weights.block_size and example(group.weight).dim() == 2
        if not weights or weights.format or weights.num_bits > 8 or has_blocks:
            return "its weights must be integers of up to 8 bits, without blocks"
    if activations.num_bits > 8 and not group.kernel.has_int16:
        return "it has no int16 kernel; give it 8 bits with overrides"
    is_narrow_softmax = op_of(node) == "aten.softmax" and activations.num_bits <= 8 and not is_wide
    if is_narrow_softmax and refuse_long_rows(example(arguments_of(node))):
        return "a row of 512 values or more needs 16 bits"
    has_too_many = example(node).dim() > _MOST_AXES - (op_of(node) in MATMULS)
    return "it has too many dimensions" if has_too_many else None


def refuse(reasons: Mapping[Node, str], names: Mapping[Node, OpName], target: str) -> None:
    lines = [
        f"  {str(name) or name.attribute!r} ({op_of(node)}): {reasons[node]}"
        for node, name in sorted(names.items())
        if node in reasons
    ]
    if lines := list(dict.fromkeys(lines)):
        more = [f"  and {len(lines) - _MOST_LISTED} more"] * (len(lines) > _MOST_LISTED)
        raise ValueError(
            "\n".join(
                [
                    f"model has ops that {target!r} cannot run in integers:",
                    *lines[:_MOST_LISTED],
                    *more,
                ]
            )
        )
