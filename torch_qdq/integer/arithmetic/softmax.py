"""LiteRT's int8 softmax: an exponential and a reciprocal in 32-bit fixed point."""

import math

import torch
from torch import Tensor

from torch_qdq.integer.arithmetic.fixed_point import fixed, shifted, shifted_away, split, times

_ONE = 2**31 - 1
_INPUT_BITS = 26  # The fraction bits of an exponent, which leaves it a range of 32.
_SUM_BITS = 12  # The integer bits of a sum of exponentials.

LEAST_SCALE = 2.0**-_INPUT_BITS


def softmax(codes: Tensor, scale: float, dim: int) -> Tensor:
    """The result's scale is 1/256, and its zero point -128."""
    distances = codes.amax(dim, keepdim=True).int() - codes
    powers = _exponentials(scale, codes.device)[distances]
    total = shifted(powers, _SUM_BITS).sum(dim, keepdim=True)
    length = torch.frexp(total.double()).exponent.long()
    inverse = _inverse((total << 32 >> length) - 2**31)
    steps = shifted(times(inverse, powers), length + _SUM_BITS - 9)
    return (steps - 128).clamp_(max=127).to(torch.int8)


def _exponentials(scale: float, device: torch.device) -> Tensor:
    """`exp(-distance * scale)` for each distance from the largest code."""
    multiplier, exponent = split(min(scale * 2**_INPUT_BITS, _ONE))
    distances = torch.arange(256, device=device)
    farthest = 31 << _INPUT_BITS >> exponent
    x = times(-distances.clamp(max=farthest) << exponent, multiplier)

    # A polynomial around -1/8 serves the last quarter, and each higher bit is a known factor.
    quarter = 1 << _INPUT_BITS - 2
    rest = x % quarter - quarter
    y = (rest << 31 - _INPUT_BITS) + fixed(1 / 8)
    square = times(y, y)
    higher = times(shifted_away(times(square, square), 2) + times(square, y), fixed(1 / 3))
    centre = fixed(math.exp(-1 / 8))
    powers = centre + times(centre, y + shifted_away(higher + square, 1))
    for bit in range(-2, 5):
        is_set = (rest - x) >> _INPUT_BITS + bit & 1 == 1
        powers = torch.where(is_set, times(powers, fixed(math.exp(-(2.0**bit)))), powers)
    return torch.where(x == 0, _ONE, powers) * (distances <= farthest)


def _inverse(fraction: Tensor) -> Tensor:
    """`1 / (1 + fraction)`, by three steps of Newton's method with 29 fraction bits."""
    half = shifted(fraction + _ONE, 1)
    x = fixed(48 / 17, 29) + times(half, fixed(-32 / 17, 29))
    for _ in range(3):
        x = x + (times(x, fixed(1, 29) - times(half, x)) << 2)
    return (x << 1).clamp_(max=_ONE)
