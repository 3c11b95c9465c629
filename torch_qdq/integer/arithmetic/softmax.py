"""LiteRT's int8 softmax: an exponential and a reciprocal in 32-bit fixed point."""

import functools

import torch
from torch import Tensor

from torch_qdq._compat import constant_when_compiled
from torch_qdq.integer.arithmetic.fixed_point import (
    ONE,
    bit_length,
    exponential,
    inverse,
    shifted,
    split,
    times,
)

_INPUT_BITS = 26  # The fraction bits of an exponent, which leaves it a range of 32.
_SUM_BITS = 12  # The integer bits of a sum of exponentials.

LEAST_SCALE = 2.0**-_INPUT_BITS


def softmax(codes: Tensor, scale: float, dim: int) -> Tensor:
    """The result's scale is 1/256, and its zero point -128."""
    distances = codes.amax(dim, keepdim=True).int() - codes
    entries = _exponentials(*split(min(scale * 2**_INPUT_BITS, ONE)))
    powers = torch.tensor(entries, device=codes.device)[distances]
    total = shifted(powers, _SUM_BITS).sum(dim, keepdim=True)
    length = bit_length(total)
    share = inverse((total << 32 >> length) - 2**31)
    steps = shifted(times(share, powers), length + _SUM_BITS - 9)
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
    return exponential(times(-distance << exponent, multiplier), _INPUT_BITS)
