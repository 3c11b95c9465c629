"""Finds where a graph masks values. A mask can be of any size, so its place has to tell."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from torch_qdq.graph import nodes
from torch_qdq.graph.nodes import is_float, op_of
from torch_qdq.graph.program import evaluate
from torch_qdq.targets import families
from torch_qdq.targets.families import aten

_PRODUCTS = (
    aten("linear embedding")
    + families.MATMULS
    + families.CONVOLUTIONS
    + families.TRANSPOSED_CONVOLUTIONS
)
_SOFTMAXES = aten("softmax log_softmax logsumexp cross_entropy_loss")
_MOVES = families.REARRANGEMENTS + families.SELECTIONS + aten("triu tril")
_SUMS = aten("add sub baddbmm")
_FILLS = aten(
    "masked_fill masked_scatter index_fill index_put scatter fill copy threshold pad "
    "constant_pad_nd full full_like new_full where"
)
_ZEROS = aten("zeros zeros_like new_zeros")
_BLANKS = _ZEROS + aten("ones_like new_ones full_like new_full empty_like new_empty")
_BEFORE_SOFTMAX = _MOVES + _SUMS + _FILLS + families.CONCATENATIONS + families.ELEMENTWISE


def is_product(node: Node) -> bool:
    return op_of(node) in _PRODUCTS


class Masks:
    def __init__(self, graph: fx.Graph, model: nn.Module) -> None:
        self._graph, self._model, self._fixed = graph, model, nodes.fixed_nodes(graph)
        products = list(filter(is_product, graph.nodes))
        parameters = dict(model.named_parameters(remove_duplicate=False))
        held = [node for node in graph.find_nodes(op="get_attr") if node.target in parameters]
        self._activations, self._of_parameters = self._made_from(products), self._made_from(held)
        self._learned = self._made_from(n for n in held if parameters[n.target].requires_grad)

        self.before_softmax: set[Node] = set()
        multiplied: set[Node] = set()  # On its way to a first product, as a mask is not.
        for node in reversed(graph.nodes):
            passes_on = _op(node) in _BEFORE_SOFTMAX or nodes.has_tag(node, torch.Tag.pointwise)
            if op_of(node) in _SOFTMAXES or (passes_on and node in self.before_softmax):
                self.before_softmax.update(_sources(node))
            if is_product(node) or node in multiplied:
                multiplied.update(set(_sources(node)) - self._activations)
        inputs = set(graph.find_nodes(op="placeholder"))
        self._varying = self._made_from([*products, *inputs]) | self._learned
        self._signals = self._made_from([*products, *inputs & multiplied]) | self._learned

    def begin_at(self, node: Node, *, is_foldable: bool = False) -> bool:
        """`is_foldable` says that a parameter which the node adds could be a layer's bias."""
        if node.op == "get_attr":
            value = None if node in self._of_parameters else self._value_of(node)
            return value is not None and bool(value.isinf().any())
        if _op(node) in _FILLS:
            arguments = nodes.arguments_of(node)
            names = ["value", "values", "src", "source", "fill_value"]
            names += ["self", "other"] if op_of(node) == "aten.where" else []
            values = [arguments[name] for name in names if arguments.get(name) is not None]
            if node in self.before_softmax:
                return not self._activations.issuperset(values)
            return any(each not in self._varying and not self._is_zero(each) for each in values)
        if _op(node) not in _SUMS or len(_sources(node)) < 2:
            return False
        return any(
            (node in self.before_softmax and not (is_foldable and each in self._of_parameters))
            or (node in self._activations and self._is_mask_to_add(each))
            for each in set(_sources(node)) - self._activations
        )

    def _is_mask_to_add(self, node: Node) -> bool:
        """A scaled switch, as `(1 - mask) * -1e9` is, or what is left of one in a buffer."""
        if node in self._signals:
            return False
        if (value := self._value_of(node)) is not None:
            return len(levels := value.unique()) == 2 and 0 in levels
        if op_of(node) in _MOVES:
            return any(map(self._is_mask_to_add, _sources(node)))
        return op_of(node) == "aten.mul" and len(set(node.all_input_nodes) - self._fixed) == 1

    def _is_zero(self, value: Any) -> bool:
        if not isinstance(value, Node):
            return value == 0
        known = self._value_of(value)
        return op_of(value) in _ZEROS or (known is not None and not known.any())

    def _value_of(self, node: Node) -> Tensor | None:
        value = evaluate(self._model, node) if node in self._fixed else None
        return value if isinstance(value, Tensor) and not value.is_meta else None

    def _made_from(self, origins: Iterable[Node]) -> set[Node]:
        found = set(origins)
        for node in self._graph.nodes:
            if is_float(node) and not found.isdisjoint(_sources(node)):
                found.add(node)
        return found


def _op(node: Node) -> str:
    """In place or not."""
    return op_of(node).removesuffix("_")


def _sources(node: Node) -> list[Node]:
    """The floats whose values it reads, and not only their shape or dtype."""
    count = 0 if op_of(node) in _BLANKS else 1 if op_of(node) in _MOVES else None
    return list(filter(is_float, node.all_input_nodes[:count]))
