"""The functions of one tensor in LiteRT for Microcontrollers, and its int16 softmax.

A kernel here maps steps from the input's zero point to steps from the output's.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_qdq._compat import constant_when_compiled
from torch_qdq.integer.arithmetic.fixed_point import (
    ONE,
    bit_length,
    clamped,
    exponential,
    fixed,
    inverse,
    rescaled,
    shifted,
    shifted_away,
    split,
    times,
)
from torch_qdq.integer.grid import Grid

# The scale and zero point that a kernel gives, whatever the file says.
OUTPUTS = {
    ("sigmoid", torch.int8): (2.0**-8, -128),
    ("tanh", torch.int8): (2.0**-7, 0),
    ("sigmoid", torch.int16): (2.0**-15, 0),
    ("tanh", torch.int16): (2.0**-15, 0),
    ("softmax", torch.int16): (2.0**-15, 0),
}
_OPS = {
    torch.int8: ("sigmoid", "tanh", "leaky_relu", "rsqrt", "abs", "hardswish"),
    torch.int16: ("sigmoid", "tanh", "leaky_relu", "rsqrt", "abs", "softmax"),
}

_CURVE_BITS = 27  # The fraction bits of the argument of an int8 sigmoid or tanh.
_CURVE_UNIT = 3 * 2**12  # What stands for 1 in the argument of an int16 one.
_ROOT_BITS = 20  # The fraction bits of an inverse root, before it is scaled.
_SOFTMAX_STEP = 10 / 65535  # Of its exponents, which stop at -10.

Splits = tuple[tuple[int, int], ...]


def refusal(op: str, input: Grid, output: Grid, slope: float = 0) -> str | None:
    """Why the kernel would fail, overflow or be far from its function."""
    dtype, kind = input.dtype, str(input.dtype).removeprefix("torch.")
    if output.dtype != dtype:
        return "LiteRT Micro's kernel needs codes of one type on both sides"
    if op not in _OPS.get(dtype, ()):
        return f"LiteRT Micro has no {kind} kernel for it"
    if dtype == torch.int16 and (input.zero_point or output.zero_point):
        return "LiteRT Micro's int16 kernels need a zero point of 0"
    needed = OUTPUTS.get((op, dtype))
    if needed is not None and needed != (output.scale, output.zero_point):
        grid = f"a scale of 1/{1 / needed[0]:.0f} and a zero point of {needed[1]}"
        return f"LiteRT Micro's {kind} kernel needs {grid} for its output"

    ratios = _ratios(op, input.scale, output.scale, slope)
    if op in ("sigmoid", "tanh") and dtype == torch.int8:
        fits = 2**-1 <= ratios[0] < 2**30  # Otherwise even an input of 0 saturates.
    elif op in ("sigmoid", "tanh"):
        fits = 2**-31 <= input.scale * _CURVE_UNIT < 2**16
    elif op == "hardswish":
        fits = split(ratios[0])[1] <= 0 and split(ratios[1])[1] <= 31
    elif op == "rsqrt":
        fits = ratios[0] >= 2 ** (_ROOT_BITS - 32) and split(ratios[0])[1] <= 30
    else:
        # The kernel shifts its input to the left in 32 bits, and then multiplies.
        every = torch.iinfo(dtype)
        ends = every.min - input.zero_point, every.max - input.zero_point
        reach = 2**16 - 1 if op == "softmax" else max(ends[1], -ends[0] - (op != "abs"))
        fits = all(split(each)[1] + reach.bit_length() <= 31 for each in ratios)
    return None if fits else "its scales are out of range for LiteRT Micro's kernel"


def apply(op: str, codes: Tensor, input: Grid, output: Grid, slope: float = 0) -> Tensor:
    """For grids without a `refusal`. The inputs of "rsqrt" must not be negative."""
    scale, steps = _known(input.scale), codes.long()
    splits = _splits(op, scale, _known(output.scale), _known(slope))
    if codes.dtype == torch.int8:
        zero_points = (int(_known(each.zero_point)) for each in (input, output))
        entries = _entries(op, splits, *zero_points)
        return torch.tensor(entries, dtype=torch.int8, device=codes.device).take(steps + 128)
    steps = (
        _curve16(op, steps, scale) if op in ("sigmoid", "tanh") else _KERNELS[op](steps, *splits)
    )
    return _in_16_bits(steps).to(torch.int16)


def softmax(codes: Tensor, scale: float, dim: int) -> Tensor:
    """For int16 codes, in rows of at most 65536. The result's scale is 2**-15."""
    if not codes.numel():
        return codes.clone()
    exponents = rescaled(
        codes.long() - codes.amax(dim, keepdim=True), *split(scale / _SOFTMAX_STEP)
    )
    exponentials, inverses = _softmax_tables()
    powers = _interpolated(exponentials, _in_16_bits(exponents + 2**15 - 1) + 2**15, 7)
    powers = shifted(powers, 7)
    total = powers.sum(dim, keepdim=True)
    length = bit_length(total)
    fraction = (shifted(total << 31 - length, 14) - 2**16).clamp(max=2**16 - 1)
    share = shifted(_interpolated(inverses, fraction, 7), 7)
    return _in_16_bits(shifted(powers * share, length - 1)).to(torch.int16)


