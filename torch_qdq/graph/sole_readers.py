"""The quantizers of a graph that only a function of one element reads."""

import collections
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from torch_qdq.graph.functions import without_flat_ends
from torch_qdq.graph.model import QuantizedGraph
from torch_qdq.graph.nodes import op_of, value_readers
from torch_qdq.graph.ops import ElementwiseOp
from torch_qdq.graph.program import Program, evaluate, fetch
from torch_qdq.nn import FakeQuantize, Quantizer, model_tree
from torch_qdq.targets.families import aten


@dataclass(frozen=True)
class SoleReader:
    """`axis` has the channels that the function has factors for, and `num_bits` is its output's."""

    function: Any
    constants: list[Any]
    axis: int
    num_bits: int

    def __call__(self, values: Tensor) -> Tensor:
        return getattr(self.function, "exact", self.function)(values, *self.constants)

    def needed(self, reach: Tensor) -> Tensor:
        """How much of each channel's reach makes a difference to the function."""
        return without_flat_ends(self, reach, self.axis, self.num_bits)


def sole_readers(model: nn.Module) -> dict[Quantizer, SoleReader]:
    found: dict[Quantizer, SoleReader] = {}
    for host in model_tree.modules_of(model, QuantizedGraph).values():
        in_training = _readers(host, host.train_trace.program)
        for quantizer, readers in _readers(host, host.eval_trace.program).items():
            is_read_once = isinstance(quantizer, FakeQuantize) and len(readers) == 1
            reader = _as_function(host, readers[0]) if is_read_once else None
            if reader and len(in_training[quantizer]) <= _reads_of(reader, in_training[quantizer]):
                found[quantizer] = reader
    return found


def _readers(host: nn.Module, program: Program) -> dict[Any, list[Node]]:
    found: dict[Any, list[Node]] = collections.defaultdict(list)
    for node in program.graph().find_nodes(op="call_module"):
        found[fetch(host, node.target)] += value_readers(node)
    return found


def _reads_of(reader: SoleReader, in_training: list[Node]) -> int:
    """Train mode may have the function's own ops, in place of its call."""
    if not isinstance(reader.function, ElementwiseOp) or "call_module" in map(op_of, in_training):
        return 1
    return len(reader.function.function.graph().find_nodes(op="placeholder")[0].users)


def _as_function(host: nn.Module, node: Node) -> SoleReader | None:
    module, *after = (
        fetch(host, str(each.target)) if each.op == "call_module" else None
        for each in (node, *node.users)
    )
    if len(after) != 1 or not isinstance(after[0], FakeQuantize):
        return None
    if isinstance(module, ElementwiseOp):
        constants = [
            each.detach().float() if isinstance(each, Tensor) and each.is_floating_point() else each
            for each in evaluate(host, node.args[1:])
        ]
        axis = -1 if module.source is None else module.source.activation_axis
        return SoleReader(module, constants, axis or -1, after[0].num_bits)
    is_kernel = op_of(node) in aten("sigmoid tanh")
    return SoleReader(node.target, [], -1, after[0].num_bits) if is_kernel else None
