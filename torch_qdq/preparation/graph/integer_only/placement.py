"""Gives each tensor a quantizer and a width, where none can be left in float."""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from torch_qdq.graph import ElementwiseOp
from torch_qdq.graph.nodes import MARGIN, NEXT_STATE, WIDE, example, op_of
from torch_qdq.graph.ops import FixedGrid, MaskedGrid
from torch_qdq.graph.program import fetch
from torch_qdq.nn import FakeQuantize
from torch_qdq.nn.settings import Settings, with_numbers
from torch_qdq.preparation.graph.matching import Group, Matching
from torch_qdq.preparation.graph.naming import OpName
from torch_qdq.preparation.graph.placement import Insertions, Placement
from torch_qdq.targets.families import NORMS, aten


class IntegerPlacement(Placement):
    """The `wide` groups write 16 bits, and also read constants and normalized values in them."""

    keeps_parts_apart = False

    def __init__(
        self,
        matching: Matching,
        settings: dict[Group, Settings],
        names: dict[Node, OpName],
        wide: Collection[Group],
    ) -> None:
        self._wide, self._wide_reads = wide, list[Hashable]()
        super().__init__(matching, settings, names)
        for tensor in *self._wide_reads, *(self._outputs[g] for g in wide if g in self._outputs):
            self._fit(tensor, 16)
        for group in settings:
            for tensor in () if group.kernel.has_int16 else self._tensors_of(group):
                self._fit(tensor, 8)

    def carry_out(self, model: nn.Module) -> Insertions:
        insertions = super().carry_out(model)
        for name, group in self._firsts.items():
            op = fetch(model, name.path)
            if isinstance(op, ElementwiseOp):
                op.rounds_its_gate = True
            sources = (self._matching.source_of(operand) for _, operand in group.inputs)
            op.reads_fixed_codes = not any(op_of(each) in NORMS for each in sources)
        return insertions

    def _tensor(self, group: Group, reader: Node, operand: Node) -> Hashable:
        tensor, source = super()._tensor(group, reader, operand), self._matching.source_of(operand)
        if source in self._producers:
            return tensor
        if self._matching.is_input(source):
            tensor = source, "read"  # A file takes it on one grid.
            if WIDE in source.meta:
                self._wide_reads.append(tensor)
        elif group in self._wide:
            self._wide_reads.append(tensor := (operand, "wide"))
        return tensor

    def _further_ties(self) -> Iterator[tuple[Hashable, Hashable]]:
        yield from super()._further_ties()
        for group, reads in self._inputs.items():
            for (_, operand), tensor in reads.items():
                state = self._matching.source_of(operand).meta.get(NEXT_STATE)
                if state and (state := self._matching.source_of(state)) in self._producers:
                    yield tensor, state  # So that firmware can copy its codes.
                elif MARGIN in group.main.meta and tensor == (operand, "wide"):
                    yield tensor, group.result

    def _specialized(
        self, quantizer: FakeQuantize, group: Group, role: str, tensor: Any
    ) -> FakeQuantize:
        is_masked = MARGIN in group.main.meta and self._grid_of(tensor) == self._grid_of(
            group.result
        )
        if is_masked:
            return MaskedGrid(quantizer, group.main.meta[MARGIN])
        source = tensor[0] if isinstance(tensor, tuple) else tensor
        is_cast = op_of(source) in aten("to type_as") and self._matching.is_input(source)
        if is_cast and self._grid_of(tensor) not in self._joins.values():
            # An input's bytes or samples are codes already.
            whole = torch.iinfo(example(source.args[0]).dtype)
            like = FakeQuantize(whole.bits, signed=True, symmetric=whole.min < 0)
            return FixedGrid(like, whole.min, whole.max + 1)
        return super()._specialized(quantizer, group, role, tensor)

    def _fit(self, tensor: Hashable, bits: int) -> None:
        """To the type that has that many bits."""
        settings = self._widest[grid := self._grid_of(tensor)]
        if settings.activations and (settings.activations.num_bits > 8) != (bits > 8):
            spec = with_numbers(settings.activations, bits)
            self._widest[grid] = replace(settings, activations=spec)
