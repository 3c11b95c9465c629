"""Decides which groups run on codes, and gives each tensor between them one quantizer."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from torch_qdq.graph import ElementwiseOp
from torch_qdq.graph.nodes import arguments_of, example, is_volatile, op_of
from torch_qdq.graph.ops import FixedGrid, JoinedGrid
from torch_qdq.nn import FakeQuantize
from torch_qdq.nn.place import Place
from torch_qdq.nn.settings import Settings
from torch_qdq.nn.small_floats import AnyFakeQuantize
from torch_qdq.preparation import quantizers
from torch_qdq.preparation.eligibility import BY_REQUEST, NEEDS_STATIC
from torch_qdq.preparation.graph.masks import is_product
from torch_qdq.preparation.graph.matching import Group, Matching
from torch_qdq.preparation.graph.naming import OpName
from torch_qdq.preparation.graph.results import may_hold_scores
from torch_qdq.targets.families import CONCATENATIONS, REARRANGEMENTS, aten


@dataclass
class Insertions:
    """What to call where, by the modules' paths."""

    outputs: dict[Node, str] = field(default_factory=dict)
    reads: dict[tuple[Node, Node], str] = field(default_factory=dict)  # By reader and operand.
    weighted: dict[Group, str] = field(default_factory=dict)
    tables: dict[Group, str] = field(default_factory=dict)
    matrices: dict[str, str] = field(default_factory=dict)  # Of recurrent layers, by their paths.


def _is_static(settings: Settings) -> bool:
    return settings.activations is not None and settings.activations.has_fixed_codes


def left_in_float(matching: Matching, settings: dict[Group, Settings]) -> dict[Group, str]:
    """The groups that have a kernel and yet do not use it, and why."""
    reasons = {}
    for group, each in settings.items():
        if not (each.activations or (each.weights and group.kernel.weight)):
            reasons[group] = BY_REQUEST
        elif group.kernel.weight is None and each.activations and each.activations.format:
            reasons[group] = "only an op with a weight takes small floats"
        elif group.kernel.weight is None and not _is_static(each):
            reasons[group] = NEEDS_STATIC

    if any(each.target.integer_only for each in settings.values()):
        return reasons

    # Between float ops, a kernel with no product to speed up would only add two roundings.
    groups = [
        each for each in matching.groups if each not in reasons and _is_static(settings[each])
    ]
    useful: set[Group] = set()
    giving_codes: set[Node] = set()
    for group in groups:
        sources = (matching.source_of(operand) for _, operand in group.inputs)
        if group.kernel.weight or is_product(group.main) or not giving_codes.isdisjoint(sources):
            useful.add(group)
            giving_codes.update([] if group.kernel.can_return_floats else [group.result])
    taking_codes: set[Node] = set()
    for group in reversed(groups):
        readers = matching.readers_of(group.result)
        if group in useful or any(each.op == "output" or each in taking_codes for each in readers):
            taking_codes.update(group.nodes)
        else:
            reasons[group] = "it lies between float ops"
    return reasons


