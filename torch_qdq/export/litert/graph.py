"""What a .tflite file holds, before it is bytes."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_qdq.integer.grid import Grid

DTYPES = torch.float32, torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64


class Unsupported(Exception):
    """LiteRT cannot run an op. The message, if any, says in what way."""


@dataclass(eq=False)
class Value:
    """A tensor of the file. An activation's codes have a `grid`, and a weight's have `scales`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    name: str = ""
    data: Tensor | None = None
    grid: Grid | None = None
    scales: Tensor | None = None
    scale_axis: int = 0
    is_int4: bool = False
    is_rectified: bool = False  # Whether it is known to have no negative values.
    free_axes: tuple[int, ...] = ()


@dataclass(eq=False)
class Operator:
    """`code` is a builtin's name, and `options` has the fields of its table in the schema."""

    code: str
    inputs: list[Value]
    output: Value
    options: dict[str, Any]
    second_output: Value | None = None

    @property
    def outputs(self) -> list[Value]:
        return [self.output, *filter(None, [self.second_output])]


@dataclass
class Graph:
    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    operators: list[Operator] = field(default_factory=list)

    def values(self) -> list[Value]:
        used = (value for each in self.operators for value in (*each.inputs, *each.outputs))
        return list(dict.fromkeys([*self.inputs.values(), *used]))

    def remove_unused(self) -> None:
        needed = set(self.outputs.values())
        for operator in reversed(self.operators):
            if not needed.isdisjoint(operator.outputs):
                needed.update(operator.inputs)
        self.operators = [each for each in self.operators if not needed.isdisjoint(each.outputs)]
