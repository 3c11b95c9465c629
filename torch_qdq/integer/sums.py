"""Exact sums of products, from torch's float kernels. Its integer ones are few, and slow."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_qdq.integer.grid import Grid

_EXACT_IN_FLOAT32 = 2**24
_LONGEST_PACKED_SUM = 32768
_IS_ONEDNN_BUILT = torch.backends.mkldnn.is_available()


def largest_sum(grid: Grid, rows: Tensor) -> int:
    """A bound on every partial sum of a row of weights times steps of `grid`."""
    rising, falling = (each.clamp(min=0).sum(1) for each in (rows, -rows.int()))
    above, below = grid.highest - grid.zero_point, grid.zero_point - grid.lowest
    bounds = torch.cat([rising * above + falling * below, rising * below + falling * above])
    return int(bounds.max()) if len(bounds) else 0


def fits_packed_kernel(codes: Tensor, weight: Tensor) -> bool:
    """Whether `packed_linear`'s kernel gives a linear layer's sums."""
    are_bytes = codes.itemsize == weight.itemsize == 1
    return (
        are_bytes and codes.is_cpu and weight.dim() == 2 and weight.size(1) <= _LONGEST_PACKED_SUM
    )


def exact_sums(
    product: Callable[[Tensor, Tensor], Tensor],
    grid: Grid,
    codes: Tensor,
    other: Tensor,
    bound: int,
) -> Tensor:
    """`product` of the steps of `codes` and the integers of `other`. No sum passes `bound`."""
    # Elsewhere torch may pick Winograd or FFT, which round. Bytes are exact even in bfloat16.
    is_direct = codes.is_cpu and _IS_ONEDNN_BUILT and torch.backends.mkldnn.enabled
    if is_direct and bound <= _EXACT_IN_FLOAT32 and codes.itemsize == 1:
        return product(grid.steps_of(codes, torch.float32), other.float()).int()
    return product(grid.steps_of(codes, torch.float64), other.double()).round_().long()
