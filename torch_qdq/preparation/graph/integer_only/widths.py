"""Finds the tensors that get 16 bits, where other targets would leave them in float."""

from collections.abc import Iterable, Mapping

from torch import fx
from torch.fx import Node

from torch_qdq.graph.nodes import WIDE, example, op_of
from torch_qdq.preparation.graph.matching import Group
from torch_qdq.preparation.graph.precision import readers_of
from torch_qdq.preparation.graph.results import leading_to_products, may_hold_scores
from torch_qdq.preparation.overrides import Change
from torch_qdq.targets.families import CONCATENATIONS, NORMS

_LONGEST_NARROW_ROW = 64  # The mean of a softmax over that many has 4 steps of 1/256.


def wide_groups(
    graph: fx.Graph, groups: Iterable[Group], changes: Mapping[Group, list[Change]]
) -> set[Group]:
    """A last override that sets the activations wins, but for a mask or a recurrent cell."""
    inner, scored = leading_to_products(graph), may_hold_scores(graph)

    def is_wide(node: Node) -> bool:
        op = op_of(node)
        return (
            (op == "aten.add" and any(op_of(each) in NORMS for each in readers_of(node)))
            or (op == "aten.softmax" and _has_long_rows(node))
            or node in scored  # Its parts may be as unlike as boxes and scores.
            or (op in CONCATENATIONS and node not in inner)
        )

    def is_free(group: Group) -> bool:
        return all(
            isinstance(each, dict) and "activations" not in each for each in changes[group][-1:]
        )

    return {
        group
        for group in groups
        if group.main.meta.get(WIDE) or (is_free(group) and any(map(is_wide, group.nodes)))
    }


def _has_long_rows(softmax: Node) -> bool:
    size = example(softmax).size(softmax.args[1]) if example(softmax).dim() else 1
    return type(size) is not int or size > _LONGEST_NARROW_ROW
