"""Fixed-point steps on Python integers and int64 tensors alike."""

import math
from typing import Any

import torch
from torch import Tensor

ONE = 2**31 - 1  # The nearest to it, with 31 fraction bits.


def split(ratio: float) -> tuple[int, int]:
    """The 31-bit multiplier and the exponent of LiteRT's `QuantizeMultiplier`."""
    fraction, exponent = math.frexp(ratio)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    if multiplier == 2**31:
        multiplier, exponent = 2**30, exponent + 1
    return (multiplier, exponent) if exponent >= -31 else (0, 0)


def shifted(value: Any, bits: Any) -> Any:
    """To the right, with ties up."""
    return (value + (1 << bits >> 1)) >> bits


def shifted_away(value: Any, bits: Any) -> Any:
    """To the right by at least one bit, with ties away from zero."""
    return shifted(value - (value < 0) * 1, bits)


def times(a: Any, b: Any) -> Any:
    """The product, where one of the two has 31 fraction bits."""
    return shifted(a * b, 31)


def fixed(value: float, fraction_bits: int = 31) -> int:
    return round(value * 2**fraction_bits)


def rescaled(value: Any, multiplier: int, exponent: int) -> Any:
    """Times a ratio that has been split, with two roundings."""
    product = times(value << max(exponent, 0), multiplier)
    return shifted_away(product, -exponent) if exponent < 0 else product


def clamped(value: Any, lowest: int, highest: int) -> Any:
    if isinstance(value, Tensor):
        return value.clamp(lowest, highest)
    return min(max(value, lowest), highest)


def bit_length(value: Any) -> Any:
    """For positive values."""
    if isinstance(value, Tensor):
        return (value.double().view(torch.int64) >> 52) - 1022  # Inductor fails on `frexp`.
    return value.bit_length()


def exponential(x: int, fraction_bits: int) -> int:
    """Of an integer that is at most 0. The result has 31 fraction bits."""
    if x == 0:
        return ONE

    # A polynomial around -1/8 serves the last quarter, and each higher bit is a known factor.
    quarter = 1 << fraction_bits - 2
    rest = x % quarter - quarter
    y = (rest << 31 - fraction_bits) + fixed(1 / 8)
    square = times(y, y)
    higher = times(shifted_away(times(square, square), 2) + times(square, y), fixed(1 / 3))
    centre = fixed(math.exp(-1 / 8))
    power = centre + times(centre, y + shifted_away(higher + square, 1))
    for bit in range(-2, 31 - fraction_bits):
        if (rest - x) >> fraction_bits + bit & 1:
            power = times(power, fixed(math.exp(-(2.0**bit))))
    return power


def inverse(fraction: Any) -> Any:
    """`1 / (1 + fraction)`, by three steps of Newton's method with 29 fraction bits."""
    half = shifted(fraction + ONE, 1)
    x = fixed(48 / 17, 29) + times(half, fixed(-32 / 17, 29))
    for _ in range(3):
        x = x + (times(x, fixed(1, 29) - times(half, x)) << 2)
    return clamped(x << 1, 0, ONE)