def _known(value: float) -> float:
    """The same number. Dynamo makes a symbol of one that varies, and `frexp` undoes that."""
    return math.ldexp(*math.frexp(value))


def _single(value: float) -> float:
    return ctypes.c_float(value).value


def _in_16_bits(value: Any) -> Any:
    return clamped(value, -(2**15), 2**15 - 1)


def _ratios(op: str, input: float, output: float, slope: float) -> tuple[float, ...]:
    """What the kernel multiplies by."""
    if op in ("sigmoid", "tanh"):
        return (input * 2**_CURVE_BITS,)
    if op == "softmax":
        return (input / _SOFTMAX_STEP,)
    if op == "rsqrt":
        return (1 / (math.sqrt(input) * output),)
    if op == "hardswish":
        return input / 2**7 / output, input * 2**8 / 3
    return (input / output,) if op == "abs" else (input / output, input * _single(slope) / output)


@constant_when_compiled
def _splits(op: str, input: float, output: float, slope: float) -> Splits:
    return tuple(map(split, _ratios(op, input, output, slope)))


@constant_when_compiled
def _entries(op: str, splits: Splits, input_zero: int, output_zero: int) -> tuple[int, ...]:
    """For each int8 code. Dynamo would look through the cache, so that is a function apart."""
    return _cached_entries(op, splits, input_zero, output_zero)


@functools.lru_cache(2**10)
def _cached_entries(op: str, splits: Splits, input_zero: int, output_zero: int) -> tuple[int, ...]:
    steps = (_KERNELS[op](code - input_zero, *splits) for code in range(-128, 128))
    return tuple(clamped(each + output_zero, -128, 127) for each in steps)


def _curve8(is_tanh: bool, steps: int, ratio: tuple[int, int]) -> int:
    """`tanh(x)` is `2 * sigmoid(2 * x) - 1`."""
    if abs(steps) >= 15 << _CURVE_BITS >> ratio[1]:
        half = 128
    else:
        power = exponential(-abs(rescaled(steps, *ratio)), _CURVE_BITS - is_tanh)
        half = shifted(inverse(power), 23) - 128
    return (half if steps > 0 else -half) + (0 if is_tanh else 128)


def _hardswish(steps: int, ratio: tuple[int, int], gate_ratio: tuple[int, int]) -> int:
    """All in 16 bits."""

    def product(value: int, multiplier: int) -> int:
        return shifted(value * _in_16_bits(shifted(multiplier, 16)), 15)

    def divided(value: int, bits: int) -> int:
        if bits > 15:  # The mask of the remainder overflows, and nothing rounds to 0.
            return -1 if value < 0 else 1
        return shifted_away(value, bits) if bits else value

    x, (multiplier, exponent) = steps << 7, gate_ratio
    if exponent > 0:
        gate = _in_16_bits(product(_in_16_bits(x << exponent - 1), multiplier) << 1)
    else:
        gate = divided(product(x, multiplier), -exponent)
    gated = math.trunc((gate + 2**15 >> 1) * product(x, ratio[0]) / 2**15)
    return divided(gated, -ratio[1])


def _leaky_relu(steps: Any, ratio: tuple[int, int], sloped: tuple[int, int]) -> Any:
    return rescaled(steps * (steps > 0), *ratio) + rescaled(steps * (steps < 0), *sloped)


