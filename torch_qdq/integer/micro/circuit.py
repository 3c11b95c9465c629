"""Puts kernels into a graph, with the conversions that make any grids fit them.

A kernel needs one type on all sides, and has limits for its scales.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from numpy import float32
from torch import Tensor
from torch.fx import Node

from torch_qdq.graph.program import NAME
from torch_qdq.integer.arithmetic import micro_functions
from torch_qdq.integer.arithmetic.micro import Micro
from torch_qdq.integer.coded_graph import CodedGraph, Codes
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.kernels import KERNELS, KernelStep, Linear, Mul, Softmax
from torch_qdq.integer.micro.steps import Builtin, PerChannel, Rescale
from torch_qdq.integer.steps import Constant, Step
from torch_qdq.nn.model_tree import joined

_FINER = 128  # Steps of int16 for one of int8, whose 255 steps then just fit.
_MOST_RATIO = 64  # Of a kernel's unit to its output's.
_MOST_RESCALING = 2**14
_LEAST_END = 2.0**-40
_INPUT_SCALES = 2.0**-24, 4.0  # Those that the sigmoid, tanh and softmax take.


def grid_of(dtype: torch.dtype, scale: float, zero_point: int = 0) -> Grid:
    every = torch.iinfo(dtype)
    return Grid(float(float32(scale)), zero_point, every.min, every.max, dtype)


def wide_grid(end: float) -> Grid:
    """For values of at most that size."""
    return grid_of(torch.int16, max(end, _LEAST_END) / 32767)


def end_of(grid: Grid) -> float:
    return grid.most_steps * grid.scale


def fixed_output(op: str, dtype: torch.dtype) -> Grid:
    return grid_of(dtype, *micro_functions.OUTPUTS["sigmoid" if op == "softmax" else op, dtype])


class Circuit(CodedGraph):
    """`place` is the node of the op that is being written. Its inner tensors are named after it."""

    place: Node

    def on_grid(self, place: Node, codes: Codes, grid: Grid, name: str | None = None) -> Codes:
        self.place = place
        return self.rescaled(codes, grid, name or place.meta[NAME])

    def rescaled(self, x: Codes, grid: Grid, name: str | None = None) -> Codes:
        while x.grid.scale > _MOST_RESCALING * grid.scale:  # As for a tensor that was always 0.
            x = self.rescaled(x, grid_of(torch.int16, x.grid.scale / (_MOST_RESCALING / 2)))
        return x if x.grid is grid else self._added(Rescale([x.grid], grid), x, name=name)

    def widened(self, x: Codes, finer: int = _FINER) -> Codes:
        is_wide = x.grid.dtype == torch.int16
        return x if is_wide else self.rescaled(x, grid_of(torch.int16, x.grid.scale / finer))

    def constant(self, values: Tensor, grid: Grid) -> Codes:
        return self._added(Constant(values.detach(), grid))

    def arithmetic(self, op: str, a: Codes, b: Codes | Tensor | float, output: Grid) -> Codes:
        """`op` is "add", "sub" or "mul"."""
        if not isinstance(b, Codes):
            values = torch.as_tensor(b, dtype=torch.float32)
            dtype = torch.promote_types(a.grid.dtype, output.dtype)
            end = max(float(values.abs().max()), _LEAST_END)
            b = self.constant(values, grid_of(dtype, end / torch.iinfo(dtype).max))
        return self.kernel(f"aten.{op}.Tensor", [a, b], output, {})

    def kernel(
        self,
        op: str,
        operands: Sequence[Codes],
        output: Grid,
        options: dict[str, Any],
        finish: Callable[[KernelStep], None] = lambda kernel: None,
    ) -> Codes:
        """`finish` gives it its weight, if it has one."""
        cls = KERNELS[op.rpartition(".")[0]]
        if is_wide := _has_int16(output, *operands):
            # A bias lies on a grid that follows from the input's scale, so that has to stay.
            operands = [self.widened(x, 1 if issubclass(cls, Linear) else _FINER) for x in operands]
        grid = _of_width(output, is_wide)
        if cls is Softmax:
            operands = [self._for_softmax(operands[0], options["dim"])]
            grid = _or_as(fixed_output("softmax", grid.dtype), output)
        kernel = cls(op, Micro(), [each.grid for each in operands], grid)
        finish(kernel)
        if cls is not Softmax:
            kernel.output = _coarse_enough(grid, max(kernel.sum_scales()), _reach_of(kernel))
        self._check(kernel.refusal())
        return self.rescaled(self._added(kernel, *operands, **options), output)

    def per_channel(self, x: Codes, gains: Tensor, shifts: Tensor, output: Grid) -> Codes:
        """For an output of the input's type."""
        step = PerChannel(x.grid, output, gains, shifts)
        reach = 127 * x.grid.most_steps + int(step.bias.abs().max())
        step.output = _coarse_enough(output, x.grid.scale * float(step.scale.max()), reach)
        return self.rescaled(self._added(step, x), output)

    def builtin(self, op: str, x: Codes, output: Grid, slope: float = 0) -> Codes:
        is_wide = _has_int16(output, x)
        x, grid = self.widened(x) if is_wide else x, _of_width(output, is_wide)
        if (op, grid.dtype) in micro_functions.OUTPUTS:
            x, grid = self._for_curve(x), _or_as(fixed_output(op, grid.dtype), output)
        elif op != "rsqrt":
            grid = _coarse_enough(grid, x.grid.scale)
        self._check(micro_functions.refusal(op, x.grid, grid, slope))
        return self.rescaled(self._added(Builtin(op, x.grid, grid, slope), x), output)

    def peaks(self, x: Codes, dim: int) -> Codes:
        node = self.call(self.place, torch.ops.aten.amax.default, x.node, [dim], True)
        return Codes(node, x.grid)

    def swapped(self, x: Codes, dim: int) -> Codes:
        """That axis with the last."""
        return Codes(self.call(self.place, torch.ops.aten.transpose.int, x.node, dim, -1), x.grid)

    def named(self, x: Codes) -> Node:
        """Gives the op's own name to its result."""
        x.node.meta[NAME] = self.place.meta[NAME]
        return x.node

    def _for_softmax(self, x: Codes, dim: int) -> Codes:
        """A finer grid saturates, which only the distances from a row's greatest can bear."""
        if x.grid.scale > _INPUT_SCALES[1]:
            if x.grid.dtype == torch.int8:
                return x
            x = self.arithmetic("sub", x, self.peaks(x, dim), x.grid.whole)
        return self._for_curve(x)

    def _for_curve(self, x: Codes) -> Codes:
        scale = min(max(x.grid.scale, _INPUT_SCALES[0]), _INPUT_SCALES[1])
        return x if scale == x.grid.scale else self.rescaled(x, grid_of(x.grid.dtype, scale))

    def _added(
        self, step: Step, *operands: Codes, name: str | None = None, **options: Any
    ) -> Codes:
        assert step.output is not None
        op = getattr(step, "op", type(step).__name__.lower())
        name = name or joined(self.place.meta[NAME], op.removeprefix("aten.").partition(".")[0])
        nodes = (each.node for each in operands)
        return Codes(self.add(self.place, step, *nodes, name=name, **options), step.output)

    def _check(self, refusal: str | None) -> None:
        if refusal:
            raise ValueError(
                f"model has an op that Micro cannot run, {self.place.meta[NAME]!r}: {refusal}"
            )


