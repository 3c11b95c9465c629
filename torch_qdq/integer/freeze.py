"""Freezes a prepared model: its weights become codes, and its grids and tables become fixed.

The result computes what the simulation does, bit for bit. An export's back end starts from it.
"""

from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from torch_qdq.graph import ElementwiseOp, QuantizedGraph
from torch_qdq.graph.nodes import fixed_nodes
from torch_qdq.graph.ops import is_apart
from torch_qdq.graph.program import NAME, SUBPROGRAM, Program, erase_unused, evaluate, fetch
from torch_qdq.integer.factors import fold_factors
from torch_qdq.nn import FakeQuantize, FakeQuantizeFloat, QuantizedTensor, Table
from torch_qdq.nn.mixins import Mixin, mix_in
from torch_qdq.nn.model_tree import modules_of, placed_weights
from torch_qdq.nn.place import Parameters, Place
from torch_qdq.readers.parts import as_rows
from torch_qdq.run.models import float32_copy_on_cpu

M = TypeVar("M", bound=nn.Module)
FACTORS = "factors"  # The buffer of a frozen graph's quantizer that has its input's factors.
APART = "it reads or writes a tensor whose parts are too unlike for one grid"
StoredBias = QuantizedTensor | Tensor | None  # A plain tensor if it stays in float.


class StoredParameters(Mixin):
    """Computes from its codes, and no longer reads the float parameters."""

    stored_weight: QuantizedTensor
    stored_bias: StoredBias

    def simulated(self, *floats: Any) -> Parameters:
        return self.stored_weight.dequantize(), floats_of(self.stored_bias)


def floats_of(bias: StoredBias) -> Tensor | None:
    return bias.dequantize() if isinstance(bias, QuantizedTensor) else bias


class FrozenElementwiseOp(Mixin, ElementwiseOp):
    constants: list[Any]
    stored_factors: Tensor | None

    def factors(self) -> Tensor | None:
        return self.stored_factors

    def exact(self, input: Tensor, *_: Any) -> Tensor:
        return super().exact(input, *self.constants)


class FrozenTable(Mixin, Table):
    stored_entries: Tensor

    def entries(self) -> Tensor:
        return self.stored_entries


@torch.no_grad()
def freeze(model: M) -> M:
    """A copy on the CPU. Layers with no range stay as they are, and raise if called."""
    frozen = float32_copy_on_cpu(model)
    for place, placed in placed_weights(frozen).items():
        axes = place.read_along[0] if place.alias and place.read_along else None
        is_known = axes or not place.alias or isinstance(placed.host, QuantizedGraph)
        if _has_ranges(place) and is_known:
            weight, bias = placed.floats()
            weight = as_rows(weight, axes) if axes else weight
            codes, bias_codes = place.integers(weight, bias)
            if codes is not None:
                _, bias, _ = place.refined(weight, bias)
                stored = mix_in(place, StoredParameters)
                stored.stored_weight = codes
                stored.stored_bias = bias_codes or (bias if bias is None else bias.detach())
    for graph in modules_of(frozen, QuantizedGraph).values():
        _freeze_graph(graph)
    for place in modules_of(frozen, Place).values():
        has_factors = {"input_factors", "output_factors"} & {*place.refined_parts()}
        if isinstance(place, StoredParameters) and not has_factors:
            place.refinement = None  # Each buffer would cost an exporter as much as a node.
    for table in filter(_has_ranges, modules_of(frozen, Table).values()):
        table.register_buffer("stored_entries", table.entries())
        mix_in(table, FrozenTable)
    for quantizer in modules_of(frozen, FakeQuantize).values():
        if not quantizer.per_call and quantizer.is_ready:
            scale, _ = quantizer.grid()
            quantizer.log_gain = None  # Before set_grid clears it, as the original shares it.
            quantizer.set_grid(scale, quantizer.zero_point)
            quantizer.zero_point = quantizer.zero_point.to(quantizer.code_dtype)
    for each in modules_of(frozen, FakeQuantizeFloat).values():
        if not each.per_call and each.is_ready:
            each.scale, each.log_gain = each.grid()[0], None
    return frozen


def _freeze_graph(model: QuantizedGraph) -> None:
    """Works out what the graph computes from parameters alone, and takes that out of it."""
    graph = model.eval_trace.program.graph()
    for node in graph.find_nodes(op="get_attr"):
        if SUBPROGRAM not in node.meta and not isinstance(
            mode := fetch(model, node.target), Tensor
        ):
            _replace_with_value(node, mode)  # That of a dropout's module.
    for node in graph.find_nodes(op="call_module"):
        op, operands = fetch(model, node.target), node.all_input_nodes
        if isinstance(op, StoredParameters):
            node.args = ()
        elif isinstance(op, ElementwiseOp) and any(map(is_apart, op.quantizers().values())):
            model.float_ops = [*model.float_ops, (node.meta[NAME], APART)]
            _inline(node, op.function)
        elif isinstance(op, ElementwiseOp):
            constants = evaluate(model, node.args[1:])
            op.register_buffer("stored_factors", op.factors())
            mix_in(op, FrozenElementwiseOp).constants = [each.detach() for each in constants]
            node.args = node.args[:1]
        erase_unused(operands)
    if factors := _multiply_by_input_factors(graph, model):
        state = [each for each in fixed_nodes(graph) if each.op == "get_attr"]
        fold_factors(graph, dict(zip(state, evaluate(model, state), strict=True)), factors)
    for node in graph.find_nodes(op="call_module"):
        if is_apart(fetch(model, node.target)):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    model.eval_trace = model.train_trace = replace(model.eval_trace, program=Program(graph))


def _replace_with_value(node: fx.Node, value: Any) -> None:
    for user in list(node.users):
        arguments: Any = fx.map_arg((user.args, user.kwargs), lambda n: value if n is node else n)
        user.args, user.kwargs = arguments
    node.graph.erase_node(node)


def _inline(call: fx.Node, function: Program) -> None:
    inner = function.graph()
    copies: Any = dict(zip(inner.find_nodes(op="placeholder"), call.args, strict=True))
    with call.graph.inserting_before(call):
        call.replace_all_uses_with(call.graph.graph_copy(inner, copies))  # type: ignore[arg-type]
    for node in inner.nodes:
        if node.op == "call_function":
            copies[node].meta = {NAME: call.meta[NAME]}
    call.graph.erase_node(call)


def _multiply_by_input_factors(graph: fx.Graph, model: nn.Module) -> set[fx.Node]:
    """Takes that step out of the places, into nodes. Returns those that fetch the factors."""
    factors: dict[Any, fx.Node] = {}
    for node in graph.find_nodes(op="call_module"):
        path, _, name = node.target.rpartition(".")
        refinement = fetch(model, path).refinement if name == "input_quantizer" else None
        if refinement is not None and "input_factors" in refinement.parts():
            with graph.inserting_before(node):
                if refinement not in factors:
                    fetch(model, node.target).register_buffer(FACTORS, refinement.input_factors)
                    factors[refinement] = graph.get_attr(f"{node.target}.{FACTORS}")
                operands = *node.all_input_nodes, factors[refinement]
                node.args = (graph.call_function(torch.ops.aten.mul.Tensor, operands),)
            node.all_input_nodes[0].meta[NAME] = node.meta[NAME]
    for refinement in factors:
        refinement.change(input_factors=None)
    return set(factors.values())


def _has_ranges(place: Place) -> bool:
    return all(each.is_ready for each in place.quantizers().values())
