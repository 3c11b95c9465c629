"""What a function of one element is like, as its values show."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Function = Callable[[Tensor], Tensor]

# Each is its input times a gate, which is shut from this far under zero.
GATED = {"silu": 6.25, "hardswish": 3.0}
_GELUS = "none", "tanh"
_POINTS = 257
# A change is negligible under both of these. The second holds if the output's range is narrowed.
_OF_A_STEP, _OF_ITS_SIDE = 0.25, 0.02


def form_of(function: Function) -> str | None:
    """Its name, if runtimes can make it of their integer ops. It may be written in any way."""
    sizes = torch.logspace(-2, 4, _POINTS, dtype=torch.float32, device="cpu")
    points = torch.cat([-sizes, sizes])
    try:
        values = function(points.clone()).flatten()
    except RuntimeError:  # It may need its own dtype or device.
        return None
    slope = float(values[0] / points[0])
    forms = {name: getattr(functional, name)(points) for name in (*GATED, "hardsigmoid")}
    shift, gain = (
        float(function(points.new_zeros(1))),
        float((values[-1] - values[_POINTS - 1]) / 2e4),
    )
    if (
        (values - (points * gain + shift))
        .abs()
        .le(1e-5 * ((points * gain).abs() + abs(shift)))
        .all()
    ):
        return "falling" if gain <= 0 else "affine" if shift else "scaling"
    if any(
        functional.gelu(points, approximate=a).allclose(values.float(), 1e-5, 1e-6) for a in _GELUS
    ):
        return "gelu"
    forms |= {"clamp": points.clamp(values[_POINTS - 1].float(), values[-1].float())}
    forms |= {"leaky_relu": functional.leaky_relu(points, slope)} if 0 < slope < 1 else {}
    return next((n for n, each in forms.items() if each.allclose(values.float(), 1e-5, 1e-6)), None)


def sampled(function: Function, reach: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Points across each channel's reach and the values there, both as `[points, channels]`."""
    # Denser towards zero, or one outlier would make them skip what the function does there.
    shares = torch.logspace(0, -4, _POINTS, dtype=torch.float32, device=reach.device)[:, None]
    points = torch.cat([-reach[0] * shares, torch.zeros_like(reach[:1]), reach[1] * shares.flip(0)])
    values = function(points.view(*points.shape, *[1] * (-1 - axis)).clone())
    return points, values.reshape(points.shape).float()


def without_flat_ends(function: Function, reach: Tensor, axis: int, num_bits: int) -> Tensor:
    """`reach` has how far each channel goes under and over zero. So has the result.

    Beyond that, the function changes too little for a grid of `num_bits` to show it.
    """
    points, values = sampled(function, reach, axis)
    if not values.isfinite().all():
        return reach
    step = (values.max().clamp(min=0) - values.min().clamp(max=0)) / 2**num_bits
    ends = []
    for sizes, from_end in (-points, values), (points.flip(0), values.flip(0)):
        changes = (from_end - from_end[0]).abs()
        negligible = (_OF_ITS_SIDE * changes[: _POINTS + 1].amax(0)).minimum(_OF_A_STEP * step)
        is_flat = (changes <= negligible).cumprod(0).bool()
        ends.append(sizes.where(is_flat, torch.inf).amin(0).clamp(min=0))
    return torch.stack(ends) if step > 0 else reach
