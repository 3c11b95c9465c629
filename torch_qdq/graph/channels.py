"""The tensors of a graph whose channels can be scaled without a change in what it computes."""

from dataclasses import dataclass, field
from typing import Any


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
