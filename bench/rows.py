"""The rows that need only torch: every mode, dtype and awkward layout, so that no cliff hides."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

import formulas
import torch_qdq as qdq
from timing import Call

BOUND = 3.0
SCALE = BOUND / 127
IQ4_NL = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]


@dataclass
class Row:
    name: str
    ours: Call
    floor: Call  # The simplest torch op that moves the same bytes.
    peers: dict[str, Call] = field(default_factory=dict)
    step: float = 0  # How far a peer's result may be from ours.


def into_buffer(call: Call) -> Call:
    """One of our functions, writing to the same tensor each time."""
    return partial(call, out=call())


def torch_per_tensor(x: Tensor) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(x, SCALE, 0, -128, 127)


def torch_per_channel(x: Tensor, axis: int) -> Call:
    scale = torch.full((x.size(axis),), SCALE, device=x.device)
    zero_point = torch.zeros_like(scale, dtype=torch.int32)
    return partial(torch.fake_quantize_per_channel_affine, x, scale, zero_point, axis, -128, 127)


def _reshaped(x: Tensor, *inner: int) -> Tensor:
    count = torch.Size(inner).numel()
    return x.flatten()[: x.numel() // count * count].view(-1, *inner)


def _quantize_and_dequantize_rows(x: Tensor) -> Iterator[Row]:
    op = qdq.quantize_and_dequantize
    for name, data, options in [
        ("per tensor", x, {}),
        ("HALF_UP", x, {"round_mode": "HALF_UP"}),
        ("float16", x.half(), {}),
        ("float64", x.double(), {}),
    ]:
        ours, peer = partial(op, data, -BOUND, BOUND, **options), partial(torch_per_tensor, data)
        yield Row(f"given range, {name}", ours, data.neg, {"torch": peer}, 1.1 * SCALE)
    for name, data, axis in [
        ("per row", x, 0),
        ("per column", x, 1),
        ("channels_last", _reshaped(x, 16, 16, 64).permute(0, 3, 1, 2), 1),
        ("3 columns", _reshaped(x, 3), 1),
        ("rows of 9", _reshaped(x, 9), 0),
    ]:
        bound = torch.full((data.size(axis),), BOUND)
        ours, peer = partial(op, data, -bound, bound, axis=axis), torch_per_channel(data, axis)
        yield Row(f"given range, {name}", ours, data.neg, {"torch": peer}, SCALE)
        if data is not x:
            yield Row(f"observed range, {name}", partial(op, data, axis=axis), data.neg)


def _other_rows(x: Tensor) -> Iterator[Row]:
    codes, to_codes = qdq.quantize_affine(x, SCALE), partial(x.to, torch.int8)
    for mode in "MIN_COMBINED", "MIN_FIRST", "SCALED":
        ours = partial(qdq.quantize, x, -BOUND, BOUND, torch.int8, mode=mode)
        yield Row(f"quantize {mode}", ours, to_codes)
        ours = partial(qdq.dequantize, codes, -BOUND, BOUND, mode=mode)
        yield Row(f"dequantize {mode}", ours, codes.float)
    for name, options in {
        "HALF_AWAY_FROM_ZERO": {"round_mode": "HALF_AWAY_FROM_ZERO"},
        "HALF_UP": {"round_mode": "HALF_UP"},
        "reciprocal": {"reciprocal": True},
    }.items():
        ours = partial(qdq.quantize_affine, x, SCALE, **options)
        yield Row(f"quantize_affine, {name}", ours, to_codes)
    ours = partial(qdq.quantize_affine, x, SCALE, dtype=torch.int32)
    yield Row("quantize_affine, int32", ours, x.int)
    ours = partial(qdq.numeric_verify, codes, x.clamp(-BOUND, BOUND), SCALE)
    yield Row("numeric_verify", ours, x.neg)

    weight, grad = x.clone().requires_grad_(), torch.randn_like(x)
    scale = torch.full((len(x),), SCALE, requires_grad=True)
    forward = partial(qdq.fake_quantize_affine, weight, scale, axis=0)
    yield Row(
        "forward and backward, learned scale per row",
        lambda: torch.autograd.grad(forward(), (weight, scale), grad),
        lambda: (x.neg(), x * grad),
    )


def _requantize_rows(x: Tensor) -> Iterator[Row]:
    sums, ratio = (x * 2**14).int(), 2**-14 / SCALE
    for rounding in "DOUBLE", "FLOAT32":
        for name, data, axis in [
            ("per tensor", sums, None),
            ("per channel", _reshaped(sums, 64, 16, 16), 1),
            ("channels_last", _reshaped(sums, 16, 16, 64).permute(0, 3, 1, 2), 1),
            ("per column", sums, 1),
        ]:
            scale = torch.full(() if axis is None else (data.size(axis),), ratio).double()
            ours = partial(qdq.requantize, data, scale, -3, axis=axis, rounding=rounding)
            yield Row(f"requantize {rounding}, {name}", ours, partial(data.to, torch.int8))
    for rounding in "SINGLE", "FLOAT64", "FLOAT32_OFFSET":
        ours = partial(qdq.requantize, sums, ratio, -3, rounding=rounding)
        yield Row(f"requantize {rounding}", ours, partial(sums.to, torch.int8))
    ours = partial(qdq.requantize, sums, 0.75)
    yield Row("requantize DOUBLE, ratio over a half", ours, partial(sums.to, torch.int8))
    ours = partial(qdq.requantize, sums, ratio, dtype=torch.int32)
    yield Row("requantize DOUBLE, to int32", ours, sums.neg)
    wide = sums.long()
    ours = partial(qdq.requantize, wide, ratio, dtype=torch.int16, rounding="SHORT")
    yield Row("requantize SHORT, int64 to int16", ours, wide.short)


def _small_float_rows(x: Tensor) -> Iterator[Row]:
    """Those that small_float_rows.py has no peers for."""
    yield Row("FP8, given scale", partial(qdq.fake_quantize_float, x, BOUND / 448), x.neg)
    yield Row("MXFP4 down columns", partial(qdq.fake_quantize_microscaled, x, axis=0), x.neg)
    halves = x.bfloat16()
    yield Row("MXFP4, bfloat16", partial(qdq.fake_quantize_microscaled, halves), halves.neg)


def codebook_rows(x: Tensor) -> Iterator[Row]:
    """Blocks of 32. The floor is a copy to a buffer that exists."""
    iq4_nl = torch.tensor(IQ4_NL, dtype=torch.float32)
    for name, data, entries, axis in [
        ("16 entries, along rows", x, iq4_nl, 1),
        ("16 entries, down columns", x, iq4_nl, 0),
        ("16 entries, bfloat16", x.bfloat16(), iq4_nl, 1),
        ("256 entries", x, torch.arange(-128.0, 128), 1),
    ]:
        scale = x.unflatten(axis, (-1, 32)).abs().amax(axis + 1) / -127
        ours = partial(qdq.fake_quantize_codebook, data, entries, scale, axis=axis, block_size=32)
        peers: dict[str, Call] = {
            "the formula": partial(formulas.codebook, data, entries, scale, axis),
            "torch.compile": formulas.compiled(formulas.codebook, data, entries, scale, axis),
        }
        yield Row(name, ours, partial(torch.empty_like(data).copy_, data), peers)


def module_rows(x: Tensor) -> Iterator[Row]:
    """The floor is `quantize_and_dequantize` with the same groups."""
    weights = {"symmetric": True, "narrow_range": True, "per_call": True}
    for name, grouping, options in [
        ("per channel", {"axis": 0}, weights),
        ("per block of 32", {"axis": 1, "block_size": 32}, weights),
        ("per token", {"axis": 0}, None),
    ]:
        module = qdq.nn.FakeQuantize(**grouping | options if options else {"per_token": True})
        yield Row(name, partial(module, x), partial(qdq.quantize_and_dequantize, x, **grouping))


def torch_rows(x: Tensor) -> Iterator[Row]:
    yield from _quantize_and_dequantize_rows(x)
    yield from _other_rows(x)
    yield from _requantize_rows(x)
    yield from _small_float_rows(x)