def _rsqrt(steps: Any, ratio: tuple[int, int]) -> Any:
    """Five steps of Newton's method with 28 fraction bits, on a value between 1/4 and 1."""
    positive = clamped(steps, 1, 2**15)
    pairs = 29 - bit_length(positive) >> 1
    half = positive << 2 * pairs - 2
    x: Any = fixed(1, 28)
    for _ in range(5):
        cube = clamped(times(times(x, x), x) << 6, 0, ONE)
        x = times(x, fixed(1.5, 28)) - times(half, cube) << 3
    root = shifted(times(x, fixed(math.sqrt(0.5))), 42 - _ROOT_BITS - pairs)
    # An input of 0 gives the highest code.
    return rescaled(root, ratio[0], ratio[1] - _ROOT_BITS) + (steps == 0) * 2**16


_KERNELS: dict[str, Callable[..., Any]] = {
    "sigmoid": functools.partial(_curve8, False),
    "tanh": functools.partial(_curve8, True),
    "hardswish": _hardswish,
    "leaky_relu": _leaky_relu,
    "rsqrt": _rsqrt,
    "abs": lambda steps, ratio: rescaled(abs(steps), *ratio),
}


def _curve16(op: str, steps: Tensor, scale: float) -> Tensor:
    """Both read the upper half of one sigmoid."""
    multiplier, shift = _curve_ratio(op, scale)
    bits, dropped, centre = (8, 8, 0) if op == "tanh" else (9, 10, 2**14)
    x = shifted(steps * multiplier, shift)
    upper = _interpolated(_sigmoid_table(), x.abs().clamp(max=255 << bits), bits)
    half = shifted(upper - (2**15 << bits), dropped)
    half = half.masked_fill(x.abs() >= 255 << bits, 2**15 - 1 - centre)
    return x.sign() * half + centre


@constant_when_compiled
def _curve_ratio(op: str, scale: float) -> tuple[int, int]:
    """A multiplier of 15 bits and a shift to the right."""
    # The kernel takes a scale for 2**-12, or for tanh's 2**-11, if it is merely close.
    power = _single(_single(math.log(scale)) * _single(1 / _single(math.log(2)))) + 12
    if abs(power - round(power)) < 1e-3 and round(power) in (0, op == "tanh"):
        return 3 << round(power), 0
    ratio = scale * _CURVE_UNIT
    shift = next((bits for bits in range(31) if ratio * 2**bits > (2**15 - 1) / 2), 31)
    return int(ratio * 2**shift), shift


def _interpolated(entries: tuple[int, ...], places: Tensor, bits: int) -> Tensor:
    """Both the places and the result have that many fraction bits."""
    table, index = torch.tensor((*entries, 0), device=places.device), places >> bits
    before = table.take(index)
    return (before << bits) + (table.take(index + 1) - before) * (places & (1 << bits) - 1)


@constant_when_compiled
def _sigmoid_table() -> tuple[int, ...]:
    return _tables()[0]


@constant_when_compiled
def _softmax_tables() -> tuple[tuple[int, ...], ...]:
    return _tables()[1:]


@functools.cache
def _tables() -> tuple[tuple[int, ...], ...]:
    """Each entry is moved by half of the error that interpolation would have after it."""
    curve = [2**16 / (1 + math.exp(-half / 48)) for half in range(511)]
    sigmoids = (
        round(curve[i] + (2 * curve[i + 1] - curve[i] - curve[i + 2]) / 4) for i in range(0, 510, 2)
    )
    return (
        (*sigmoids, 2**16 - 1),  # The formula would end one lower.
        _sampled(math.exp, _SOFTMAX_STEP, -65535),
        _sampled(lambda x: 1 / _single(1 + x), 1 / 65535, 0),
    )


def _sampled(function: Callable[[float], float], scale: float, first: int) -> tuple[int, ...]:
    """513 entries for the 65536 steps from `first`, in the kernel's float32."""
    start, end = (_single(_single(scale) * each) for each in (first, first + 65535))
    step, unit = (end - start) / 512, _single(2 / 65535)
    gain = _single(2**16 / _single(_single(unit * 32767) + unit * 32768))

    def at(x: float) -> float:
        return _single(_single(function(x)) * gain)

    def nearest(value: float) -> int:
        return math.trunc(value + math.copysign(0.5, value))

    places = [_single(start + _single(index * step)) for index in range(513)]
    entries = [nearest(at(x)) for x in places]
    for index, x in enumerate(places[:-1]):
        chord = nearest(_single(at(places[index + 1]) + entries[index]) / 2)
        entries[index] -= nearest((chord - nearest(at(_single(x + step / 2)))) / 2)
    return tuple(map(_in_16_bits, entries))
