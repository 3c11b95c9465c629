"""Forward-mode derivatives. A tangent of None is zero.

They also give the second derivatives: a straight-through gradient is linear in `grad` and flat
in all else, so its own gradient is the op's tangent.
"""

from typing import Any

import torch
from torch import Tensor

from torch_qdq.ops.groups import spread
from torch_qdq.ops.library import ops


def of_fake_quantize_affine(
    tangents: tuple[Tensor | None, Tensor | None],
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    backward, (of_input, of_scale) = ops._fake_quantize_affine_backward.default, tangents
    tangent = torch.zeros_like(input)
    if of_input is not None:
        tangent, _ = backward(of_input, input, scale, zero_point, **options, scale_needs_grad=False)
    if of_scale is None:
        return tangent

    def for_each_element(parameter: Tensor) -> Tensor:
        values = spread(parameter.to(input.device), input, options["axis"], options["block_size"])
        return values.expand_as(input).flatten()

    # With a group for each element, the scale's gradient is the slope.
    _, slopes = backward(
        torch.ones_like(input).flatten(),
        input.flatten(),
        for_each_element(scale).double(),
        None if zero_point is None else for_each_element(zero_point),
        **options | {"axis": 0, "block_size": None},
        scale_needs_grad=True,
    )
    return tangent + (slopes * for_each_element(of_scale)).view_as(input).to(input.dtype)


def of_dequantize_affine(
    tangents: tuple[Tensor | None, Tensor | None],
    input: Tensor,
    zero_point: Tensor | None,
    axis: int | None,
    block_size: int | None,
    dtype: torch.dtype,
) -> Tensor:
    of_input, of_scale = tangents
    if input.is_floating_point() and of_input is not None:
        return of_input.to(dtype, copy=True)
    if input.is_floating_point() or of_scale is None:  # float16 is only converted.
        return torch.zeros_like(input, dtype=dtype)
    steps = ops.dequantize_affine.default(
        input, torch.ones(()), zero_point, axis=axis, block_size=block_size, dtype=torch.float64
    )
    return (steps * spread(of_scale.to(input.device), input, axis, block_size)).to(dtype)
