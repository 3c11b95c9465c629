"""LiteRT's int8 softmax: an exponential and a reciprocal in 32-bit fixed point."""

import functools
import math

import torch
from torch import Tensor

from torch_qdq._compat import constant_when_compiled
from torch_qdq.integer.arithmetic.fixed_point import fixed, shifted, shifted_away, split, times

_ONE = 2**31 - 1
_INPUT_BITS = 26  # The fraction bits of an exponent, which leaves it a range of 32.
_SUM_BITS = 12  # The integer bits of a sum of exponentials.

LEAST_SCALE = 2.0**-_INPUT_BITS


def softmax(codes: Tensor, scale: float, dim: int) -> Tensor:
    """The result's scale is 1/256, and its zero point -128."""
    distances = codes.amax(dim, keepdim=True).int() - codes
    entries = _exponentials(*split(min(scale * 2**_INPUT_BITS, _ONE)))
    powers = torch.tensor(entries, device=codes.device)[distances]
    total = shifted(powers, _SUM_BITS).sum(dim, keepdim=True)
    length = (total.double().view(torch.int64) >> 52) - 1022  # Inductor fails on `frexp`.
    inverse = _inverse((total << 32 >> length) - 2**31)
    steps = shifted(times(inverse, powers), length + _SUM_BITS - 9)
    return (steps - 128).clamp_(max=127).to(torch.int8)


# Inductor would take minutes over this arithmetic on an `arange`.
@constant_when_compiled
def _exponentials(multiplier: int, exponent: int) -> tuple[int, ...]:
    """For each distance from the largest code."""
    return tuple(_exponential(distance, multiplier, exponent) for distance in range(256))


@functools.lru_cache(2**16)
def _exponential(distance: int, multiplier: int, exponent: int) -> int:
    """`exp(-distance * scale)`, with 31 fraction bits, for a scale that has been split."""
    if distance > 31 << _INPUT_BITS >> exponent:
        return 0
    x = times(-distance << exponent, multiplier)
    if x == 0:
        return _ONE

    # A polynomial around -1/8 serves the last quarter, and each higher bit is a known factor.
    quarter = 1 << _INPUT_BITS - 2
    rest = x % quarter - quarter
    y = (rest << 31 - _INPUT_BITS) + fixed(1 / 8)
    square = times(y, y)
    higher = times(shifted_away(times(square, square), 2) + times(square, y), fixed(1 / 3))
    centre = fixed(math.exp(-1 / 8))
    power = centre + times(centre, y + shifted_away(higher + square, 1))
    for bit in range(-2, 5):
        if (rest - x) >> _INPUT_BITS + bit & 1:
            power = times(power, fixed(math.exp(-(2.0**bit))))
    return power


def _inverse(fraction: Tensor) -> Tensor:
    """`1 / (1 + fraction)`, by three steps of Newton's method with 29 fraction bits."""
    half = shifted(fraction + _ONE, 1)
    x = fixed(48 / 17, 29) + times(half, fixed(-32 / 17, 29))
    for _ in range(3):
        x = x + (times(x, fixed(1, 29) - times(half, x)) << 2)
    return (x << 1).clamp_(max=_ONE)
