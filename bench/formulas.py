"""The ops as a user would write them in plain torch, for torch.compile to fuse."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from timing import Call
from torch_qdq.ops.small_floats import (
    FLOAT_FORMATS,
    MICROSCALED_FORMATS,
    FloatFormat,
    block_scale,
    observed_scale,
)


def compiled(formula: Callable[..., Tensor], *args: object) -> Call:
    torch.compiler.reset()  # Rows share formulas, which would run into the limit on recompiles.
    return partial(torch.compile(formula, fullgraph=True, dynamic=False), *args)


def given_range(x: Tensor, bound: Tensor | float) -> Tensor:
    step = bound / 127
    return ((x.float().clamp(-128 * step, bound) * (127 / bound)).round() * step).to(x.dtype)


def straight_through(x: Tensor, bound: float) -> Tensor:
    clamped = x.clamp(-bound, bound)
    return clamped - clamped.detach() + given_range(x.detach(), bound)


def observed_step(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return torch.maximum(x.amin(dims, keepdim=True) / -128, x.amax(dims, keepdim=True) / 127)


def observed_range(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    step = observed_step(x, dims)
    return (x * step.reciprocal()).round() * step


def codebook(x: Tensor, entries: Tensor, scale: Tensor, axis: int) -> Tensor:
    """For sorted entries and blocks of 32."""
    blocks, scale = x.unflatten(axis, (-1, 32)), scale.unsqueeze(axis + 1)
    index = torch.bucketize(blocks / scale, entries[:-1] / 2 + entries[1:] / 2, right=True)
    return (entries[index] * scale).to(x.dtype).view_as(x)


def quantize_affine(x: Tensor, scale: Tensor | float) -> Tensor:
    return (x / scale).round().clamp(-128, 127).to(torch.int8)


def fake_quantize_affine(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale).round().clamp(-128, 127) * scale


def dequantize_affine(codes: Tensor, scale: Tensor) -> Tensor:
    return codes.float() * scale


def dequantize(codes: Tensor, bound: float) -> Tensor:
    return (codes.float() + 128) * (2 * bound / 255) - bound


def table_int8(codes: Tensor, table: Tensor) -> Tensor:
    return table[codes.int() & 255]


def table_int16(codes: Tensor, table: Tensor) -> Tensor:
    index, fraction = 256 + (codes.int() >> 7), codes.int() & 127
    entry = table[index].int()
    return (entry + (((table[index + 1] - entry) * fraction + 64) >> 7)).short()


def _snap(v: Tensor, format: FloatFormat) -> Tensor:
    size = v.abs().clamp(max=format.top)
    binade = _power_of_two_below(size).clamp(min=2.0**format.min_exponent)
    big = binade * 2.0 ** (23 - format.mantissa_bits)
    return ((size + big) - big).copysign(v)


def _power_of_two_below(v: Tensor) -> Tensor:
    return (v.view(torch.int32) & 0x7F800000).view(torch.float32)


def _reach(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True)


def fp8_rows(rows: Tensor) -> Tensor:
    scale = observed_scale(_reach(rows), "e4m3")
    return _snap(rows / scale, FLOAT_FORMATS["e4m3"]) * scale


def fp8_rows_by_cast(rows: Tensor) -> Tensor:
    scale = observed_scale(_reach(rows), "e4m3")
    return (rows / scale).to(torch.float8_e4m3fn).float() * scale


def mx(x: Tensor, format: str) -> Tensor:
    blocks = x.view(-1, 32)
    scale = block_scale(_reach(blocks), format)
    return _snap(blocks / scale, FLOAT_FORMATS[MICROSCALED_FORMATS[format].elements]) * scale


def nvfp4(x: Tensor, tensor_scale: Tensor) -> Tensor:
    blocks = x.view(-1, 16)
    scale = _snap((_reach(blocks) / 6 / tensor_scale).clamp(min=2**-6), FLOAT_FORMATS["e4m3"])
    elements = _snap(blocks * (1 / tensor_scale / scale), FLOAT_FORMATS["e2m1"])
    return elements * (tensor_scale * scale)
