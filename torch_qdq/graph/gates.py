"""The gates of SiLU, hardswish and GELU as a few integer ops, each with a fixed grid."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_qdq.graph.functions import GATED

TIMES_INPUT = (*GATED, "gelu")  # The forms that are their input times their gate.
# GELU's gate is a sigmoid of a * x + b * x**3, to within 0.0002.
_A = math.sqrt(8 / math.pi)
_B = _A * 0.044715
# For 8 and 16 bits, where the sigmoid, and GELU's gate, are within half a step of 0 and 1.
_ENDS = {8: (GATED["silu"], 2.9), 16: (11.1, 4.0)}


@dataclass(frozen=True)
class Stage:
    """`op` is "mul", "add" or "sigmoid", and reads the stage before it.

    Attributes:
        lowest: The least number of steps of `scale` in its result, and `highest` the greatest.
        constant: The second operand. With None, that is the gate's input.
        steps: Those that the constant's greatest value takes.
    """

    op: str
    scale: float
    lowest: int
    highest: int
    constant: Tensor | None = None
    steps: int = 1

    def rounded_constant(self) -> Tensor:
        assert self.constant is not None
        step = self.constant.max() / self.steps
        return (self.constant / step).round() * step

    def simulated(self, values: Tensor, first: Tensor) -> Tensor:
        other = first if self.constant is None else self.rounded_constant()
        values = values.sigmoid() if self.op == "sigmoid" else getattr(values, self.op)(other)
        return (values / self.scale).round().clamp(self.lowest, self.highest) * self.scale


def gate_of(form: str, factors: Tensor | None, bits: int) -> list[Stage]:
    """For `form` of the input times `factors`, in 8 or 16 bits."""
    most = 255 if bits == 8 else 32767  # int16 has no zero points.

    def positive(op: str, end: float, number: float | None = None, steps: int = 1) -> Stage:
        constant = None if number is None else torch.tensor(number, dtype=torch.float32)
        return Stage(op, end / most, 0, most, constant, steps)

    def signed(end: float, constant: Tensor | None = None, steps: int = 1) -> Stage:
        half = 2 ** (bits - 1)
        return Stage("mul", 2 * end / (2 * half - 1), -half, half - 1, constant, steps)

    end, reach = _ENDS[bits]
    sigmoid = Stage("sigmoid", 1 / (most + 1), 0, most)
    if form == "gelu":
        return [
            signed(_B * reach, torch.tensor(_B, dtype=torch.float32)),
            positive("mul", _B * reach**2),
            positive("add", _A + _B * reach**2, _A, most),
            signed(end),
            sigmoid,
        ]
    first = [] if factors is None else [signed(end if form == "silu" else 3, factors, most)]
    if form == "silu":
        return [*first, sigmoid]
    middle = (most + 1) // 2  # A whole number of steps, which is a little over 3.
    return [
        *first,
        positive("add", 6, 6 / most * middle, middle),
        positive("mul", 1, 1 / 6, 1 if bits == 8 else most),
    ]


def is_gated(form: str | None, factors: Tensor | None, bits: int) -> bool:
    """In LiteRT Micro, which has a plain hardswish in 8 bits."""
    return form in TIMES_INPUT and not (form == "hardswish" and factors is None and bits == 8)


def simulated(form: str, factors: Tensor | None, bits: int, input: Tensor) -> Tensor:
    values = first = input.float()
    for stage in gate_of(form, factors, bits):
        values = stage.simulated(values, first)
    return (first * values).to(input.dtype)
