"""The steps that compute on codes. Sums are exact, and a runtime's arithmetic rounds them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_qdq.graph.program import fetch
from torch_qdq.integer.arithmetic import Arithmetic
from torch_qdq.integer.arithmetic.base import ratio_of
from torch_qdq.integer.freeze import StoredBias
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.steps import Step, WeightedStep
from torch_qdq.integer.sums import exact_sums, fits_packed_kernel, largest_sum
from torch_qdq.nn import QuantizedTensor
from torch_qdq.nn.transposed import by_channel, by_group
from torch_qdq.ops.packed import call_sums
from torch_qdq.targets import families
from torch_qdq.targets.families import aten


class KernelStep(Step):
    """Stands for the float op `op`, and takes its options by name."""

    kind: str

    def __init__(
        self, op: str, arithmetic: Arithmetic, inputs: Sequence[Grid], output: Grid | None
    ) -> None:
        super().__init__(inputs, output)
        self.op, self.arithmetic = op, arithmetic.for_dtype(inputs[0].dtype)

    @property
    def grid(self) -> Grid:
        assert self.output is not None
        return self.output

    def refusal(self) -> str | None:
        ratios = [each / self.output.scale for each in self.sum_scales()] if self.output else []
        return self.arithmetic.refusal(self.kind, self.inputs, self.output, ratios)

    def sum_scales(self) -> list[float]:
        return [grid.scale for grid in self.inputs]

    def _float_op(self, *args: Any, **options: Any) -> Tensor:
        return fetch(torch.ops, self.op)(*args, **options)

    def _as_floats(self, sums: Tensor, scale: Tensor | float) -> Tensor:
        """For a kernel with no output grid. `scale` is that of its second factor."""
        return sums.float() * ratio_of(self.inputs[0].scale, scale, 1, torch.float32)


class Linear(KernelStep, WeightedStep):
    """`weight` has torch's shape, and the other buffers a value for each output channel."""

    kind = "linear"
    bias: Tensor

    def store(self, weight: QuantizedTensor, bias: StoredBias, groups: int) -> None:
        self.groups, self.has_float_bias = groups, isinstance(bias, Tensor)
        channels = len(self._rows(weight.codes))
        self.hold(weight, [channels])
        zeros = torch.zeros(channels, dtype=torch.int32)
        self.register_buffer("bias", bias.codes if isinstance(bias, QuantizedTensor) else zeros)
        self.bound = largest_sum(self.inputs[0], self._rows(self._steps()))

    def refusal(self) -> str | None:
        return "its bias is in float" if self.has_float_bias else super().refusal()

    def compute(self, codes: Tensor, **options: Any) -> Tensor:
        if self.kind == "linear" and fits_packed_kernel(codes, self.weight):
            sums = call_sums(codes, self.weight, self.zero_point, self.inputs[0].zero_point)
            sums = sums if self.bound <= 2**30 else sums.long()  # The bias may take as much.
        else:
            product = partial(self._float_op, **options)
            sums = exact_sums(product, self.inputs[0], codes, self._steps(), self.bound)
        trailing = self.weight.dim() - 2
        sums += self.bias.view(-1, *[1] * trailing)
        if self.output is None:
            return self._as_floats(sums, self.scale)
        grids = self.inputs[0], self.scale, self.output
        return self.arithmetic.scale(self.kind, sums, *grids, axis=-1 - trailing)

    def _steps(self) -> Tensor:
        """The weight's codes less their zero points."""
        if self.zero_point is None:
            return self.weight
        return self._less(self.weight.short(), self.zero_point)

    def _less(self, weight: Tensor, of_channels: Tensor) -> Tensor:
        return weight - of_channels.view(-1, *[1] * (weight.dim() - 1))

    def _rows(self, weight: Tensor) -> Tensor:
        return weight.flatten(1)

    def sum_scales(self) -> list[float]:
        return [self.inputs[0].scale * each for each in self.scale.tolist()]

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self.bound = largest_sum(self.inputs[0], self._rows(self._steps()))


class Convolution(Linear):
    kind = "convolution"

    def refusal(self) -> str | None:
        if self.zero_point is not None and len(self.zero_point.unique()) > 1:
            return "its channels have different zero points"
        return super().refusal()


class TransposedConvolution(Linear):
    kind = "transposed_convolution"

    def _less(self, weight: Tensor, of_channels: Tensor) -> Tensor:
        channels_first = by_channel(weight, self.groups).transpose(0, 1)
        return by_group(super()._less(channels_first, of_channels).transpose(0, 1), self.groups)

    def _rows(self, weight: Tensor) -> Tensor:
        return by_channel(weight, self.groups).transpose(0, 1).flatten(1)


class Mul(KernelStep):
    kind = "mul"

    def compute(self, a: Tensor, b: Tensor) -> Tensor:
        return self.arithmetic.mul([a, b], self.inputs, self.grid)

    def sum_scales(self) -> list[float]:
        return [math.prod(super().sum_scales())]


class MatMul(Mul):
    kind = "matmul"

    def compute(self, a: Tensor, b: Tensor) -> Tensor:
        first, second = self.inputs
        bound = a.size(-1) * 256 ** (a.itemsize + b.itemsize)
        sums = exact_sums(torch.matmul, first, a, second.steps_of(b), bound)
        if self.output is None:
            return self._as_floats(sums, second.scale)
        return self.arithmetic.matmul(sums, first, second, self.output)


class Add(KernelStep):
    kind = "add"
    sign = 1

    def compute(self, a: Tensor, b: Tensor, alpha: int = 1) -> Tensor:
        return self.arithmetic.add([a, b], self.inputs, self.sign, self.grid)


class Sub(Add):
    sign = -1


class Mean(KernelStep):
    kind = "mean"

    def compute(
        self, codes: Tensor, dim: list[int] | None = None, keepdim: bool = False, dtype: Any = None
    ) -> Tensor:
        count = math.prod([codes.size(each) for each in dim] if dim else codes.shape)
        return self.arithmetic.mean(codes.sum(dim, keepdim), count, self.inputs[0], self.grid)


class AveragePool(KernelStep):
    kind = "average_pool"

    def compute(self, codes: Tensor, **options: Any) -> Tensor:
        pool = partial(self._float_op, **options)
        return self.arithmetic.average_pool(pool, codes, self.inputs[0], self.grid)


class Softmax(KernelStep):
    kind = "softmax"

    def compute(self, codes: Tensor, dim: int, dtype: Any = None) -> Tensor:
        return self.arithmetic.softmax(codes, self.inputs[0], dim)


class Resize(KernelStep):
    kind = "resize"

    def compute(self, codes: Tensor, **options: Any) -> Tensor:
        nothing = codes[:0, :1].float()
        sizes = self._float_op(nothing, **options).shape[2:]
        return self.arithmetic.resize(codes, sizes, options["align_corners"])


KERNELS: dict[str, type[KernelStep]] = {
    op: kernel
    for ops, kernel in {
        aten("linear"): Linear,
        families.CONVOLUTIONS: Convolution,
        families.TRANSPOSED_CONVOLUTIONS: TransposedConvolution,
        families.MATMULS: MatMul,
        aten("mul"): Mul,
        aten("add"): Add,
        aten("sub"): Sub,
        aten("mean"): Mean,
        families.AVERAGE_POOLS: AveragePool,
        aten("softmax"): Softmax,
        families.LINEAR_RESIZES: Resize,
    }.items()
    for op in ops
}
