"""Functions of one element, and scaling by constants, as Micro's kernels."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_qdq.graph import gates
from torch_qdq.integer.coded_graph import Codes
from torch_qdq.integer.freeze import FrozenElementwiseOp
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.micro.circuit import Circuit, end_of, grid_of, wide_grid


def function(add: Circuit, op: FrozenElementwiseOp, x: Codes, output: Grid) -> Codes:
    bits = 16 if torch.int16 in (x.grid.dtype, output.dtype) else 8
    form, factors = str(op.form), op.factors()
    if form == "hardsigmoid" or gates.is_gated(form, factors, bits):
        x, stages = add.widened(x) if bits == 16 else x, gates.gate_of(form, factors, bits)
        if form == "hardsigmoid":
            return _gate(add, stages, x, output)
        return add.arithmetic("mul", x, _gate(add, stages, x), output)
    if form == "hardswish":
        return add.builtin(form, x, output)
    far = 1024 * max(end_of(output), end_of(x.grid))  # So that a shift does not drown the slope.
    before, shift, after = op(torch.tensor([-far, 0, far], dtype=torch.float64)).flatten().tolist()
    if form == "clamp":
        return add.rescaled(x, output.within(torch.tensor([before, after], dtype=torch.float32)))
    slope = (shift - before) / far
    if form == "leaky_relu":
        return add.builtin(form, x, output, slope)
    if not shift:
        return add.arithmetic("mul", x, slope, output)
    return add.arithmetic("add", _times(add, x, slope), shift, output)


def affine(add: Circuit, x: Codes, gains: Tensor | None, shifts: Tensor | None) -> Codes:
    """For an int16 input and its last axis, on a grid that holds every result."""
    if gains is None and shifts is None:
        return x
    gains = torch.ones_like(shifts) if gains is None else gains  # type: ignore[arg-type]
    shifts = torch.zeros_like(gains) if shifts is None else shifts
    end = float((gains.abs() * end_of(x.grid) + shifts.abs()).max())
    return add.per_channel(x, gains, shifts, wide_grid(end))


def _times(add: Circuit, x: Codes, slope: float) -> Codes:
    """Exactly, as the codes stay or are mirrored."""
    if slope == 1:
        return x
    is_mirrored = slope < 0 and x.grid.dtype == torch.int8
    zero_point = -1 - x.grid.zero_point if is_mirrored else x.grid.zero_point
    grid = grid_of(x.grid.dtype, x.grid.scale * (abs(slope) or 1), zero_point)
    return add.arithmetic("mul", x, slope, grid)


def _gate(
    add: Circuit, stages: list[gates.Stage], first: Codes, output: Grid | None = None
) -> Codes:
    x, dtype = first, first.grid.dtype

    def grid(scale: float, lowest: int) -> Grid:
        if dtype == torch.int8:
            return grid_of(dtype, scale, -128 - lowest)
        return replace(grid_of(dtype, scale), lowest=lowest)

    if (factors := stages[0].constant) is not None and factors.dim():
        (scaling, *stages), shift = stages, torch.zeros(())
        factors, result = scaling.rounded_constant(), grid(scaling.scale, scaling.lowest)
        if stages[0].op == "add":  # The rest of a hardswish's gate fits into the same op.
            shift, factors = stages[0].rounded_constant() / 6, factors / 6
            result, stages = grid(stages[1].scale, 0), []
        x = add.per_channel(x, factors, shift, result)
    for stage in stages:
        result = output if output and stage is stages[-1] else grid(stage.scale, stage.lowest)
        other = first
        if stage.constant is not None:
            step = float(stage.constant.max()) / stage.steps
            other = add.constant(stage.constant, grid(step, 0))
        if stage.op == "sigmoid":
            x = add.builtin(stage.op, x, result.whole)
        else:
            x = add.arithmetic(stage.op, x, other, result)
    return x
