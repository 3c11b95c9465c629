"""What the benchmark times."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import torch_qdq as qdq
from timing import Call


@dataclass
class Row:
    name: str
    ours: Call
    floor: Call  # The simplest torch op that moves the same bytes.
    peer: Call | None = None  # torch's fake quantize, at the same granularity.


def torch_per_tensor(x: Tensor) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(x, 3 / 127, 0, -128, 127)


def torch_per_channel(x: Tensor, axis: int) -> Call:
    scale = torch.full((x.size(axis),), 3 / 127, device=x.device)
    zero_point = torch.zeros_like(scale, dtype=torch.int32)
    return partial(torch.fake_quantize_per_channel_affine, x, scale, zero_point, axis, -128, 127)


def _reshaped(x: Tensor, *inner: int) -> Tensor:
    count = torch.Size(inner).numel()
    return x.flatten()[: x.numel() // count * count].view(-1, *inner)


def _quantize_and_dequantize_rows(x: Tensor) -> Iterator[Row]:
    op = qdq.quantize_and_dequantize
    for name, data in ("given", x), ("given, bfloat16", x.bfloat16()), ("given, float16", x.half()):
        yield Row(name, partial(op, data, -3.0, 3.0), data.neg, partial(torch_per_tensor, data))
    yield Row("observed", partial(op, x), x.neg)

    images = _reshaped(x, 16, 16, 64).permute(0, 3, 1, 2)
    for name, data, axis in [
        ("per row", x, 0),
        ("per column", x, 1),
        ("channels_last", images, 1),
        ("3 columns", _reshaped(x, 3), 1),
        ("rows of 9", _reshaped(x, 9), 0),
    ]:
        bound = torch.full((data.size(axis),), 3.0)
        given = partial(op, data, -bound, bound, axis=axis)
        yield Row(f"given, {name}", given, data.neg, torch_per_channel(data, axis))
        yield Row(f"observed, {name}", partial(op, data, axis=axis), data.neg)
    yield Row("observed, blocks of 32", partial(op, x, axis=1, block_size=32), x.neg)


def _training_rows(x: Tensor) -> Iterator[Row]:
    weight, grad = x.clone().requires_grad_(), torch.randn_like(x)
    scale = torch.full((len(x),), 3 / 127, requires_grad=True)

    def floor() -> object:
        return x.neg(), x * grad

    yield Row(
        "quantize_and_dequantize, given",
        lambda: torch.autograd.grad(qdq.quantize_and_dequantize(weight, -3.0, 3.0), weight, grad),
        floor,
        lambda: torch.autograd.grad(torch_per_tensor(weight), weight, grad),
    )
    yield Row(
        "fake_quantize_affine, learned scale per row",
        lambda: torch.autograd.grad(
            qdq.fake_quantize_affine(weight, scale, axis=0), (weight, scale), grad
        ),
        floor,
    )


def _other_rows(x: Tensor) -> Iterator[Row]:
    scale = torch.full((len(x),), 3 / 127)
    codes = qdq.quantize_affine(x, 3 / 127)
    wide_codes = qdq.quantize_affine(x, 3 / 32767, dtype=torch.int16)
    to_codes = partial(x.to, torch.int8)
    yield Row(
        "fake_quantize_affine",
        partial(qdq.fake_quantize_affine, x, 3 / 127),
        x.neg,
        partial(torch_per_tensor, x),
    )
    yield Row(
        "fake_quantize_affine, per column",
        partial(qdq.fake_quantize_affine, x, scale, axis=1),
        x.neg,
        torch_per_channel(x, 1),
    )
    yield Row("quantize_affine", partial(qdq.quantize_affine, x, 3 / 127), to_codes)
    yield Row(
        "dequantize_affine, per row",
        partial(qdq.dequantize_affine, codes, scale, axis=0),
        codes.float,
    )
    yield Row("quantize", partial(qdq.quantize, x, -3.0, 3.0, torch.int8), to_codes)
    yield Row("dequantize", partial(qdq.dequantize, codes, -3.0, 3.0), codes.float)
    for name, data in ("table, int8", codes), ("table, int16", wide_codes):
        table = qdq.make_table(torch.tanh, 0.01, 0, 0.01, 0, data.dtype)
        yield Row(name, partial(qdq.table, data, table), data.neg)
    verify = partial(qdq.numeric_verify, codes, x.clamp(-3, 3), 3 / 127)
    yield Row("numeric_verify", verify, x.neg)


def sections(size: int) -> dict[str, Iterator[Row]]:
    x = torch.randn(size, size)
    return {
        "quantize_and_dequantize": _quantize_and_dequantize_rows(x),
        "other ops": _other_rows(x),
        "forward and backward": _training_rows(x),
    }
