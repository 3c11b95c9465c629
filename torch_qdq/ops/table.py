"""Activation functions as the lookup tables of LiteRT and TOSA."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torch_qdq._compat import is_traced
from torch_qdq._float64 import OnCpu, back_to, has_float64, in_float64
from torch_qdq._integration import OnnxForm, OpDefinition, register
from torch_qdq._integration.onnx.values import Value
from torch_qdq.ops.affine import dequantize_affine, quantize_affine
from torch_qdq.ops.arguments import (
    Integers,
    Reals,
    as_dtype,
    as_integers,
    as_reals,
    check_tensor,
)

Activation = Callable[[Tensor], Tensor]

# A function with a parameter for each of 256 channels would take a table's points without a word.
_NOT_ELEMENTWISE = (
    "fn must take a float64 vector of any length and work on each element alone, so it cannot "
    "differ by channel. But it"
)


def table(
    input: Tensor,
    table: Tensor,
    *,
    layout: str = "litert",
    out: Tensor | None = None,
) -> Tensor:
    """Looks each code up in `table`.

    Args:
        input: uint8, int8 or int16. TOSA has no uint8 table.
        table: Of the input's dtype: 256 entries for 8 bits, or 513 to interpolate for int16.
        layout: "litert" or "tosa". They order int8 entries differently, and for int16 TOSA
            returns int32 with 7 fraction bits.
        out: Where to write the result, which may be `input` itself if the dtypes agree.
    """
    return _call(input, table, layout, out=out)


def _fake(input: Tensor, table: Tensor, *, layout: str = "litert") -> Tensor:
    has_fraction_bits = layout == "tosa" and input.dtype == torch.int16
    return torch.empty_like(input, dtype=torch.int32 if has_fraction_bits else input.dtype)


def _in_onnx(input: Value, table: Value, *, layout: str) -> Value:
    code = input.cast(torch.int32)
    if input.dtype != torch.int16:
        # A negative index counts from the end, which is LiteRT's order.
        return table.take(code + 128 if layout == "tosa" else code)
    entries, index = table.cast(torch.int32), (code + 32768) / 128
    entry, fraction = entries.take(index), code % 128
    slope = entries.take(index + 1) - entry
    if layout == "tosa":
        return entry * 128 + slope * fraction
    rise = _wrapped(slope) * fraction + 64
    # Div rounds towards zero, and a shift rounds down.
    return _wrapped(entry + (rise - rise % 128) / 128).cast(torch.int16)


def _wrapped(v: Value) -> Value:
    return (v + 32768) % 65536 - 32768


_call = register(
    OpDefinition(
        torch.ops.torch_qdq.table.default,
        converters=dict.fromkeys(["input", "table"], check_tensor),
        fake=_fake,
        onnx=OnnxForm(_in_onnx),
    )
)


def make_table(
    fn: Activation,
    input_scale: Reals,
    input_zero_point: Integers,
    output_scale: Reals,
    output_zero_point: Integers,
    dtype: torch.dtype = torch.int8,
    *,
    layout: str = "litert",
) -> Tensor:
    """Returns the table that LiteRT builds for `fn`, on the CPU, for use with `table`.

    Args:
        fn: An elementwise function. It is called once, with a float64 tensor.
        input_scale: The scale of the codes that are looked up.
        input_zero_point: Their zero point.
        output_scale: The scale of the entries.
        output_zero_point: Their zero point, which must be 0 for int16.
        dtype: uint8, int8 or int16.
        layout: "litert" or "tosa".
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, but got {fn!r}")
    check_table_dtype(dtype)
    if layout not in ("litert", "tosa"):
        raise ValueError(f"layout must be 'litert' or 'tosa', but got {layout!r}")
    if layout == "tosa" and dtype == torch.uint8:
        raise TypeError("dtype with layout 'tosa' must be int8 or int16, but got uint8")
    scale_in = _one_scale("input_scale", input_scale)
    scale_out = _one_scale("output_scale", output_scale)
    zero_in = _one_zero_point("input_zero_point", input_zero_point, dtype)
    zero_out = _one_zero_point("output_zero_point", output_zero_point, dtype)

    if dtype == torch.int16 and zero_out != 0:
        raise ValueError(f"output_zero_point must be 0 for an int16 table, but got {zero_out}")
    checked = fn if is_traced() else functools.partial(_at_two_positions, fn)
    return build_table(checked, scale_in, zero_in, scale_out, zero_out, dtype=dtype, layout=layout)


def _at_two_positions(fn: Activation, points: Tensor) -> Tensor:
    """In one call, as `make_table` promises. That cannot show a function such as softmax."""
    try:
        values, mirrored = _evaluate(fn, torch.cat([points, points.flip(0)])).chunk(2)
    except RuntimeError as error:
        raise ValueError(f"{_NOT_ELEMENTWISE} fails: {error}") from error
    if not torch.allclose(values, mirrored.flip(0), equal_nan=True):
        raise ValueError(f"{_NOT_ELEMENTWISE} gives one point different values")
    return values


