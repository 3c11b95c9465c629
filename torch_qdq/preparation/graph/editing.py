"""Puts the calls of quantizers and quantized ops into a graph."""

import operator
from collections.abc import Iterable, Mapping
from functools import partial

from torch import fx, nn
from torch.fx import Node

from torch_qdq.graph.functions import form_of
from torch_qdq.graph.nodes import (
    MODULE,
    arguments_of,
    is_volatile,
    op_of,
    operands_of,
    set_argument,
)
from torch_qdq.graph.program import NAME, ROLE, VOLATILE, fetch
from torch_qdq.nn.model_tree import joined
from torch_qdq.preparation.graph.matching import Group, as_program
from torch_qdq.preparation.graph.naming import OpName
from torch_qdq.preparation.graph.placement import Insertions


def annotate(
    graph: fx.Graph, groups: Iterable[Group], moves: set[Node], names: dict[Node, OpName]
) -> None:
    """Notes what `convert` needs to know. `groups` are those that run on codes."""
    for node in graph.nodes:
        if node.op == "call_function":
            own = joined(node.meta[MODULE], op_of(node).rpartition(".")[2])
            node.meta[NAME] = str(names.get(node, own))
        if node in moves:
            node.meta[ROLE] = "move"
    for group in groups:
        for node in *group.nodes, group.result:
            node.meta[NAME] = str(names[group.main])
        if group.is_table or len(group.nodes) == 1:
            group.main.meta[ROLE] = "kernel"


def add_quantizers(insertions: Insertions, counterparts: Mapping[Node, Node]) -> None:
    """Edits the graph that `counterparts` maps the planned nodes to. It may lack some of them."""
    reads = []
    for (planned, operand), path in insertions.reads.items():
        reader = counterparts.get(planned)
        if reader is not None and len(operands_of(reader)) == len(operands_of(planned)):
            reads.append((reader, operands_of(reader)[operands_of(planned).index(operand)], path))
    quantized: dict[tuple[Node, str], Node] = {}
    for reader, operand, path in reads:
        if (operand, path) not in quantized or is_volatile(operand):
            # A tensor that changes in place is quantized as it is when it is read.
            place = reader if is_volatile(operand) else _after(operand)
            with reader.graph.inserting_before(place):
                quantized[operand, path] = reader.graph.call_module(path, (operand,))
            position = operands_of(reader).index(operand)
            role = f"input{position + 1}" if position else "input"
            quantized[operand, path].meta[NAME] = joined(reader.meta.get(NAME, ""), role)
        reader.replace_input_with(operand, quantized[operand, path])

    for group, path in insertions.weighted.items():
        if (node := counterparts.get(group.main)) is not None and group.kernel.weight is not None:
            _add_parameters(node, group.kernel.weight.name, path)

    for planned, path in insertions.outputs.items():
        if (node := counterparts.get(planned)) is not None:
            with node.graph.inserting_after(node):
                output = node.graph.call_module(path, (node,))
            output.meta = {NAME: node.meta.get(NAME), VOLATILE: is_volatile(node)}
            node.replace_all_uses_with(output, lambda user, output=output: user is not output)  # type: ignore[misc]


def _after(node: Node) -> Node:
    node = node.next
    while node.op == "placeholder":
        node = node.next
    return node


def _add_parameters(node: Node, weight_name: str, path: str) -> None:
    graph, arguments = node.graph, arguments_of(node)
    with graph.inserting_before(node):
        pair = graph.call_module(path, (arguments[weight_name], arguments.get("bias")))
        for index, name in enumerate([weight_name, "bias"]):
            if arguments.get(name) is not None:
                set_argument(node, name, graph.call_function(operator.getitem, (pair, index)))


def outline_tables(
    insertions: Insertions, model: nn.Module, fixed: set[Node], in_training: Mapping[Node, Node]
) -> None:
    """Moves each function of one element into its op, so that an export can tabulate it.

    Train mode calls the op too if that can have factors, and if its function is the same there.
    """
    for group, path in insertions.tables.items():
        op = fetch(model, path)
        op.function, operands = as_program(group.nodes, fixed)
        if len(operands) == 1:
            op.form = form_of(partial(op.function.run, None))
        twins = [in_training[node] for node in group.nodes if node in in_training]
        if op.form and len(twins) == len(group.nodes):
            program, read = as_program(twins, set())
            is_closed = all(set(twins).issuperset(each.users) for each in twins[:-1])
            if is_closed and program.steps == op.function.steps:
                _replace_by_call(twins, path, read)
        _replace_by_call(group.nodes, path, operands)


def _replace_by_call(members: list[Node], path: str, operands: list[Node]) -> None:
    last = members[-1]
    with last.graph.inserting_before(last):
        call = last.graph.call_module(path, tuple(operands))
    last.replace_all_uses_with(call, propagate_meta=True)
    for node in reversed(members):
        node.graph.erase_node(node)
