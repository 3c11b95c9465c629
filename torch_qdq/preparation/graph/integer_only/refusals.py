"""Finds all that would run in float, so that no one trains a model that cannot be shipped."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import fx
from torch.fx import Node

from torch_qdq.graph.nodes import arguments_of, data_nodes, example, is_float, op_of
from torch_qdq.graph.program import ROW_LENGTH
from torch_qdq.nn.settings import Settings
from torch_qdq.preparation.graph.matching import Group, Matching
from torch_qdq.preparation.graph.naming import OpName
from torch_qdq.targets.families import (
    AVERAGE_POOLS,
    MATMULS,
    REARRANGEMENTS,
    RECURRENT,
    SELECTIONS,
    aten,
)
from torch_qdq.targets.litert import refuse_long_rows

_MOST_LISTED = 10
_MOST_AXES = 6
_MOST_WIDE_TERMS = 2**16 - 1  # Of a mean, which adds in 32 bits.
_MOVES = (*REARRANGEMENTS, *SELECTIONS, "getitem")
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
        is_on_floats = is_float(node) and any(map(is_float, operands))
        moves_integers = op in _MOVES and reads_one and not any(map(is_float, [node, *operands]))
        if op in RECURRENT:
            found[node] = "it needs a fixed length, and sequences that are not packed"
        elif node in matching.moves and not reads_one:
            found[node] = "its indices depend on the input"
        elif not (is_on_floats or moves_integers or node in matching.refused):
            found[node] = "the target has no integer kernel for it"
    for node in graph.output_node().all_input_nodes:
        if (source := before_moves(matching.source_of(node))).op == "placeholder":
            found[source] = "the model returns an input as it came"
    return found


def before_moves(node: Node) -> Node:
    while op_of(node) in _MOVES:
        node = node.all_input_nodes[0]
    return node


def true_reasons(
    reasons: Mapping[Node, str],
    matching: Matching,
    settings: Mapping[Group, Settings],
    wide: Collection[Group],
) -> dict[Node, str]:
    """With the kernels that their settings do not suit, and without the ops that Micro has."""
    results = {group.result for group in settings}

    def is_possible(node: Node) -> bool:
        if op_of(node) == "aten.argmax":
            return matching.source_of(node.all_input_nodes[0]) in results
        is_cast = op_of(node) in aten("to type_as") and is_float(node)
        return is_cast and example(node.args[0]).dtype in (torch.uint8, torch.int16)

    unfit = {group.main: _why_unfit(group, each, group in wide) for group, each in settings.items()}
    return {n: why for n, why in {**reasons, **unfit}.items() if why and not is_possible(n)}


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
    is_wide = is_wide or activations.num_bits > 8
    if op_of(node) == "aten.softmax":
        if ROW_LENGTH not in node.meta:  # Its ops depend on that.
            return "its rows need a fixed length; leave that size out of dynamic_shapes"
        if not is_wide and refuse_long_rows(example(arguments_of(node))):
            return "a row of 512 values or more needs 16 bits"
    if op_of(node) in (*AVERAGE_POOLS, "aten.mean") and is_wide:
        sizes = (
            math.prod(s for s in x.shape if type(s) is int) for x in example((node.args[0], node))
        )
        if next(sizes) > _MOST_WIDE_TERMS * next(sizes):
            return "its sums of int16 codes can pass 32 bits"
    has_too_many = example(node).dim() > _MOST_AXES - (op_of(node) in MATMULS)
    return "it has too many dimensions" if has_too_many else None


def refuse(reasons: Mapping[Node, str], names: Mapping[Node, OpName], target: str) -> None:
    lines = [
        f"  {str(name) or name.attribute!r} ({op_of(node)}): {reasons[node]}"
        for node, name in sorted(names.items())
        if node in reasons
    ]
    if lines := list(dict.fromkeys(lines)):
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more"]
        raise ValueError(
            "\n".join([f"model has ops that {target!r} cannot run in integers:", *lines])
        )
