"""Writes the steps of an integer model that are no kernel."""

from typing import Any

import torch

from torch_qdq.export.litert.builder import Builder, Operand
from torch_qdq.export.litert.elementwise import broadcast, builtin_for
from torch_qdq.export.litert.moves import gathered, padded, pairs_of
from torch_qdq.export.litert.products import per_channel
from torch_qdq.export.litert.tables import looked_up
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.micro.steps import Builtin, PerChannel, Rescale
from torch_qdq.integer.steps import Clamp, Dequantize, Embedding, Lookup, Pad, Quantize, Step


def write_step(add: Builder, step: Step, x: Operand, *others: Any) -> Operand:
    """But for the clamp to the codes of its output."""
    if isinstance(step, Quantize):
        return x if x.value.grid is not None else _quantized(add, x, step.output)
    if isinstance(step, Dequantize):
        return add.unary("DEQUANTIZE", x, dtype=torch.float32)
    if isinstance(step, Lookup):
        return looked_up(add, x, step)
    if isinstance(step, Rescale):
        return add.unary("QUANTIZE", x, grid=step.output)
    if isinstance(step, PerChannel):
        return per_channel(add, x, step)
    if isinstance(step, Builtin):
        code, options = builtin_for(f"aten.{step.op}", {"negative_slope": step.slope})  # type: ignore[misc]
        return add.unary(code, x, grid=step.output, **options)
    if isinstance(step, Pad):
        return padded(add, x, pairs_of(*others))
    if isinstance(step, Embedding):
        codes, scales = (gathered(add, add.constant(t), 0, x) for t in (step.weight, step.scale))
        return broadcast(add, "MUL", add.operand(codes, torch.float32), scales)
    assert isinstance(step, Clamp)
    return x


def _quantized(add: Builder, x: Operand, grid: Grid) -> Operand:
    if add.is_delegated and grid.dtype == torch.int16:
        # The optimized kernel rounds its last few elements in another way, so it gets no ties.
        scale = torch.tensor(grid.scale, dtype=torch.float32)
        steps = add.unary("ROUND", broadcast(add, "MUL", x, add.constant(scale.reciprocal())))
        x = broadcast(add, "MUL", steps, add.constant(scale))
    return add.unary("QUANTIZE", x, grid=grid)
