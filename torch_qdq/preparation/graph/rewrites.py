"""Gives a graph the form in which converters hand it to a runtime. It computes the same."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from torch_qdq.graph import nodes
from torch_qdq.graph.folding import folded, norm_as_affine
from torch_qdq.graph.nodes import FOLDED, FOLDED_NORM, LABEL, MODULE, add_call, example, op_of
from torch_qdq.graph.program import VOLATILE
from torch_qdq.preparation.graph.masks import Masks
from torch_qdq.preparation.patterns import NameIndex
from torch_qdq.targets.families import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, aten

_ATEN = torch.ops.aten
_LAYERS = "aten.linear", *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS
_ADAPTIVE_POOLS = aten("", "adaptive_avg_pool")

Affine = tuple[Any, Any]  # The gain and the shift. Each is a node, a number or None.


def rewrite(graph: fx.Graph, model: nn.Module, overrides: Iterable[Any]) -> None:
    index = NameIndex(name for name, _ in model.named_modules(remove_duplicate=False))
    named = [index.matching(each) for each in overrides if isinstance(each, str)]
    fixed = nodes.fixed_nodes(graph)
    for node in list(graph.nodes):
        if node not in fixed:
            _as_linear(node, fixed)
            _as_mean(node)
    fixed, masks = nodes.fixed_nodes(graph), Masks(graph, model)
    masking = {
        node
        for node in filter(nodes.is_float, graph.nodes)
        if masks.begin_at(node, is_foldable=True)
    }
    for node in list(graph.nodes):
        if (
            op_of(node) in _LAYERS
            and node not in fixed
            and fixed.issuperset(node.all_input_nodes[1:])
        ):
            _fold_readers(node, fixed, masking)
            if op_of(node) == "aten.linear":
                _fold_norm_of_rows(node, fixed, named)
    for node in list(graph.nodes):
        if _is_fixed_norm(node, fixed) and node not in fixed and example(node).dim() <= 5:
            _as_depthwise(node)


def _as_linear(node: Node, fixed: set[Node]) -> None:
    """A product with a matrix of parameters."""
    if op_of(node) in ("aten.matmul", "aten.mm"):
        bias, (input, weight) = None, node.args
    elif op_of(node) == "aten.addmm" and set(node.kwargs.values()) <= {1}:
        bias, input, weight = node.args
    else:
        return
    if weight not in fixed or example(weight).dim() != 2 or not nodes.is_float(node):
        return
    if bias is None or example(bias).shape == example(weight).shape[1:]:
        weight = add_call(node, _ATEN.t.default, weight)
        linear = add_call(node, _ATEN.linear.default, input, weight, bias)
        linear.meta[LABEL] = op_of(node)
        nodes.replace(node, linear)


def _as_mean(node: Node) -> None:
    """Global pooling, which then has a grid of its own, and a faster kernel in LiteRT."""
    sizes: Any = node.args[1] if op_of(node) in _ADAPTIVE_POOLS else []
    if set(sizes) == {1}:
        mean = add_call(node, _ATEN.mean.dim, node.args[0], [*range(-len(sizes), 0)], True)
        mean.meta[LABEL] = op_of(node)
        nodes.replace(node, mean)


def _fold_readers(layer: Node, fixed: set[Node], masking: set[Node]) -> None:
    rank, weight = example(layer).dim(), example(nodes.arguments_of(layer)["weight"])
    if weight.dim() < 2:
        return
    axis = rank - 1 if op_of(layer) == "aten.linear" else rank - weight.dim() + 1
    while (reader := nodes.only_reader(layer)) is not None and reader not in masking:
        if _is_fixed_norm(reader, fixed) and axis == 1:
            affine = _affine_of_norm(reader, reader)
        elif (found := _affine_of_arithmetic(reader, layer, axis, fixed)) is not None:
            affine = found
        else:
            break
        reader.prepend(layer)  # What the reader needs may have been computed after the layer.
        _fold(layer, affine)
        nodes.replace(reader, layer)


def _fold_norm_of_rows(linear: Node, fixed: set[Node], named: list[set[str]]) -> None:
    """Not if an override names the norm without the linear, and so takes it for an op."""
    norm, own = _norm_of_rows(linear, fixed), linear.meta[MODULE]
    if norm is not None and all(own in each for each in named if norm.meta[MODULE] in each):
        _fold(linear, _affine_of_norm(norm, linear))
        linear.meta[FOLDED_NORM] = norm.meta[MODULE]
        nodes.replace(norm, norm.all_input_nodes[0])


def _fold(layer: Node, affine: Affine) -> None:
    arguments = nodes.arguments_of(layer)
    groups = arguments["groups"] if op_of(layer) in TRANSPOSED_CONVOLUTIONS else None
    pair = add_call(layer, folded, arguments["weight"], arguments["bias"], *affine, groups)
    new_weight, new_bias = nodes.unpacked(pair, layer)
    nodes.set_argument(layer, "weight", new_weight)
    if example(new_bias) is None:
        layer.graph.erase_node(new_bias)
    else:
        nodes.set_argument(layer, "bias", new_bias)
    layer.meta[FOLDED] = layer.meta.get(FOLDED, 0) + 1


def _norm_of_rows(linear: Node, fixed: set[Node]) -> Node | None:
    """A BatchNorm1d for which the tokens of its output are made rows."""
    readers = [
        each
        for each in nodes.value_readers(linear)
        if op_of(each) not in aten("reshape_as view_as") or each.args[0] is linear
    ]
    if len(readers) != 1 or op_of(readers[0]) not in aten("flatten reshape view"):
        return None
    norm, shape = nodes.only_reader(readers[0]), example(readers[0]).shape
    if norm is None or not _is_fixed_norm(norm, fixed) or len(shape) != 2:
        return None
    is_ready = all(each < linear for each in norm.all_input_nodes[1:])
    has_channels = type(shape[1]) is int and shape[1] == example(linear).size(-1)
    return norm if is_ready and has_channels else None


def _is_fixed_norm(node: Node, fixed: set[Node]) -> bool:
    return (
        op_of(node) == "aten.batch_norm"
        and not nodes.arguments_of(node)["training"]
        and fixed.issuperset(node.all_input_nodes[1:])
    )


def _affine_of_norm(norm: Node, before: Node) -> Affine:
    arguments = nodes.arguments_of(norm)
    state = (arguments[name] for name in ("weight", "bias", "running_mean", "running_var", "eps"))
    gain, shift = nodes.unpacked(add_call(before, norm_as_affine, *state), before)
    return gain, shift


def _affine_of_arithmetic(node: Node, layer: Node, axis: int, fixed: set[Node]) -> Affine | None:
    """For a product or a sum with a number, or with a parameter for each channel."""
    if op_of(node) not in ("aten.mul", "aten.add") or node.kwargs or len(node.args) != 2:
        return None
    other: Any = node.args[1] if node.args[0] is layer else node.args[0]
    if isinstance(other, Node):
        value, output = example(other), example(layer)
        if other not in fixed or not isinstance(value, Tensor) or value.dim() > output.dim():
            return None
        sizes = dict(enumerate(value.shape, output.dim() - value.dim()))
        if sizes.pop(axis, 1) not in (1, output.size(axis)) or set(sizes.values()) - {1}:
            return None
    if example(node).dtype != example(layer).dtype:
        return None
    return (other, None) if op_of(node) == "aten.mul" else (None, other)


def _as_depthwise(norm: Node) -> None:
    """Runtimes have no integer BatchNorm, but it is a depthwise convolution of size 1."""
    input: Any = norm.args[0]
    rank, channels = max(example(norm).dim() - 2, 1), example(norm).size(1)
    is_flat, dtype = example(norm).dim() == 2, example(norm).dtype
    gain, shift = (
        add_call(norm, _ATEN.to.dtype, each, dtype) for each in _affine_of_norm(norm, norm)
    )
    weight = add_call(norm, _ATEN.reshape.default, gain, [channels, 1, *[1] * rank])
    input = add_call(norm, _ATEN.unsqueeze.default, input, 2) if is_flat else input
    convolve, ones = getattr(_ATEN, f"conv{rank}d").default, [1] * rank
    output = add_call(norm, convolve, input, weight, shift, ones, [0] * rank, ones, channels)
    output.meta[LABEL] = op_of(norm)
    output.meta[VOLATILE] = nodes.is_volatile(norm)
    nodes.replace(norm, add_call(norm, _ATEN.squeeze.dim, output, 2) if is_flat else output)
