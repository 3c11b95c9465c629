"""What the affine ops' definitions share."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_qdq._integration import (
    Fusion,
    register_grid_op,
)
from torch_qdq._integration.definition import Arguments
from torch_qdq._integration.inductor import Buffer
from torch_qdq._integration.onnx.values import Value
from torch_qdq.ops.arguments import as_integers, as_reals

_OPS = torch.ops.torch_qdq
_BLOCKS_AND_16_BITS_SINCE = 21

PARAMETERS = "scale", "zero_point"
CONVERTERS: dict[str, Any] = {"scale": as_reals, "zero_point": as_integers}

register_grid_op(_OPS._affine_grid.default, fields=5)


def fused_grid(
    fusion: Fusion,
    input: Buffer,
    parameters: Sequence[Buffer],
    codes: tuple[int, int],
    options: Arguments,
) -> Sequence[Buffer] | None:
    """The scale, its inverse, the zero point and the fewest and most steps. None if not fusable."""
    groups = fusion.count_groups(input, parameters, options)
    if groups is None or not all(type(code) is int and abs(code) <= 2**23 for code in codes):
        return None
    return fusion.kernel(_OPS._affine_grid.default)(*parameters, groups, *codes)


def valid_zero_point(arguments: Arguments) -> dict[str, float]:
    return {"zero_point": arguments.get("quant_min") or min(0, arguments.get("quant_max") or 0)}


def has_operator(input: Value, codes: torch.dtype, block_size: int | None) -> bool:
    if block_size is not None and input.rank == 1:
        return False  # ONNX Runtime takes the scale of a single block for that of a tensor.
    is_old = block_size is None and codes.itemsize != 2
    return is_old or input.graph.opset_version >= _BLOCKS_AND_16_BITS_SINCE


def is_exact_as_operator(
    input: Value, codes: torch.dtype, *, round_mode: str, reciprocal: bool, **options: Any
) -> bool:
    return (
        (round_mode, reciprocal) == ("HALF_TO_EVEN", False)
        and input.dtype != torch.float64
        and codes != torch.int32
        and has_operator(input, codes, options["block_size"])
    )


def linear_operator(
    op_type: str,
    input: Value,
    parameters: list[Value],
    dtype: torch.dtype,
    axis: int | None,
    block_size: int | None,
) -> Value:
    """Unlike ours, these operators need the scale and the zero point in the same shape."""
    per_group = next((each for each in parameters if each.rank > 0), None)
    attributes = {}
    if axis is None or per_group is None:
        parameters = [each.reshape([]) if each.rank else each for each in parameters]
    else:
        parameters = [
            each if each.rank else each.node("Expand", per_group.sizes(), shape=per_group.shape)
            for each in parameters
        ]
        attributes = {"axis": axis % input.rank} | (
            {"block_size": block_size} if block_size else {}
        )
    return input.node(op_type, *parameters, dtype=dtype, shape=input.shape, **attributes)
