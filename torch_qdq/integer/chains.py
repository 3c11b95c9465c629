"""Functions of one element as a few of a runtime's integer ops, which beat its lookups.

Each op rounds, so a chain's table can be a few codes away from the function's own.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_qdq.graph.functions import GATED
from torch_qdq.graph.gates import gate_of
from torch_qdq.integer.arithmetic import Arithmetic
from torch_qdq.integer.grid import Grid


@dataclass(frozen=True)
class Link:
    """`op` is "mul", "add", "sigmoid" or "leaky_relu", and reads the link before it.

    Attributes:
        other: The grid of a second operand.
        constant: That operand's codes. With None, it is the input of the chain.
    """

    op: str
    input: Grid
    output: Grid
    other: Grid | None = None
    constant: Tensor | None = None
    slope: float = 0

    def run(self, arithmetic: Arithmetic, codes: Tensor, first: Tensor) -> Tensor:
        if self.op == "sigmoid":
            return arithmetic.sigmoid(codes, self.input, self.output)
        if self.op == "leaky_relu":
            return arithmetic.leaky_relu(codes, self.input, self.slope, self.output)
        assert self.other is not None
        other = first if self.constant is None else self.constant
        if self.op == "add":
            return arithmetic.add([codes, other], [self.input, self.other], 1, self.output)
        return arithmetic.mul([codes, other], [self.input, self.other], self.output)

    def suits(self, arithmetic: Arithmetic) -> bool:
        inputs = [self.input, *filter(None, [self.other])]
        scales = [each.scale for each in inputs]
        if self.op != "add":
            scales = [scales[0] * scales[1]] if self.op == "mul" else scales
            scales += [scales[0] * self.slope] if self.op == "leaky_relu" else []
        ratios = [each / self.output.scale for each in scales]
        return arithmetic.refusal(self.op, inputs, self.output, ratios) is None


def chain_for(
    form: str, slope: float, shift: float, factors: Tensor | None, input: Grid, output: Grid
) -> list[Link]:
    """For `f(x * factors) / factors`, which is `x * gate(x * factors)` if f has a gate."""
    links: list[Link] = []

    def grid(scale: float, under_zero: int) -> Grid:
        lowest, scale = torch.iinfo(input.dtype).min, float(torch.tensor(scale).float())
        return Grid(scale, lowest + under_zero, lowest, lowest + 255, input.dtype)

    def append(op: str, result: Grid, operand: Tensor | None = None, steps: int = 255) -> None:
        link = Link(op, links[-1].output if links else input, result, slope=slope)
        if operand is not None:
            other = grid(float(operand.abs().max()) / steps, steps * bool(operand.max() < 0))
            link = replace(link, other=other, constant=other.codes_of(operand))
        links.append(link)

    if form in (*GATED, "hardsigmoid"):
        *stages, last = gate_of(form, factors, 8)
        for each in stages:
            append(each.op, grid(each.scale, -each.lowest), each.constant, each.steps)
        append(last.op, grid(last.scale, 0) if form in GATED else output, last.constant, last.steps)
    elif form in ("scaling", "affine"):
        if (steps := abs(shift) / output.scale) > 0.01:
            result = grid(output.scale / slope, output.zero_point - output.lowest)
            append("add", result, torch.tensor(shift / slope), min(math.ceil(steps), 255))
        append("mul", output, torch.tensor(slope), 1)
    else:
        append(form, output)
    if form in GATED:
        links.append(Link("mul", links[-1].output, output, input))
    return links


def run_chain(links: list[Link], arithmetic: Arithmetic, first: Tensor) -> Tensor:
    codes = first
    for link in links:
        codes = link.run(arithmetic, codes, first)
    return codes
