"""Follows each layer's output channels to the layers that read them."""

import collections
import math
from typing import Any

from torch import Tensor, fx, nn
from torch.fx import Node

from torch_qdq.graph import ElementwiseOp
from torch_qdq.graph.channels import HOMOGENEOUS, PADS, ChannelGroup, spares_axis
from torch_qdq.graph.functions import GATED
from torch_qdq.graph.nodes import arguments_of, example, is_volatile, op_of
from torch_qdq.graph.program import fetch
from torch_qdq.nn import FakeQuantize
from torch_qdq.nn.place import Place
from torch_qdq.targets import families
from torch_qdq.targets.families import aten

_WINDOWS = (
    families.MAX_POOLS
    + families.AVERAGE_POOLS
    + families.LINEAR_RESIZES
    + aten("", "upsample_nearest", "_upsample_nearest_exact")
)
_RESHAPES = aten("view reshape flatten unflatten squeeze unsqueeze")

Channels = tuple[Place, int]  # A layer that writes them, and their axis from the end.


def link_channels(model: Any, graphs: list[fx.Graph]) -> None:
    """Gives the model the groups that all of its graphs have."""
    first, *others = (_Tracer(model, graph).groups() for graph in graphs)
    model.channel_groups = [group for group in first if all(group in each for each in others)]
    for group in model.channel_groups:
        for place in group.writers:
            place.refinement.output_share = 1 / len(group.writers)
        for place in group.readers:
            place.refinement.input_share = 1 / len(group.readers)
        for gate in group.gates:
            vars(gate)["source"] = group.writers[0]  # Not as a child.


class _Tracer:
    """A layer is `blocked` if anything that a factor would change reads its channels."""

    def __init__(self, model: nn.Module, graph: fx.Graph) -> None:
        self._model = model
        self._channels: dict[Any, Channels] = {}
        self._groups: dict[Place, ChannelGroup] = {}
        self._blocked: set[Place] = set()
        self._quantized: dict[Any, list[Node]] = collections.defaultdict(list)
        for node in graph.nodes:
            if op_of(node) != "aten.sym_size":
                taken = self._follow(node)
                for each in node.all_input_nodes:
                    if each in self._channels and (each not in taken or is_volatile(each)):
                        self._blocked.add(self._channels[each][0])

    def groups(self) -> list[ChannelGroup]:
        for quantizer, calls in self._quantized.items():  # A grid may be tied to other tensors.
            found = [self._channels.get(each) for each in calls]
            kinds = {each and (id(self._groups[each[0]]), each[1]) for each in found}
            for writer, axis in filter(None, found):
                self._groups[writer].quantizers[quantizer] = axis
                if len(kinds) > 1 or type(quantizer) is not FakeQuantize or quantizer.per_call:
                    self._blocked.add(writer)
        return [
            group
            for writer, group in self._groups.items()
            if writer is group.writers[0] and group.readers and group.quantizers
            if self._blocked.isdisjoint(group.writers)
        ]

    def _follow(self, node: Node) -> list[Any]:
        """Returns the operands whose factors it takes in or lets through."""
        module = fetch(self._model, str(node.target)) if node.op == "call_module" else None
        first = next(iter(node.args), None)
        known = self._channels.get(first) if isinstance(first, Node) else None
        if (layer := self._layer_of(node)) is not None:
            self._groups[layer] = ChannelGroup([layer])
            self._channels[node] = layer, layer.activation_axis
            if known is None or known[1] != layer.activation_axis:
                return []
            self._groups[known[0]].readers.append(layer)
            return [first]
        if op_of(node) in aten("add sub mul"):
            return self._follow_arithmetic(node)
        if isinstance(module, FakeQuantize):
            self._quantized[module].append(node)
        if known is None:
            return []
        writer, axis = known
        if isinstance(module, ElementwiseOp):
            is_gate = module.form in GATED and axis == writer.activation_axis
            self._groups[writer].gates += [module] * is_gate
            new_axis = axis if is_gate or module.form in ("leaky_relu", "scaling") else None
        else:
            new_axis = axis if isinstance(module, FakeQuantize) else _axis_after(node, axis)
        if new_axis is None:
            return []
        self._channels[node] = writer, new_axis
        return [first]

    def _layer_of(self, node: Node) -> Any:
        """The place of a product that can take factors on both sides."""
        if op_of(node) not in ("aten.linear", *families.CONVOLUTIONS):
            return None
        pair = next(iter(arguments_of(node)["weight"].args), None)
        is_call = isinstance(pair, Node) and pair.op == "call_module"
        place = fetch(self._model, pair.target) if is_call else None  # type: ignore[union-attr]
        has_room = getattr(getattr(place, "refinement", None), "row_factors", None) is not None
        return place if has_room else None

    def _follow_arithmetic(self, node: Node) -> list[Any]:
        """A sum needs the same factors in both operands, and a product needs them in only one."""
        operands = [each for each in node.args if isinstance(each, Node) and each in self._channels]
        if len(operands) != (1 if op_of(node) == "aten.mul" else 2):
            return []
        (writer, axis), (other, other_axis) = (self._channels[operands[at]] for at in (0, -1))
        sizes = {len(each.refinement.row_factors) for each in (writer, other)}  # type: ignore[union-attr]
        if axis != other_axis or sizes != {_fixed_size(example(node).size(axis))}:
            return []
        ours, theirs = self._groups[writer], self._groups[other]
        if ours is not theirs:
            if ours.writers[0].activation_axis != theirs.writers[0].activation_axis:
                return []
            ours.writers += theirs.writers
            ours.readers += theirs.readers
            ours.gates += theirs.gates
            self._groups.update(dict.fromkeys(theirs.writers, ours))
        self._channels[node] = writer, axis
        return operands


def _axis_after(node: Node, axis: int) -> int | None:
    """Where an op of torch leaves the channels. None if a factor would change what it does."""
    op, before, after = op_of(node), _example_of(node.args[0]), example(node)
    if not (isinstance(after, Tensor) and isinstance(before, Tensor)):
        return None
    if op in HOMOGENEOUS:
        return axis
    if op in _WINDOWS + PADS:
        return axis if spares_axis(node, axis) else None
    if op in aten("mean amax"):
        options = arguments_of(node)
        reduced = {each % before.dim() - before.dim() for each in options.get("dim") or [axis]}
        later = 0 if options.get("keepdim") else sum(each > axis for each in reduced)
        return None if axis in reduced else axis + later
    if op in _RESHAPES:
        places = range(-1, -1 - after.dim(), -1)
        wanted = _size_and_rest(before, axis)
        found = (each for each in places if _size_and_rest(after, each) == wanted)
        return next(found, None) if all(wanted) else None
    return None


def _example_of(node: Any) -> Any:
    """A quantizer's call has none of its own."""
    return _example_of(node.args[0]) if node.op == "call_module" else example(node)


def _size_and_rest(tensor: Tensor, axis: int) -> tuple[int, int]:
    size, *later = map(_fixed_size, tensor.shape[axis:])
    return size, math.prod(later)


def _fixed_size(size: Any) -> int:
    return size if type(size) is int else 0
