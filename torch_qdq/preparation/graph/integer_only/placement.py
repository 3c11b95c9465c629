"""Gives each tensor a quantizer and a width, where none can be left in float."""

from collections.abc import Collection, Hashable
from dataclasses import replace

from torch import nn
from torch.fx import Node

from torch_qdq.graph import ElementwiseOp
from torch_qdq.graph.nodes import op_of
from torch_qdq.graph.program import fetch
from torch_qdq.nn.settings import Settings, with_numbers
from torch_qdq.preparation.graph.matching import Group, Matching
from torch_qdq.preparation.graph.naming import OpName
from torch_qdq.preparation.graph.placement import Insertions, Placement
from torch_qdq.targets.families import NORMS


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
            return source, "read"  # A file takes it on one grid.
        if group in self._wide:
            self._wide_reads.append(tensor := (operand, "wide"))
        return tensor

    def _fit(self, tensor: Hashable, bits: int) -> None:
        """To the type that has that many bits."""
        settings = self._widest[grid := self._grid_of(tensor)]
        if settings.activations and (settings.activations.num_bits > 8) != (bits > 8):
            spec = with_numbers(settings.activations, bits)
            self._widest[grid] = replace(settings, activations=spec)
