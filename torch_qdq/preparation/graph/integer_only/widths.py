"""Finds the tensors that get 16 bits, where other targets would leave them in float."""

import math
from collections.abc import Iterable, Mapping

from torch import fx, nn
from torch.fx import Node

from torch_qdq.graph.nodes import MARGIN, WIDE, example, fixed_nodes, is_float, op_of
from torch_qdq.graph.program import ROW_LENGTH, evaluate
from torch_qdq.preparation.graph.matching import Group
from torch_qdq.preparation.graph.precision import is_square, readers_of
from torch_qdq.preparation.graph.results import leading_to_products, may_hold_scores
from torch_qdq.preparation.overrides import Change
from torch_qdq.targets.families import AVERAGE_POOLS, CONCATENATIONS, NORMS, aten

_AVERAGES = *AVERAGE_POOLS, "aten.mean"
_UNLIKE = 4  # Between the constants of two channels.
_LONGEST_NARROW_ROW = 64  # The mean of a softmax over that many has 4 steps of 1/256.


def mark_inputs(graph: fx.Graph, model: nn.Module) -> None:
    """One that the model normalizes has parts too unlike for 8 bits, as do the steps of that."""
    fixed = fixed_nodes(graph)
    for node in filter(is_float, graph.find_nodes(op="placeholder")):
        steps, last = list[Node](), node
        while len(readers := [n for n in readers_of(last) if op_of(n) != "aten.sym_size"]) == 1:
            operands = [each for each in readers[0].all_input_nodes if each not in fixed]
            if op_of(readers[0]) not in aten("add sub mul") or operands[1:]:
                break
            steps.append(last := readers[0])
        constants = [each for step in steps for each in step.all_input_nodes if each in fixed]
        sizes = (each.abs() for each in evaluate(model, constants) if not each.is_meta)
        is_normed = any(op_of(each) in (*NORMS, "aten.batch_norm") for each in readers)
        if is_normed or any(each.max() > _UNLIKE * each.min() for each in sizes):
            for each in node, *steps:
                each.meta[WIDE] = True


def mark_squared_errors(graph: fx.Graph) -> None:
    """A mean of squares that the model returns is a score, and no part of a normalization."""
    for node in filter(is_square, graph.nodes):
        means = [each for each in node.users if op_of(each) == "aten.mean"]
        if means and all(reader.op == "output" for each in means for reader in readers_of(each)):
            node.meta[WIDE] = True


def note_row_lengths(graph: fx.Graph) -> None:
    for node in (each for each in graph.nodes if op_of(each) == "aten.softmax"):
        size = example(node).size(node.args[1]) if example(node).dim() else 1
        if type(size) is int:
            node.meta[ROW_LENGTH] = size


def wide_groups(
    graph: fx.Graph, groups: Iterable[Group], changes: Mapping[Group, list[Change]]
) -> set[Group]:
    """A last override that sets the activations wins, but for a mask or a recurrent cell."""
    inner, scored = leading_to_products(graph), may_hold_scores(graph)

    def is_wide(node: Node) -> bool:
        op = op_of(node)
        return (
            (op == "aten.add" and any(op_of(each) in NORMS for each in readers_of(node)))
            or (op == "aten.softmax" and node.meta.get(ROW_LENGTH, math.inf) > _LONGEST_NARROW_ROW)
            or (node in scored and op not in _AVERAGES)  # Such as boxes beside scores.
            or (op in CONCATENATIONS and node not in inner)
        )

    def is_free(group: Group) -> bool:
        return all(
            isinstance(each, dict) and "activations" not in each for each in changes[group][-1:]
        )

    return {
        group
        for group in groups
        if group.main.meta.get(WIDE)
        or MARGIN in group.main.meta
        or (is_free(group) and any(map(is_wide, group.nodes)))
    }
