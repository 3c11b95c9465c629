"""Folds multiplications by a factor for each channel, in a frozen graph or an exported program.

Powers of two, as SmoothQuant's are, go into the normalization before them and change no bit.
A factor and its reciprocal, as equalization leaves them, cancel, which saves two roundings.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from torch_qdq.graph.channels import HOMOGENEOUS, PADS, spares_axis
from torch_qdq.graph.nodes import arguments_of, example, has_tag, is_volatile, op_of, set_argument
from torch_qdq.targets.families import AVERAGE_POOLS, MAX_POOLS, aten

_OPS, _MUL = torch.ops.aten, torch.ops.aten.mul.Tensor
_MOST_ROUNDING = 4 * torch.finfo(torch.float32).eps  # Between a factor and its reciprocal.

_WINDOWS = MAX_POOLS + AVERAGE_POOLS + PADS
_PICKS, _CASTS = aten("select index_select"), aten("to _to_copy type_as")
_RESHAPES = aten("view _unsafe_view reshape flatten unflatten squeeze unsqueeze expand slice")
_MOVES = HOMOGENEOUS + _WINDOWS + _PICKS + _CASTS + _RESHAPES

# A node, and what it gives way to: an equal node, or its own argument of that name. Or else the
# constants that some of its arguments have become.
Change = tuple[Node, Node | str | dict[str, Tensor]]


@torch.no_grad()
def fold_factors(
    graph: fx.Graph, state: dict[Node, Tensor], factors: Collection[Node] | None = None
) -> list[Change]:
    """Returns the changes in order. Readers of one tensor share what cannot be folded.

    Args:
        graph: Channels are followed through reshapes only if its nodes have examples.
        state: The constants that it reads. They stay as they are, and new nodes multiply them.
        factors: Those that count, if the graph may be given another state. By default all do.
    """
    folding, nodes = _Folding(dict(state), factors), list(graph.nodes)
    for node in nodes:
        is_fixed = not (is_volatile(node) or has_tag(node, torch.Tag.nondeterministic_seeded))
        is_known = all(each in folding.values for each in node.all_input_nodes)
        if op_of(node).startswith("aten.") and is_fixed and is_known:
            folding.evaluate(node)
    # Backwards, as a multiplication that takes factors in may then be folded itself.
    for node in reversed(nodes):
        if node not in folding.values and not is_volatile(node):
            folding.merge_readers(node)
            if node.target in (_MUL, _OPS.layer_norm.default, _OPS.rms_norm.default):
                folding.fold_into(node)
    return folding.changes


class _Folding:
    def __init__(self, values: dict[Node, Tensor], factors: Collection[Node] | None) -> None:
        self.values, self._factors = values, factors
        self.changes: list[Change] = []

    def evaluate(self, node: Any) -> None:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        if isinstance(value := node.target(*args, **kwargs), Tensor):
            self.values[node] = value

    def merge_readers(self, node: Node) -> None:
        first: dict[object, Node] = {}
        for reader in sorted(filter(self._factors_of, node.users)):
            if (kept := first.setdefault(self._identity(reader), reader)) is not reader:
                self._replace(reader, kept)

    def fold_into(self, source: Node) -> None:
        moves: list[Node] = []
        readers = list(dict.fromkeys(_readers_of(source, moves)))
        if not all(map(self._factors_of, readers)) or len(set(map(self._identity, readers))) != 1:
            return
        factors, own = self._factors_of(readers[0]), self._factors_of(source)
        if not all(_lets_through(each, _axis_of(self.values[factors])) for each in moves):
            return
        rest = None if own is None else _power_of_two(self.values[own], self.values[factors])
        if rest is None:
            needless = readers if self._scale(source, factors) else []
        elif (rest == 1).all():
            needless = [*readers, source]
        else:  # The readers also smooth, and go on doing so.
            needless, product = [source], self._add(source, _MUL, own, factors)
            for op in _OPS.log2.default, _OPS.round.default, _OPS.exp2.default:
                product = self._add(source, op, product)
            for reader in readers:
                self._set(reader, {"other" if reader.args[1] in self.values else "self": product})
        for each in needless:
            self._replace(each, "self" if each.args[1] in self.values else "other")

    def _scale(self, source: Node, factors: Node) -> bool:
        """Multiplies its parameters, if that is exact and they take no more room."""
        given, vector = arguments_of(source), self.values[factors]
        names = ["weight"] + ["bias"] * (given.get("bias") is not None)
        if source.target is _MUL:
            names = ["self" if given["self"] in self.values else "other"]
        elif vector.dim() > 1 or (given["weight"] is None and given["normalized_shape"][1:]):
            return False
        parameters = {name: 1 if given[name] is None else given[name] for name in names}
        for each in parameters.values():
            value = self.values.get(each) if isinstance(each, Node) else torch.tensor(each)
            if value is None or not _is_scalable(value, vector):
                return False
        self._set(source, {n: self._add(source, _MUL, factors, p) for n, p in parameters.items()})
        return True

    def _factors_of(self, node: Node) -> Any:
        """Their node, if it multiplies each channel of a tensor by a positive constant."""
        is_product = node.target is _MUL and len(node.all_input_nodes) == 2
        constants = [each for each in node.all_input_nodes if each in self.values]
        if not is_product or len(constants) != 1 or any(each.op == "output" for each in node.users):
            return None
        if self._factors is not None:
            return constants[0] if constants[0] in self._factors else None
        vector, input = self.values[constants[0]], example(node.args[node.args[0] in self.values])
        fits = (
            isinstance(input, Tensor)
            and input.dtype == vector.dtype == torch.float32
            and input.dim() >= vector.dim() > 0
            and _size_of(input, _axis_of(vector)) == max(vector.shape) == vector.numel()
        )
        return constants[0] if fits and (vector > 0).all() else None

    def _identity(self, product: Node) -> object:
        vector = self.values[factors := self._factors_of(product)]
        return factors if self._factors else (vector.shape, *vector.flatten().tolist())

    def _add(self, place: Node, op: Any, *args: Any) -> Node:
        with place.graph.inserting_before(place):
            self.evaluate(node := place.graph.call_function(op, args))
        _hoist_inputs(node)
        return node

    def _set(self, node: Node, constants: dict[str, Node]) -> None:
        self.changes.append((node, {name: self.values[each] for name, each in constants.items()}))
        for name, each in constants.items():
            set_argument(node, name, each)

    def _replace(self, old: Node, new: Node | str) -> None:
        self.changes.append((old, new))
        old.replace_all_uses_with(new if isinstance(new, Node) else arguments_of(old)[new])
        old.graph.erase_node(old)


def _hoist_inputs(node: Node) -> None:
    """A graph may compute a constant only where it first reads it."""
    for each in node.all_input_nodes:
        if each > node:
            node.prepend(each)
            _hoist_inputs(each)


def _is_scalable(parameter: Tensor, factors: Tensor) -> bool:
    product = parameter * factors
    is_small = product.numel() <= max(parameter.numel(), factors.numel())
    is_exact = (factors.frexp().mantissa == 0.5).all() and (product / factors == parameter).all()
    return is_small and bool(is_exact)


def _power_of_two(first: Tensor, second: Tensor) -> Tensor | None:
    """Their product, if it is one but for rounding."""
    if first.numel() != second.numel() or _axis_of(first) != _axis_of(second):
        return None
    power = (first * second).log2().round().exp2()
    return power if ((first * second / power - 1).abs() <= _MOST_ROUNDING).all() else None


def _readers_of(node: Node, moves: list[Node]) -> Iterator[Node]:
    """Of its values, beyond the ops that may let a factor through. Adds those to `moves`."""
    for user in node.users:
        if op_of(user) in _MOVES and user.args[0] is node and not is_volatile(user):
            moves.append(user)
            yield from _readers_of(user, moves)
        elif op_of(user) not in aten("sym_size _assert_tensor_metadata"):
            yield user


def _lets_through(move: Node, axis: int) -> bool:
    """Whether a positive factor for each index of `axis` may as well come after it."""
    op, options, (before, after) = op_of(move), arguments_of(move), example((move.args[0], move))
    if op in HOMOGENEOUS:
        return not options.get("train")
    if op in _WINDOWS:
        return spares_axis(move, axis)
    if before is None or before.dtype != after.dtype:
        return False
    is_picked = op in _PICKS and options["dim"] in (-1, before.dim() - 1)
    keeps_size = axis == -1 and _size_of(before, -1) == _size_of(after, -1) > 0
    return op in _CASTS or (keeps_size and not is_picked)


def _axis_of(vector: Tensor) -> int:
    """That of the channels, from the end."""
    return vector.shape.index(max(vector.shape)) - vector.dim()


def _size_of(tensor: Tensor, axis: int) -> int:
    """-1 unless it is fixed."""
    return tensor.size(axis) if tensor.dim() and type(tensor.size(axis)) is int else -1
