"""What `prepare_graph` does for a target that has no float ops."""

from torch import fx, nn

from torch_qdq.graph.nodes import arguments_of, data_nodes, example, is_float, is_volatile, op_of
from torch_qdq.preparation.graph.integer_only import attention, cells, elementwise, norms
from torch_qdq.preparation.graph.integer_only.placement import IntegerPlacement
from torch_qdq.preparation.graph.integer_only.refusals import others_in_float, refuse, true_reasons
from torch_qdq.preparation.graph.integer_only.widths import (
    mark_inputs,
    mark_squared_errors,
    note_row_lengths,
    wide_groups,
)
from torch_qdq.preparation.graph.integer_only.writing import Ops
from torch_qdq.targets.families import RECURRENT

__all__ = [
    "IntegerPlacement",
    "has_free_length",
    "others_in_float",
    "refuse",
    "rewrite",
    "true_reasons",
    "wide_groups",
]


def has_free_length(graph: fx.Graph) -> bool:
    """Whether the size that may vary is that of a sequence, which has to be unrolled or summed."""
    for node in graph.nodes:
        if op_of(node) in RECURRENT:
            axis = int(arguments_of(node).get("batch_first", False))
        elif op_of(node) == "aten.scaled_dot_product_attention":
            axis = -2
        elif op_of(node) == "aten.softmax" and example(node).dim():
            axis = arguments_of(node)["dim"]
        else:
            continue
        if type(example(node.args[0]).size(axis)) is not int:
            return True
    return False


def rewrite(graph: fx.Graph, model: nn.Module) -> None:
    """Expresses ops in the target's kernels. They compute the same."""
    for rules in (
        elementwise.BLANKS,
        norms.WRITTEN_OUT,
        norms.RULES | attention.RULES | cells.RULES | elementwise.RULES,
    ):
        data = data_nodes(graph)
        for node in list(graph.nodes):
            is_free = node in data and node.users and is_float(node) and not is_volatile(node)
            if is_free and op_of(node) in rules:
                Ops(node, data, model).apply(rules[op_of(node)])
    attention.bound_masks(graph, model)
    mark_inputs(graph, model)
    mark_squared_errors(graph)
    note_row_lengths(graph)