class Placement:
    """Adds a `Place` to the model for each group of `settings`. Those of one name share it."""

    keeps_parts_apart = True

    def __init__(
        self, matching: Matching, settings: dict[Group, Settings], names: dict[Node, OpName]
    ) -> None:
        self._matching, self._settings, self._names = matching, settings, names
        self._producers = {
            group.result: group
            for group, each in settings.items()
            if _is_static(each) and group.kernel.grid != "readers"
        }
        self._ties: dict[Hashable, Hashable] = {}
        self._quantizers: dict[Hashable, tuple[AnyFakeQuantize, str]] = {}
        self._inputs = {
            group: {read: self._tensor(group, *read) for read in group.inputs if each.activations}
            for group, each in settings.items()
        }
        read = {tensor for each in self._inputs.values() for tensor in each.values()}
        self._outputs = {
            group: result
            for result, group in self._producers.items()
            if result in read or not group.kernel.can_return_floats
        }
        for group, result in self._outputs.items():
            for tensor in self._inputs[group].values() if group.kernel.grid == "tied" else ():
                self._tie(tensor, result)
        self._firsts = {names[group.main]: group for group in reversed(settings)}
        for tensor, other in self._further_ties():
            self._tie(tensor, other)
        self._joins = {
            group: self._grid_of(result)
            for group, result in self._outputs.items()
            if op_of(group.main) in CONCATENATIONS
        }
        self._scored = set(map(self._grid_of, self._tensors_with_scores()))
        self._widest: dict[Hashable, Settings] = {}
        for group, each in sorted(settings.items(), key=lambda item: _bits(item[1])):
            self._widest |= dict.fromkeys(map(self._grid_of, self._tensors_of(group)), each)

    def _further_ties(self) -> Iterator[tuple[Hashable, Hashable]]:
        for group in self._settings:
            if (first := self._firsts[self._names[group.main]]) is not group:
                yield from zip(self._tensors_of(group), self._tensors_of(first), strict=True)

    def _tensors_of(self, group: Group) -> list[Hashable]:
        return [*self._inputs[group].values(), *filter(None, [self._outputs.get(group)])]

    def _tie(self, tensor: Hashable, other: Hashable) -> None:
        self._ties[self._grid_of(tensor)] = self._ties[other] = self._grid_of(other)

    def _tensors_with_scores(self) -> Iterator[Hashable]:
        """Those that may have them, and the constants that these are computed with."""
        graphs = {group.main.graph for group in self._settings}
        scored = {node for graph in graphs for node in may_hold_scores(graph)}
        yield from scored.intersection(self._outputs.values())
        for reads in self._inputs.values():
            for (reader, operand), tensor in reads.items():
                is_read_with_them = reader in scored and tensor not in self._producers
                if is_read_with_them or self._matching.source_of(operand) in scored:
                    yield tensor

    def carry_out(self, model: nn.Module) -> Insertions:
        insertions = Insertions()
        for group in self._settings:
            name, weight = self._names[group.main], group.kernel.weight
            if self._firsts[name] is not group:
                self._repeat(group, self._firsts[name], insertions)
                continue
            cls = ElementwiseOp if group.is_table else Place
            op = cls("" if name.stands_for_parent else None)
            op.prepared_with = self._settings[group]
            with example(group.result).device:
                self._add_inputs(group, op, insertions)
                if weight is not None:
                    self._add_weight(group, op, insertions)
                if group in self._outputs:
                    insertions.outputs[group.result] = self._add(group, op, "output", group.result)
            if group in self._joins and self.keeps_parts_apart:
                *parts, joined = op.quantizers().values()
                joined.parts += parts  # type: ignore[operator]
            if group.is_table:
                insertions.tables[group] = name.path
            parent = model.get_submodule(name.modules[0])
            parent.add_module(name.attribute, op.train(parent.training))
        return insertions

    def _repeat(self, group: Group, first: Group, insertions: Insertions) -> None:
        """For a later step of a recurrent cell."""
        for read, tensor in self._inputs[group].items():
            if tensor not in self._producers:
                insertions.reads[read] = self._quantizers[self._grid_of(tensor)][1]
        insertions.outputs[group.result] = self._quantizers[self._grid_of(group.result)][1]
        if first in insertions.weighted:
            insertions.weighted[group] = insertions.weighted[first]

    def _tensor(self, group: Group, reader: Node, operand: Node) -> Hashable:
        """What a group reads: another group's result, or a float that it has to quantize."""
        settings, source = self._settings[group], self._matching.source_of(operand)
        producer = self._producers.get(source) if _is_static(settings) else None
        if is_volatile(source):
            return reader, operand
        if producer and not (
            group.kernel.grid == "tied" and isinstance(producer.kernel.grid, tuple)
        ):
            return source
        if not _is_static(settings):
            return operand, settings.activations, _channel_axis(group)
        return self._matching.source_of(operand, REARRANGEMENTS), "read"

    def _grid_of(self, tensor: Hashable) -> Hashable:
        while self._ties.get(tensor, tensor) != tensor:
            tensor = self._ties[tensor]
        return tensor

    def _add_inputs(self, group: Group, op: Place, insertions: Insertions) -> None:
        paths: dict[Hashable, str] = {}
        for read, tensor in self._inputs[group].items():
            if tensor not in paths:
                role = f"input{len(paths) + 1}" if paths else "input"
                paths[tensor] = self._add(group, op, role, tensor)
            if tensor not in self._producers:
                insertions.reads[read] = paths[tensor]

    def _add_weight(self, group: Group, op: Place, insertions: Insertions) -> None:
        role, arguments = group.kernel.weight, arguments_of(group.main)
        assert role is not None
        weight, groups = example(arguments[role.name]), 1
        if role.is_transposed_convolution:
            groups = arguments["groups"]
        quantizer = quantizers.weight_quantizer(
            self._settings[group], weight, role.channel_axis, groups
        )
        if quantizer is not None:
            insertions.weighted[group] = self._names[group.main].path
            op.add_quantizer("weight", self._labelled(quantizer, group, "weight"))

    def _add(self, group: Group, op: Place, role: str, tensor: Hashable) -> str:
        """Returns the path of the tensor's quantizer, which its first op owns."""
        grid = self._grid_of(tensor)
        is_owner = grid not in self._quantizers
        if is_owner:
            quantizer = quantizers.activation_quantizer(self._widest[grid], _channel_axis(group))
            assert quantizer is not None
            if isinstance(quantizer, FakeQuantize) and not quantizer.per_call:
                quantizer = self._specialized(quantizer, group, role, tensor)
            path = f"{self._names[group.main].path}.{role}_quantizer"
            self._quantizers[grid] = self._labelled(quantizer, group, role), path
        op.add_quantizer(role, self._quantizers[grid][0], is_owner=is_owner)
        return self._quantizers[grid][1]

    def _specialized(
        self, quantizer: FakeQuantize, group: Group, role: str, tensor: Any
    ) -> FakeQuantize:
        if role == "output" and isinstance(group.kernel.grid, tuple):
            return FixedGrid(quantizer, *group.kernel.grid)
        has_parts = (grid := self._grid_of(tensor)) in (*self._joins.values(), *self._scored)
        if has_parts and self.keeps_parts_apart:
            joined = JoinedGrid(quantizer)
            joined.may_hold_scores = grid in self._scored
            return joined
        if tensor in self._ties:  # It has computed values on it too.
            return quantizer
        holds_bytes = quantizer.num_bits == 8 and not (
            quantizer.symmetric or quantizer.log_gain is not None
        )
        step = self._step_of_bytes(tensor[0] if isinstance(tensor, tuple) else tensor)
        return FixedGrid(quantizer, 0, 256 * step) if step and holds_bytes else quantizer

    def _step_of_bytes(self, node: Any) -> float | None:
        """For uint8 values times a number, such as a camera's pixels, which are a grid already."""
        node = self._matching.source_of(node)
        op, (first, *others) = op_of(node), node.args or [None]
        if op in aten("to type_as"):
            return 1 if example(first).dtype == torch.uint8 else None
        is_scaling = (
            op in aten("mul div") and not node.kwargs and isinstance(others[0], int | float)
        )
        if is_scaling and others[0] > 0 and (step := self._step_of_bytes(first)):
            return step * others[0] if op == "aten.mul" else step / others[0]
        return None

    def _labelled(self, quantizer: AnyFakeQuantize, group: Group, role: str) -> AnyFakeQuantize:
        quantizer.label = f"The {role} quantizer of layer {str(self._names[group.main])!r}"
        return quantizer


def _bits(settings: Settings) -> int:
    return 0 if settings.activations is None else settings.activations.num_bits


def _channel_axis(group: Group) -> int | None:
    weight = group.weight
    return None if weight is None else quantizers.channel_axis_of_activations(example(weight))
