"""Rewrites the graph of a frozen model to run on codes throughout."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from torch_qdq.graph import QuantizedGraph
from torch_qdq.graph.nodes import arguments_of, op_of
from torch_qdq.graph.program import ROLE, ROW_LENGTH, evaluate
from torch_qdq.integer.arithmetic import Arithmetic
from torch_qdq.integer.coded_graph import Codes
from torch_qdq.integer.freeze import FrozenElementwiseOp
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.kernels import KernelStep
from torch_qdq.integer.lowering import IntegerRewriter
from torch_qdq.integer.micro import functions, norms, softmax
from torch_qdq.integer.micro.circuit import Circuit
from torch_qdq.targets.families import NORMS, aten


class MicroRewriter(IntegerRewriter):
    _graph: Circuit

    def __init__(self, frozen: QuantizedGraph, graph: fx.Graph, arithmetic: Arithmetic) -> None:
        super().__init__(frozen, graph, arithmetic)
        self._graph = Circuit(graph)

    def _visit(self, node: Node) -> None:
        add, op, first = self._graph, op_of(node), next(iter(node.all_input_nodes), None)
        add.place = node
        if op in NORMS and first in add.codes:
            add.replace(node, self._norm(node))
        elif op == "aten.argmax" and first in add.codes:
            node.update_arg(0, add.codes[first].node)
        elif op == "aten.mul" and first in add.codes and ROLE not in node.meta:
            factors = evaluate(self._frozen, node.args[1])  # Those that no norm could take in.
            add.replace(node, functions.affine(add, add.codes[first], factors, None))
        else:
            super()._visit(node)

    def _norm(self, node: Node) -> Codes:
        add, given = self._graph, arguments_of(node)
        eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
        (size,), is_centred = given["normalized_shape"], op_of(node) == "aten.layer_norm"
        x = norms.normalized(add, add.codes[given["input"]], size, eps, is_centred=is_centred)
        x = functions.affine(add, x, *evaluate(self._frozen, (given["weight"], given.get("bias"))))
        add.named(x)
        return x

    def _kernel(self, node: Node, grid: Grid | None, clamped: Grid | None) -> Node:
        add, op, module = self._graph, op_of(node), self._module_of(node)
        if clamped is not None and isinstance(module, FrozenElementwiseOp):
            return add.named(functions.function(add, module, self._codes_of(node.args[0]), clamped))
        if clamped is not None and op in aten("sigmoid tanh abs rsqrt"):
            x = self._codes_of(node.args[0])
            if op == "aten.rsqrt":  # The kernel fails on a negative code.
                x = add.clamped(node, x, x.grid.within(torch.tensor([0, torch.inf])))
            return add.named(add.builtin(op.removeprefix("aten."), x, clamped))
        return super()._kernel(node, grid, clamped)

    def _add_kernel(
        self,
        node: Node,
        operands: Sequence[Codes],
        output: Grid | None,
        options: dict[str, Any],
        finish: Callable[[KernelStep], None],
    ) -> Node:
        assert output is not None
        add, length = self._graph, node.meta.get(ROW_LENGTH, 0)
        if softmax.leaks(x := operands[0], length, output):
            return add.named(softmax.without_floor(add, x, options["dim"], length, output))
        return add.named(add.kernel(str(node.target), operands, output, options, finish))
