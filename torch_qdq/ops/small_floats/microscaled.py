"""Floats to the MX formats and NVFP4, in which each short block takes a scale from its values."""

from typing import Any

import torch
from torch import Tensor

from torch_qdq._checks import check_choice
from torch_qdq._integration import Derivative, OpDefinition, register
from torch_qdq._integration.definition import Arguments
from torch_qdq.ops.arguments import Reals, as_optional_reals, check_tensor
from torch_qdq.ops.derivatives import Gradients, Tangent, zeros_where_needed
from torch_qdq.ops.small_floats.formats import MICROSCALED_FORMATS
from torch_qdq.ops.small_floats.onnx import MICROSCALED_FORM


def fake_quantize_microscaled(
    input: Tensor,
    tensor_scale: Reals | None = None,
    *,
    format: str = "mxfp4",
    axis: int = -1,
    scale_rounding: str = "FLOOR",
    out: Tensor | None = None,
) -> Tensor:
    """Rounds each block of `input` to small floats that share a scale, as `format` stores them.

    A block's scale comes from its greatest finite magnitude. An infinity saturates, and NaN stays
    NaN. The gradient passes everywhere, and `tensor_scale` gets one of zero.

    Args:
        input: float16, bfloat16, float32 or float64. The result has the same dtype, but the
            arithmetic is in float32, to which float64 is rounded first.
        tensor_scale: Only for "nvfp4": one positive value that multiplies every block's scale.
            The usual choice is the tensor's greatest magnitude over 2688. None is 1.
        format: "mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2" and "mxfp4" have blocks
            of 32 and a power of two as their scale. "nvfp4" has blocks of 16 and an e4m3 scale.
        axis: The axis that blocks run along. The last block may be short.
        scale_rounding: How an MX format finds its power of two. "FLOOR" is the rule of the OCP
            specification, under which a block's largest values may saturate. "RCEIL" takes the
            least power under which none does.
        out: Where to write the result, which may be `input` itself.
    """
    return _call(input, tensor_scale, format, axis, scale_rounding, out=out)


def _block_size(arguments: Arguments) -> int:
    check_choice("format", arguments["format"], MICROSCALED_FORMATS)
    return MICROSCALED_FORMATS[arguments["format"]].block_size


def _save(ctx: Any, output: Tensor, input: Tensor, tensor_scale: Tensor | None) -> Gradients:
    # A tangent of the scale alone has to become zeros in the input's shape.
    return None if tensor_scale is None else input, tensor_scale


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    grad_input = grad if ctx.needs_input_grad[0] else None
    return grad_input, *zeros_where_needed(ctx, ctx.saved_tensors[1:], 1)


def _tangent(ctx: Any, saved: Any, of_input: Tangent, of_scale: Tangent) -> Tensor:
    return torch.zeros_like(saved[0]) if of_input is None else of_input.clone()


_call = register(
    OpDefinition(
        torch.ops.torch_qdq.fake_quantize_microscaled.default,
        converters={"input": check_tensor, "tensor_scale": as_optional_reals},
        implied_block_size=_block_size,
        observes_range=lambda arguments: True,
        derivative=Derivative(_backward, _tangent, _save),
        onnx=MICROSCALED_FORM,
    )
)
