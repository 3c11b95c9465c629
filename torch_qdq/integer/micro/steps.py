"""The steps that only LiteRT Micro has."""

from torch import Tensor

from torch_qdq.integer.arithmetic import micro_functions
from torch_qdq.integer.arithmetic.base import scaled
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.steps import Step


class Rescale(Step):
    """The same values on another grid, which may be of another type."""

    output: Grid

    def compute(self, codes: Tensor) -> Tensor:
        (input,) = self.inputs
        return scaled(input.steps_of(codes), input.scale / self.output.scale, self.output, "DOUBLE")


class Builtin(Step):
    """A function of one element that has a kernel of its own, such as "sigmoid"."""

    output: Grid

    def __init__(self, op: str, input: Grid, output: Grid, slope: float = 0) -> None:
        super().__init__([input], output)
        self.op, self.slope = op, slope

    def compute(self, codes: Tensor) -> Tensor:
        return micro_functions.apply(self.op, codes, self.inputs[0], self.output, self.slope)
