"""The steps that only LiteRT Micro has."""

import torch
from torch import Tensor

from torch_qdq.integer.arithmetic import micro_functions
from torch_qdq.integer.arithmetic.base import scaled
from torch_qdq.integer.arithmetic.micro import Micro
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.steps import Step
from torch_qdq.nn.bias import least_weight_scale


class Rescale(Step):
    """The same values on another grid, which may be of another type."""

    output: Grid

    def compute(self, codes: Tensor) -> Tensor:
        (input,) = self.inputs
        return scaled(input.steps_of(codes), input.scale / self.output.scale, self.output, "DOUBLE")


class PerChannel(Step):
    """`x * gains + shifts` as a depthwise convolution, with channels as in the shape of `gains`.

    An NPU reads its weights once, but the constant of a MUL or an ADD again for each position.
    """

    output: Grid
    weight: Tensor
    scale: Tensor
    bias: Tensor

    def __init__(self, input: Grid, output: Grid, gains: Tensor, shifts: Tensor) -> None:
        super().__init__([input], output)
        self.axis, gains = -gains.dim(), gains.detach().flatten()
        least = least_weight_scale(
            shifts := shifts.detach().expand_as(gains), torch.tensor(input.scale)
        )
        scale = (gains.abs() / 127).maximum(least).clamp(min=2.0**-40)
        self.register_buffer("scale", scale)
        self.register_buffer("weight", (gains / scale).round().to(torch.int8))
        self.register_buffer(
            "bias", (shifts.double() / (scale.double() * input.scale)).round().int()
        )

    def compute(self, codes: Tensor) -> Tensor:
        (input,), shape = self.inputs, (-1, *[1] * (-1 - self.axis))
        sums = input.steps_of(codes).mul_(self.weight.view(shape)).add_(self.bias.view(shape))
        return Micro().scale("convolution", sums, input, self.scale, self.output, self.axis)


class Builtin(Step):
    """A function of one element that has a kernel of its own, such as "sigmoid"."""

    output: Grid

    def __init__(self, op: str, input: Grid, output: Grid, slope: float = 0) -> None:
        super().__init__([input], output)
        self.op, self.slope = op, slope

    def compute(self, codes: Tensor) -> Tensor:
        return micro_functions.apply(self.op, codes, self.inputs[0], self.output, self.slope)
