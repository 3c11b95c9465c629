"""The int16 softmax of long rows.

Micro's table of `exp` ends at -10, and gives all under that 2 of its 32,768 steps, a masked value
too. In a row of 1,024 those would take 6% from the others.
"""

from dataclasses import replace

import torch

from torch_qdq.integer.coded_graph import Codes
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.micro.circuit import Circuit, end_of, fixed_output, grid_of, wide_grid
from torch_qdq.integer.micro.norms import weighted_sum

_LEAST_LENGTH = 256  # Shorter rows lose under 1/64, which is not worth the ops.
# The gate opens over that stretch of distances from a row's greatest. The floor under such a ramp
# has the area that `exp` has there.
_SHUT, _RAMP = 11.7, 2.0


def leaks(x: Codes, length: int, output: Grid) -> bool:
    is_wide = torch.int16 in (x.grid.dtype, output.dtype)
    return is_wide and length >= _LEAST_LENGTH and 2 * end_of(x.grid) > _SHUT - _RAMP


def without_floor(add: Circuit, x: Codes, dim: int, length: int, output: Grid) -> Codes:
    """Shuts out what lies on the floor, and brings the sum of the rest back to 1."""
    x, steps = add.widened(x), fixed_output("softmax", torch.int16)
    distances = add.arithmetic("sub", x, add.peaks(x, dim), wide_grid(_SHUT))
    shares = add.kernel("aten.softmax.int", [distances], steps, {"dim": dim})
    gates = add.arithmetic("add", distances, _SHUT, replace(wide_grid(_RAMP), lowest=0))
    kept = add.arithmetic("mul", shares, gates, grid_of(torch.int16, _RAMP * steps.scale))
    sums = weighted_sum(add, add.swapped(kept, dim), length, 1, 2 * _RAMP)
    most_gain = (1.1 + 2 * length * steps.scale) / _RAMP
    roots = add.builtin("rsqrt", add.swapped(sums, dim), wide_grid(most_gain**0.5))
    gains = add.arithmetic("mul", roots, roots, wide_grid(most_gain))
    return add.arithmetic("mul", kept, gains, output)
