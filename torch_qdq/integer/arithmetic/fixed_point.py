"""Fixed-point steps on Python integers and int64 tensors alike."""

import math
from typing import Any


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
