"""The tensors of a graph whose channels can be scaled without a change in what it computes."""

from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from torch_qdq.graph.nodes import arguments_of, op_of
from torch_qdq.targets.families import aten

HOMOGENEOUS = aten("relu leaky_relu clone contiguous alias detach dropout feature_dropout")
PADS = aten("pad constant_pad_nd")


@dataclass
class ChannelGroup:
    """Factors that go into the weights of all `writers` come out again in those of all `readers`.

    Attributes:
        quantizers: Those of the tensors in between, each with its axis of channels, from the end.
        gates: The functions in between that need the factors, at the cost of a multiplication.
    """

    writers: list[Any] = field(default_factory=list)
    readers: list[Any] = field(default_factory=list)
    quantizers: dict[Any, int] = field(default_factory=dict)
    gates: list[Any] = field(default_factory=list)


def spares_axis(node: Node, axis: int) -> bool:
    """Whether a pad, a pool or a resize commutes with a factor for each index of this axis."""
    if op_of(node) in PADS:
        options = arguments_of(node)
        return len(options["pad"]) // 2 < -axis and not options["value"]
    return int(op_of(node)[-2]) < -axis
