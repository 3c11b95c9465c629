"""Writes the ops that take the place of a node."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from torch_qdq.graph import nodes
from torch_qdq.graph.nodes import LINE, MODULE, add_call, example
from torch_qdq.graph.program import VOLATILE, erase_unused, evaluate, fetch

# Takes an `Ops` and the node's arguments by name. Returns its results, or None to leave it.
Rule = Callable[["Ops", dict[str, Any]], Any]

_OVERLOADS = {
    **dict.fromkeys(["add", "sub", "mul", "div", "slice"], "Tensor"),
    **dict.fromkeys(["select", "transpose", "unflatten", "movedim", "softmax", "sym_size"], "int"),
    "flatten": "using_ints",
    **dict.fromkeys(["masked_fill", "gt"], "Scalar"),
    "mean": "dim",
    "where": "self",
    "to": "dtype",
}


class Ops:
    """`ops.add(a, b)` puts a call of `aten.add` before `node`, with `notes` in its meta."""

    def __init__(self, node: Node, data: set[Node], model: nn.Module) -> None:
        self.node, self._data, self._model = node, data, model
        self.notes: Callable[[], dict[str, Any]] = dict

    def __getattr__(self, name: str) -> Callable[..., Node]:
        return partial(
            self._call, fetch(torch.ops.aten, f"{name}.{_OVERLOADS.get(name, 'default')}")
        )

    def is_data(self, value: Any) -> bool:
        """Whether it depends on the values of the model's inputs."""
        return isinstance(value, Node) and value in self._data

    def known(self, node: Node) -> Tensor | None:
        """Its value, if the model's state alone decides that."""
        value = evaluate(self._model, node) if node in nodes.fixed_nodes(node.graph) else None
        return None if value is None or value.is_meta else value

    def full(self, shape: list[Any], value: float) -> Node:
        like, graph = example(self.node), self.node.graph
        with graph.inserting_before(self.node):
            options = {"dtype": like.dtype, "device": like.device}
            node = graph.call_function(torch.ops.aten.full.default, (shape, value), options)
        node.meta = {key: self.node.meta[key] for key in (MODULE, LINE)}
        node.meta["val"] = like.new_full(example(shape), value)
        return node

    def again(self, node: Node, old: Node, new: Node) -> Node:
        """That node's op, on `new` in place of `old`."""
        return self._call(node.target, *(new if each is old else each for each in node.args))

    def apply(self, rule: Rule) -> None:
        result = rule(self, nodes.arguments_of(self.node))
        if result is None:
            return
        olds = list(self.node.users) if isinstance(result, list) else [self.node]
        for old in olds:
            new = result[old.args[1]] if old.target is operator.getitem else result
            new.meta[VOLATILE] = nodes.is_volatile(old)
            old.replace_all_uses_with(new)
        erase_unused([*(result if isinstance(result, list) else ()), *olds])

    def _call(self, op: Any, *args: Any) -> Node:
        node = add_call(self.node, op, *args)
        node.meta |= self.notes()
        if not self._data.isdisjoint(node.all_input_nodes):
            self._data.add(node)
        return node
