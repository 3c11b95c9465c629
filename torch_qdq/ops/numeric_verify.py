"""LiteRT's NumericVerify."""

from typing import Any

import torch
from torch import Tensor

from torch_qdq._integration import (
    Derivative,
    OnnxForm,
    OpDefinition,
    register,
)
from torch_qdq._integration.definition import Arguments
from torch_qdq._integration.onnx.values import Value
from torch_qdq.ops.affine.dequantize import (
    dequantize_in_onnx,
    dequantized_gradients,
    dequantized_tangent,
    fake_floats,
)
from torch_qdq.ops.affine.shared import (
    PARAMETERS,
)
from torch_qdq.ops.arguments import (
    Data,
    Integers,
    Reals,
    as_data,
    as_integers,
    as_optional_reals,
)
from torch_qdq.ops.derivatives import Gradients, Tangent


def numeric_verify(
    input: Data,
    reference: Data,
    scale: Reals = 1.0,
    zero_point: Integers | None = 0,
    *,
    tolerance: float = 5.0,
    debug_mode: bool = False,
    axis: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `dequantize_affine(input) - reference` in float32, and raises if it is too large.

    The check runs even if the result is unused, also in a compiled graph.

    Args:
        input: uint8, int8, uint16, int16 or int32 codes, or float16 values.
        reference: Floats of the same shape. Either may be a NumPy array.
        scale: The codes' scale. For float16 input it sets only the limit.
        zero_point: The codes' zero point.
        tolerance: The largest difference allowed, in steps of `scale`.
        debug_mode: Returns the differences without checking them.
        axis: Gives each index along this axis its own parameters. None is per tensor.
        out: Where to write the differences.

    Raises:
        RuntimeError: "Mismatch ...", if a difference is past the limit or is NaN.
    """
    return _call(input, reference, scale, zero_point, tolerance, debug_mode, axis, out=out)


def _save(
    ctx: Any, output: Tensor, input: Tensor, reference: Tensor, *parameters: Tensor | None
) -> Gradients:
    return input, *parameters


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    grad_input, grad_scale = dequantized_gradients(ctx, grad, *ctx.saved_tensors, scale_position=2)
    return grad_input, -grad if ctx.needs_input_grad[1] else None, grad_scale


def _tangent(ctx: Any, saved: Any, *given: Tangent) -> Tensor:
    of_input, of_reference, of_scale, _ = given
    tangent = dequantized_tangent(
        (of_input, of_scale), saved[0], saved[2], ctx.options["axis"], None, torch.float32
    )
    return tangent if of_reference is None else tangent - of_reference.float()


def _in_onnx(
    input: Value,
    reference: Value,
    scale: Value | None,
    zero_point: Value | None,
    *,
    tolerance: float,
    debug_mode: bool,
    axis: int | None,
) -> Value:
    scale = scale or input.constant(1, torch.float32)
    real = dequantize_in_onnx(
        input, scale, zero_point, axis=axis, block_size=None, dtype=torch.float32
    )
    return real - reference.cast(torch.float32)


def _onnx_refusal(arguments: Arguments) -> str | None:
    if arguments.get("debug_mode"):
        return None
    return (
        "numeric_verify with debug_mode=False cannot be exported, as ONNX has no way to raise. "
        "Pass debug_mode=True to export the differences."
    )


_call = register(
    OpDefinition(
        torch.ops.torch_qdq.numeric_verify.default,
        converters={
            "input": as_data,
            "reference": as_data,
            "scale": as_optional_reals,
            "zero_point": as_integers,
        },
        data=("input", "reference"),
        parameters=PARAMETERS,
        fake=fake_floats,
        derivative=Derivative(_backward, _tangent, _save),
        onnx=OnnxForm(_in_onnx, _onnx_refusal),
        has_side_effect=True,
    )
)