def check_elementwise(fn: Activation, device: torch.device) -> None:
    points = torch.tensor([0.25, 0.5, 0.75], dtype=torch.float32, device=device)
    try:
        alone = torch.cat([_evaluate(fn, each) for each in points.split(1)])
        together = _evaluate(fn, points)
    except (IndexError, RuntimeError, ValueError) as error:
        raise ValueError(f"{_NOT_ELEMENTWISE} fails on a short one: {error}") from error
    if not torch.allclose(alone, together, equal_nan=True):
        raise ValueError(
            f"{_NOT_ELEMENTWISE} gives {alone.tolist()} one by one and {together.tolist()} together"
        )


def build_table(
    fn: Activation,
    scale_in: Tensor,
    zero_in: Tensor | int | None,
    scale_out: Tensor,
    zero_out: Tensor | int | None,
    *,
    dtype: torch.dtype,
    layout: str,
) -> Tensor:
    """`make_table` for checked 0-d parameters, on their device and with no read on the host."""
    if dtype == torch.int16:
        return _int16_table(fn, scale_in, zero_in, scale_out)
    codes = torch.arange(256, device=scale_in.device) + torch.iinfo(dtype).min
    # Not by an overflowing cast, which Inductor does not wrap.
    codes = (codes.roll(128) if layout == "litert" and dtype.is_signed else codes).to(dtype)
    values = _evaluate(fn, dequantize_affine(codes, scale_in, zero_in))
    return quantize_affine(
        values, scale_out, zero_out, dtype, round_mode="HALF_AWAY_FROM_ZERO", reciprocal=True
    )


def check_table_dtype(dtype: torch.dtype) -> None:
    as_dtype("dtype", dtype)
    if dtype not in (torch.uint8, torch.int8, torch.int16):
        raise TypeError(f"dtype must be uint8, int8 or int16, but got {dtype}")


def _int16_table(
    fn: Activation, scale_in: Tensor, zero_in: Tensor | int | None, scale_out: Tensor
) -> Tensor:
    device = scale_in.device
    end_codes = torch.arange(-32768, 32768, 65535, device=device).to(torch.int16)
    first, last = dequantize_affine(end_codes, scale_in, zero_in)
    step = (last - first) / 512
    points = first + torch.arange(513, dtype=torch.float32, device=device) * step
    # Not `65536 / span`, which torch computes with a reciprocal.
    gain = torch.div(torch.full_like(scale_out, 65536), scale_out * 32767 - scale_out * -32768)
    values = _evaluate(fn, torch.cat([points, points[:-1] + step / 2, last[None]])) * gain
    at_points, at_middles, at_last = values.split([513, 512, 1])

    # Each entry takes on half of the error that interpolation makes in the middle of its interval.
    here = _round_away(at_points[:-1])
    interpolated = _round_away((at_points[1:] + here) / 2)
    bias = _round_away((interpolated - _round_away(at_middles)) / 2)
    entries = torch.cat([here - bias.nan_to_num(0, 0, 0), at_last])
    return quantize_affine(entries, 1.0, 0, torch.int16, round_mode="HALF_AWAY_FROM_ZERO")


def _round_away(values: Tensor) -> Tensor:
    whole = values.trunc()
    return torch.where((values - whole).abs() >= 0.5, whole + values.sign(), whole)


@torch.no_grad()
def _evaluate(fn: Activation, points: Tensor) -> Tensor:
    # float64 comes closest to the C library's float32 functions, which LiteRT calls.
    wide = in_float64(points)
    if type(fn) is torch.nn.PReLU:  # Unlike arithmetic, it does not promote its weight.
        values = torch.prelu(wide, fn.weight.to(wide.device).double())
    elif has_float64(points.device):
        values = fn(wide)
    else:
        with OnCpu():
            values = fn(wide)
    if not isinstance(values, Tensor) or values.is_complex():
        found = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise TypeError(f"fn must return a tensor of real numbers, but returned {found}")
    if values.shape != points.shape:
        raise ValueError(
            f"fn must keep its argument's shape {list(points.shape)}, "
            f"but returned {list(values.shape)}"
        )
    return back_to(points.device, torch.float32, values)


def _one_value(name: str, values: Tensor) -> Tensor:
    if values.numel() != 1:
        raise ValueError(f"{name} must be a single value, but got shape {list(values.shape)}")
    return values.detach().cpu().reshape(())


def _one_scale(name: str, value: Reals) -> Tensor:
    given = _one_value(name, as_reals(name, value))
    if given.is_complex() or given.dtype == torch.bool:
        raise TypeError(f"{name} must be a real number, but got {given.dtype}")
    scale = given.float()
    if not 0 < scale < torch.inf:
        raise ValueError(f"{name} must be positive and finite in float32, but got {scale:g}")
    return scale


def _one_zero_point(name: str, value: Integers, dtype: torch.dtype) -> int:
    given = as_integers(name, value)
    zero_point = 0 if given is None else _one_value(name, given).item()
    if type(zero_point) is not int:
        raise TypeError(f"{name} must be an integer, but got {zero_point}")
    codes = torch.iinfo(dtype)
    if not codes.min <= zero_point <= codes.max:
        raise ValueError(
            f"{name} must be within the codes {codes.min}..{codes.max}, but got {zero_point}"
        )
    return zero_point
