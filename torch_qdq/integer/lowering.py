"""Rewrites the graph of a frozen model to run on codes, as its target does."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from torch_qdq.graph import QuantizedGraph, nodes
from torch_qdq.graph.nodes import arguments_of, is_volatile, op_of
from torch_qdq.graph.program import NAME, ROLE, erase_unused, evaluate
from torch_qdq.integer.arithmetic import Arithmetic
from torch_qdq.integer.coded_graph import CodedGraph, Codes
from torch_qdq.integer.freeze import APART, FrozenElementwiseOp, StoredParameters
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.kernels import KERNELS, KernelStep, Linear
from torch_qdq.integer.lookup import Form
from torch_qdq.integer.steps import Constant, Embedding, Lookup, Quantize, ordered_topk
from torch_qdq.nn import FakeQuantize
from torch_qdq.nn.model_tree import joined
from torch_qdq.targets import families

_UNARY = families.ELEMENTWISE + families.aten("sigmoid tanh")


class _NoKernel(Exception):
    """Says why an op has to run in float."""


class IntegerRewriter:
    """Takes the nodes in order. `float_ops` has the kernels that had to stay in float, and why."""

    def __init__(self, frozen: QuantizedGraph, graph: fx.Graph, arithmetic: Arithmetic) -> None:
        self.float_ops: list[tuple[str, str]] = []
        self._frozen, self._arithmetic = frozen, arithmetic
        self._graph, self._fixed = CodedGraph(graph), nodes.fixed_nodes(graph)
        self._modules = dict(frozen.named_modules(remove_duplicate=False))
        self._grids: dict[FakeQuantize, Grid] = {}
        self._early: dict[tuple[Node, int], Codes] = {}

    def run(self) -> None:
        graph = self._graph
        # A result that nothing reads, such as the indices of a pooling, would keep its float op.
        erase_unused(graph.graph.find_nodes(op="call_function", target=operator.getitem))
        for node in list(graph.graph.nodes):
            if node.users:
                self._visit(node)
        erase_unused(graph.replaced)

    def _visit(self, node: Node) -> None:
        graph, role, first = (
            self._graph,
            node.meta.get(ROLE),
            next(iter(node.all_input_nodes), None),
        )
        if (grid := self._grid_of(node)) is not None:
            graph.replace(node, self._quantized(node, grid))
        elif role == "kernel":
            try:
                self._lower_kernel(node)
            except _NoKernel as reason:
                self.float_ops.append((node.meta[NAME], str(reason)))
        elif role == "move" and first in graph.codes:
            graph.carry(node)
        elif op_of(node) == "aten.sym_size" and first in graph.codes:
            node.update_arg(0, graph.codes[first].node)
        elif op_of(node) == "aten.topk":
            node.args, node.kwargs = tuple(arguments_of(node).values())[:4], {}
            node.target = ordered_topk

    def _module_of(self, node: Any) -> Any:
        is_call = isinstance(node, Node) and node.op == "call_module"
        return self._modules.get(node.target) if is_call else None

    def _grid_of(self, node: Node | None) -> Grid | None:
        """If the node is a quantizer."""
        quantizer = self._module_of(node)
        if not isinstance(quantizer, FakeQuantize):
            return None
        if quantizer not in self._grids:
            dtype = self._arithmetic.byte_dtype if quantizer.num_bits <= 8 else torch.int16
            self._grids[quantizer] = Grid.of(quantizer).stored_as(dtype)
        return self._grids[quantizer]

    def _quantized(self, quantizer: Node, grid: Grid) -> Codes:
        graph, (value,) = self._graph, quantizer.all_input_nodes
        if value in graph.codes:
            return graph.on_grid(quantizer, graph.codes[value], grid)
        if value in self._fixed:
            constant = Constant(evaluate(self._frozen, value).detach(), grid)
            return Codes(graph.add(quantizer, constant), grid)
        source = value
        while source.meta.get(ROLE) == "move":
            source = source.all_input_nodes[0]
        if source.op == "placeholder" and not is_volatile(source):
            return self._quantized_early(value, grid, quantizer.meta[NAME])
        return Codes(graph.add(quantizer, Quantize([], grid), value), grid)

    def _quantized_early(self, value: Node, grid: Grid, name: str) -> Codes:
        """An input is quantized before it is moved, so that a file can take its codes."""
        key = value, id(grid)
        if key in self._early:
            return self._early[key]
        if value.op == "placeholder":
            codes = Codes(self._graph.add(value.next, Quantize([], grid), value, name=name), grid)
        else:
            codes = self._quantized_early(value.all_input_nodes[0], grid, name)
            codes = self._graph.moved(value, codes)
        return self._early.setdefault(key, codes)

    def _lower_kernel(self, node: Node) -> None:
        """With the clamps that lie between it and its quantizer."""
        limits, moves = torch.tensor([-torch.inf, torch.inf]), []
        reader = next(iter(node.users)) if len(node.users) == 1 else None
        while reader is not None:
            has_fixed_limits = self._fixed.issuperset(reader.all_input_nodes[1:])
            if op_of(reader) in families.CLAMPS and has_fixed_limits:
                limits = self._as_function(reader)(limits).flatten()
            elif (
                op_of(reader) in families.COMMUTING_WITH_CLAMPS and reader.meta.get(ROLE) == "move"
            ):
                moves.append(reader)
            else:
                break
            reader = next(iter(reader.users)) if len(reader.users) == 1 else None

        grid = self._grid_of(reader)
        if reader is None or grid is None:
            self._graph.replace(node, self._kernel(node, None, None))
            return
        codes = Codes(self._kernel(node, grid, grid.within(limits)), grid)
        for move in moves:
            codes = self._graph.moved(move, codes)
        self._graph.replace(reader, codes)

    def _kernel(self, node: Node, grid: Grid | None, clamped: Grid | None) -> Node:
        op, module = op_of(node), self._module_of(node)
        if op == "aten.embedding":
            return self._embedding(node, grid, clamped)
        if op in KERNELS:
            return self._computed(node, clamped)
        if grid is not None and clamped is not None:
            if op in families.CONCATENATIONS:
                return self._joined(node, grid, clamped)
            if isinstance(module, FrozenElementwiseOp) or op in _UNARY:
                codes = self._codes_of(node.args[0])
                function = module or self._as_function(node)
                only_op = _only_op(module.function.graph().nodes if module else [node])
                name = module.form if module else "sigmoid" if op == "aten.sigmoid" else None
                form, factors = (
                    Form.of(name, function, self._arithmetic),
                    module and module.factors(),
                )
                lookup = Lookup(codes.grid, clamped, function, only_op, form, factors)
                return self._graph.add(node, lookup, codes.node)
        raise _NoKernel(
            APART if op in families.CONCATENATIONS else "its integer arithmetic is not known"
        )

    def _computed(self, node: Node, output: Grid | None) -> Node:
        options, cls = arguments_of(node), KERNELS[op_of(node)]
        has_weight = issubclass(cls, Linear)
        stored = self._stored(options.pop("weight")) if has_weight else None
        options.pop("bias", None)
        names = [name for name in options if name in ("self", "input", "other", "mat2")]
        operands = [self._codes_of(options.pop(name)) for name in names]
        if stored is not None and stored.stored_weight.num_bits > 8:
            raise _NoKernel("the runtime has no integer kernel for weights past 8 bits")

        def store(kernel: KernelStep) -> None:
            if isinstance(kernel, Linear) and stored is not None:
                kernel.store(stored.stored_weight, stored.stored_bias, options.get("groups", 1))

        return self._add_kernel(node, operands, output, options, store)

    def _add_kernel(
        self,
        node: Node,
        operands: Sequence[Codes],
        output: Grid | None,
        options: dict[str, Any],
        finish: Callable[[KernelStep], None],
    ) -> Node:
        grids = [each.grid for each in operands]
        finish(kernel := KERNELS[op_of(node)](str(node.target), self._arithmetic, grids, output))
        if reason := kernel.refusal():
            raise _NoKernel(reason)
        return self._graph.add(node, kernel, *(each.node for each in operands), **options)

    def _embedding(self, node: Node, grid: Grid | None, clamped: Grid | None) -> Node:
        graph, (weight, indices, *_) = self._graph, node.args
        if grid is None or clamped is None:
            return graph.add(node, Embedding(self._stored(weight).stored_weight), indices)
        rows = Constant(self._stored(weight).stored_weight.dequantize(), grid)
        table = graph.add(node, rows, name=joined(node.meta[NAME], "rows"))
        found = graph.call(node, node.target, table, indices)
        return graph.clamped(node, Codes(found, grid), clamped).node

    def _joined(self, node: Node, grid: Grid, clamped: Grid) -> Node:
        graph, tensors = self._graph, arguments_of(node)["tensors"]
        parts = [
            graph.on_grid(node, each, grid, joined(node.meta[NAME], "input")).node
            for each in list(map(self._codes_of, tensors))
        ]
        whole = graph.call(node, node.target, parts, *node.args[1:], **node.kwargs)
        return graph.clamped(node, Codes(whole, grid), clamped).node

    def _codes_of(self, operand: Any) -> Codes:
        if operand not in self._graph.codes:
            raise _NoKernel("an input of it is in float")
        return self._graph.codes[operand]

    def _stored(self, weight: Any) -> StoredParameters:
        stored = self._module_of(next(iter(weight.args), None))
        if not isinstance(stored, StoredParameters):
            raise _NoKernel("its weight is in float")
        if stored.stored_weight.block_size is not None:
            raise _NoKernel("its weight has blocks")
        return stored

    def _as_function(self, node: Any) -> Any:
        """Of the node's first argument."""
        if not self._fixed.issuperset(node.all_input_nodes[1:]):
            raise _NoKernel("its integer arithmetic is not known")
        args, kwargs = evaluate(self._frozen, (node.args[1:], node.kwargs))

        def function(values: Tensor) -> Tensor:
            return node.target(values, *args, **kwargs)

        return function


def _only_op(function: Iterable[Node]) -> tuple[str, dict[str, Any]] | None:
    first, *others = (each for each in function if each.op == "call_function")
    if others:
        return None
    options = arguments_of(first).items()
    return op_of(first), {name: each for name, each in options if not isinstance(each, Node)}
