"""Cuts a graph into the groups of nodes that a target runs as one kernel each."""

import operator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, fx
from torch.fx import Node

from torch_qdq._groups import has_axis
from torch_qdq.graph import nodes
from torch_qdq.graph.functions import form_of
from torch_qdq.graph.nodes import arguments_of, example, is_volatile, op_of
from torch_qdq.graph.program import Program
from torch_qdq.targets import Kernel, Target, families


@dataclass(eq=False)
class Group:
    """`result` is the last of `nodes`, or the last op that the kernel fuses."""

    nodes: list[Node]
    kernel: Kernel
    result: Node
    inputs: list[
        tuple[Node, Node]
    ]  # Each float operand from outside, after the node that reads it.
    is_table: bool = False

    @property
    def main(self) -> Node:
        return self.nodes[-1] if self.is_table else self.nodes[0]

    @property
    def weight(self) -> Node | None:
        role = self.kernel.weight
        return None if role is None else arguments_of(self.main)[role.name]


class Matching:
    """Sorts the nodes that compute on floats.

    Attributes:
        groups: In the graph's order.
        moves: The nodes whose values lie on whichever grid those of their first input do.
        refused: Why each of the others stays in float.
    """

    def __init__(self, graph: fx.Graph, target: Target, needing_floats: dict[Node, str]) -> None:
        self.groups: list[Group] = []
        self.moves: set[Node] = set()
        self.refused: dict[Node, str] = {}
        self._target, self._fixed = target, nodes.fixed_nodes(graph)
        self._positions = {node: index for index, node in enumerate(graph.nodes)}
        self._needing_floats, self._data = needing_floats, nodes.data_nodes(graph)
        calls = [n for n in graph.nodes if n.op == "call_function" and n in self._data]
        self._free = set(calls) - needing_floats.keys()

        for node in calls:
            self._match_move(node)
        chains = {node: found for node in calls if (found := self._match_chain(node))}
        self._tables = dict(filter(None, map(self._match_table, reversed(calls))))
        for node in filter(nodes.is_float, calls):
            group = chains.get(node) or self._match_rest(node)
            if group is not None:
                self._fuse(group)
                self.groups.append(group)
        self.groups.sort(key=lambda group: self._positions[group.nodes[-1]])

    def source_of(self, node: Node, through: tuple[str, ...] | None = None) -> Node:
        """The node whose values this one has only moved."""
        while node in self.moves and (through is None or op_of(node) in through):
            node = node.args[0]  # type: ignore[assignment]
        return node

    def is_input(self, node: Node) -> bool:
        """Whether it is an input of the model, or has the first floats that are made of one."""
        return node in self._data and not any(map(nodes.is_float, node.all_input_nodes))

    def readers_of(self, node: Node) -> list[Node]:
        """Those that do more than move its values."""
        found = []
        for user in node.users:
            if user in self.moves:
                found += self.readers_of(user) if user.args[0] is node else []
            elif user.op == "output" or user in self._data:
                found.append(user)
        return found

    def _refusal(self, node: Node, kernel: Kernel) -> str | None:
        arguments = arguments_of(node)
        if kernel.weight is not None:
            parameters = arguments[kernel.weight.name], arguments.get("bias")
            if not self._fixed.issuperset(filter(None, parameters)):
                return "its weight or bias is not computed from parameters alone"
            if example(parameters[0]).dim() < 2:
                return "its weight has one dimension"
            if not has_axis(example(parameters[0]).dim(), kernel.weight.channel_axis):
                return f"its weight has no axis {kernel.weight.channel_axis}"
        return None if kernel.refusal is None else kernel.refusal(example(arguments))

    def _match_move(self, node: Node) -> None:
        kernel = self._target.kernels.get((op_of(node),))
        if node.target is operator.getitem:
            self._free.discard(node)
            is_move = node.args[0] in self.moves
        else:
            is_move = (
                kernel is not None and kernel.grid == "kept" and not self._refusal(node, kernel)
            )
        if is_move and nodes.is_float(node) and not is_volatile(node):
            self.moves.add(node)

    def _match_chain(self, first: Node) -> Group | None:
        patterns = [each for each in self._target.kernels if each[0] == op_of(first) and each[1:]]
        for pattern in sorted(patterns, key=len, reverse=True):
            chain, kernel = [first], self._target.kernels[pattern]
            while len(chain) < len(pattern) and (reader := nodes.only_reader(chain[-1])):
                chain.append(reader)
            is_match = tuple(map(op_of, chain)) == pattern and self._free.issuperset(chain)
            if is_match and nodes.is_float(chain[-1]) and not self._refusal(first, kernel):
                return self._take(chain, kernel)
        return None

    def _match_table(self, last: Node) -> tuple[Node, list[Node]] | None:
        """The most nodes, ending in this one, that are a function of one element of one tensor."""
        if self._target.table is None or not nodes.is_float(last):
            return None
        region: list[Node] = []
        best, operands = 0, {last}
        while operands:
            node = max(operands, key=self._positions.__getitem__)
            if not self._is_elementwise(node) or (region and node.users.keys() - set(region)):
                break
            region.append(node)
            operands = (operands - {node}) | set(self._variable_operands(node))
            if len(operands) == 1 and all(self._is_like(each, last) for each in operands):
                best = len(region) if self._can_tabulate(region) else best
        if best > 1:
            self._free.difference_update(region[:best])
        return (last, region[best - 1 :: -1]) if best else None

    def _can_tabulate(self, region: list[Node]) -> bool:
        """A target without floats has no lookup either, but only some known functions."""
        if not self._target.integer_only:
            return True
        function, operands = as_program(region[::-1], self._fixed)
        return len(operands) == 1 and form_of(partial(function.run, None)) is not None

    def _is_elementwise(self, node: Node) -> bool:
        is_pointwise = (
            nodes.has_tag(node, torch.Tag.pointwise) or op_of(node) in families.ELEMENTWISE
        )
        return (
            node in self._free
            and is_pointwise
            and op_of(node) not in families.REARRANGEMENTS
            and not (is_volatile(node) or nodes.has_tag(node, torch.Tag.nondeterministic_seeded))
        )

    def _variable_operands(self, node: Node) -> list[Node]:
        """All but single numbers among the model's state."""
        return [
            each
            for each in node.all_input_nodes
            if each not in self._fixed or torch.as_tensor(example(each)).numel() != 1
        ]

    def _is_like(self, source: Node, result: Node) -> bool:
        if source not in self._data or is_volatile(source):
            return False
        given, found = example(source), example(result)
        return isinstance(given, Tensor) and (given.dtype, given.dim()) == (
            found.dtype,
            found.dim(),
        )

    def _match_rest(self, node: Node) -> Group | None:
        region = self._tables.get(node, [])
        if len(region) == 1:  # What remains of a longer one, perhaps.
            self._free.add(node)
        if len(region) < 2 and (node not in self._free or node in self.moves):
            if node in self._needing_floats and node not in self.moves:
                self.refused[node] = self._needing_floats[node]
            return None
        kernel = self._target.kernels.get((op_of(node),))
        reason = "the target has no integer kernel for it"
        if kernel is not None and len(region) < 2:
            reason = self._refusal(node, kernel) or ""
            if not reason and kernel.grid != "kept":
                return self._take([node], kernel)
        if region and self._target.table is not None:
            return self._take(region, self._target.table, is_table=True)
        if any(map(nodes.is_float, node.all_input_nodes)) or kernel is not None:
            is_written = is_volatile(node) and (kernel is None or not reason)
            self.refused[node] = "its tensor is changed in place" if is_written else reason
        return None

    def _take(self, members: list[Node], kernel: Kernel, *, is_table: bool = False) -> Group:
        self._free.difference_update(members)
        self.moves.difference_update(members)
        parameters = []
        if kernel.weight is not None:
            parameters = [
                arguments_of(members[0]).get(name) for name in (kernel.weight.name, "bias")
            ]
        elif kernel.grid == "readers":
            parameters = list(members[0].all_input_nodes[1:])
        inputs = [
            (node, operand)
            for node in members
            for operand in (self._variable_operands(node) if is_table else node.all_input_nodes)
            if nodes.is_float(operand) and operand not in members and operand not in parameters
        ]
        return Group(members, kernel, members[-1], inputs, is_table)

    def _fuse(self, group: Group) -> None:
        node, has_moved = group.result, False
        while (reader := nodes.only_reader(node)) is not None and not is_volatile(reader):
            op, table = op_of(reader), self._table_beginning_with(reader)
            if (
                op in group.kernel.fuses
                and (reader in self._free or table)
                and self._variable_operands(reader) == [node]
                and (op in families.CLAMPS or not has_moved)
            ):
                group.result = reader
                self._free.discard(reader)
                self.moves.discard(reader)
                del table[:1]
            elif (
                reader in self.moves
                and op in families.COMMUTING_WITH_CLAMPS
                and reader.args[0] is node
            ):
                has_moved = True
            else:
                break
            node = reader

    def _table_beginning_with(self, first: Node) -> list[Node]:
        return next((each for each in self._tables.values() if each[:1] == [first]), [])


def as_program(members: list[Node], fixed: set[Node]) -> tuple[Program, list[Node]]:
    """And what it reads, with the constants last."""
    read = dict.fromkeys(each for node in members for each in node.all_input_nodes)
    operands = sorted((each for each in read if each not in members), key=fixed.__contains__)
    function = fx.Graph()
    copies = {each: function.placeholder(f"operand_{at}") for at, each in enumerate(operands)}
    for node in members:
        copies[node] = function.node_copy(node, copies.__getitem__)
    function.output(copies[members[-1]])
    return Program(function), operands