def _has_int16(output: Grid, *operands: Codes) -> bool:
    return torch.int16 in (output.dtype, *(each.grid.dtype for each in operands))


def _of_width(output: Grid, is_wide: bool) -> Grid:
    is_narrowed = is_wide and output.dtype == torch.int8
    return grid_of(torch.int16, output.scale / _FINER) if is_narrowed else output


def _reach_of(kernel: KernelStep) -> int:
    """How many of its units a kernel's result can have."""
    if isinstance(kernel, Linear):
        return kernel.bound + int(kernel.bias.abs().max())
    return math.prod(each.most_steps for each in kernel.inputs) if isinstance(kernel, Mul) else 1


def _coarse_enough(grid: Grid, unit: float, reach: int = 1) -> Grid:
    """A kernel that scales up does so in 32 bits, and wraps around."""
    least = unit / min(_MOST_RATIO, 0.99 * 2**30 / max(reach, 1))
    return replace(grid.whole, scale=float(float32(least))) if grid.scale < least else grid


def _or_as(grid: Grid, wanted: Grid) -> Grid:
    """`wanted` itself if it has the same values, which saves a conversion."""
    keys = [(each.dtype, each.scale, each.zero_point) for each in (grid, wanted)]
    return wanted if keys[0] == keys[1] else grid
