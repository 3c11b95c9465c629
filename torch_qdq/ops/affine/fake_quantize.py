"""Floats to the nearest values of an affine grid, with the gradients of QAT."""

from typing import Any

import torch
from torch import Tensor

from torch_qdq import _groups
from torch_qdq._float64 import back_to, for_float64
from torch_qdq._integration import (
    Derivative,
    Fusion,
    OnnxForm,
    OpDefinition,
    Per,
    register,
)
from torch_qdq._integration.definition import Arguments, Outputs
from torch_qdq._integration.inductor import Buffer, Element
from torch_qdq._integration.onnx.values import Value
from torch_qdq.ops.affine.dequantize import dequantize_in_onnx
from torch_qdq.ops.affine.quantize import quantize_in_onnx
from torch_qdq.ops.affine.shared import (
    CONVERTERS,
    PARAMETERS,
    fused_grid,
    is_exact_as_operator,
    valid_zero_point,
)
from torch_qdq.ops.arguments import (
    Integers,
    Reals,
    check_tensor,
)
from torch_qdq.ops.derivatives import Gradients, Tangent, derivative_of_backward
from torch_qdq.ops.onnx_options import HANDLES_NAN
from torch_qdq.ops.onnx_steps import working_type

_OPS = torch.ops.torch_qdq
_BACKWARD = _OPS._fake_quantize_affine_backward.default
_CODE_DTYPES = torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32


def fake_quantize_affine(
    input: Tensor,
    scale: Reals,
    zero_point: Integers | None = None,
    *,
    quant_min: int = -128,
    quant_max: int = 127,
    axis: int | None = None,
    block_size: int | None = None,
    round_mode: str = "HALF_TO_EVEN",
    reciprocal: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`quantize_affine` and then `dequantize_affine` in one pass, except that NaN stays NaN.

    The arguments are those of `quantize_affine`, and the codes may span up to int32. The
    gradient of `input` passes where the code needs no clamping. That of `scale` is the one of
    learned step size quantization, with no gradient scaling.
    """
    return call_affine(
        input,
        scale,
        zero_point,
        quant_min,
        quant_max,
        axis,
        block_size,
        round_mode,
        reciprocal,
        out=out,
    )


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    input_needs_grad, scale_needs_grad = ctx.needs_input_grad[:2]
    grad_input, grad_scale = call_backward(
        grad, *ctx.saved_tensors, *ctx.options.values(), scale_needs_grad
    )
    return grad_input if input_needs_grad else None, grad_scale if scale_needs_grad else None


def fake_quantized_tangent(
    options: Arguments, saved: Any, of_input: Tangent, of_scale: Tangent, *others: Tangent
) -> Tensor:
    input, scale, zero_point = saved
    tangent = torch.zeros_like(input)
    if of_input is not None:
        tangent, _ = _BACKWARD(
            of_input, input, scale, zero_point, **options, scale_needs_grad=False
        )
    if of_scale is None:
        return tangent

    x = for_float64(input)

    def for_each_element(parameter: Tensor) -> Tensor:
        return _groups.per_element(parameter, x, options["axis"], options["block_size"])

    # With a group for each element, the scale's gradient is the slope.
    _, slopes = _BACKWARD(
        torch.ones_like(x).flatten(),
        x.flatten(),
        for_each_element(scale).double(),
        None if zero_point is None else for_each_element(zero_point),
        **options | {"axis": 0, "block_size": None},
        scale_needs_grad=True,
    )
    terms = (slopes * for_each_element(of_scale)).view_as(x)
    return tangent + back_to(input.device, input.dtype, terms)


def _double_backward(ctx: Any, saved: Any, of_input: Tangent, of_scale: Tangent) -> Tensor:
    *values, scale_needs_grad = ctx.other_arguments
    options = dict(zip(_DEFINITION.option_defaults, values, strict=True))
    return fake_quantized_tangent(options, saved, of_input, of_scale if scale_needs_grad else None)


def _fake_backward(grad: Tensor, input: Tensor, scale: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    scale_needs_grad = args[-1]
    return torch.empty_like(input), scale.new_empty(scale.shape if scale_needs_grad else 0)


def _outputs_of_backward(arguments: Arguments) -> Outputs:
    return Per.ELEMENT, "scale" if arguments["scale_needs_grad"] else Per.NOTHING


def _fused(
    fusion: Fusion, input: Buffer, scale: Buffer, zero_point: Buffer, **options: Any
) -> Buffer:
    if input.get_dtype() != torch.float32:
        return None

    codes = options["quant_min"], options["quant_max"]

    def apply(x: Element, *grid: Element) -> Element:
        scale, inverse, _, lowest, highest = grid
        if zero_point is None:  # Constants cost no loads.
            lowest, highest = map(fusion.constant, codes)
        ir, zero = fusion.ops, fusion.constant(0)
        ratio = x * inverse if options["reciprocal"] else ir.truediv(x, scale)
        steps = fusion.roundings[options["round_mode"]](ratio)
        if options["reciprocal"]:  # An inverse that has overflowed can make NaN of a number.
            steps = ir.where(ir.eq(x, x), ir.where(ir.eq(steps, steps), steps, zero), x)
        # NaN passes the clamp. Adding zero takes the sign from -0.
        return (fusion.clamp(steps, lowest, highest) + zero) * scale

    grid = fused_grid(fusion, input, (scale, zero_point), codes, options)
    return grid and fusion.elementwise(apply, input, grid, options["axis"])


def fake_quantize_in_onnx(
    input: Value, scale: Value, zero_point: Value | None, **options: Any
) -> Value:
    dtype = next(
        each
        for each in _CODE_DTYPES
        if torch.iinfo(each).min <= options["quant_min"]
        and options["quant_max"] <= torch.iinfo(each).max
    )
    # Runtimes match a pair of operators by their having the same parameters.
    zero_point = (zero_point or input.constant(0, dtype)).cast(dtype)
    codes = quantize_in_onnx(input, scale, zero_point, dtype, **options)
    x = input.cast(working_type(input.dtype))
    grouping = {name: options[name] for name in ("axis", "block_size")}
    real = dequantize_in_onnx(codes, scale, zero_point, dtype=x.dtype, **grouping)
    if HANDLES_NAN.get() or not is_exact_as_operator(input, dtype, **options):
        real = x.is_nan().where(x, real)
    return real.cast(input.dtype)


_DEFINITION = OpDefinition(
    _OPS.fake_quantize_affine.default,
    converters={"input": check_tensor, **CONVERTERS},
    parameters=PARAMETERS,
    derivative=Derivative(_backward, lambda ctx, *args: fake_quantized_tangent(ctx.options, *args)),
    inductor=_fused,
    onnx=OnnxForm(fake_quantize_in_onnx, valid_parameters=valid_zero_point),
)
call_affine = register(_DEFINITION)
call_backward = register(
    OpDefinition(
        _BACKWARD,
        data=("grad", "input"),
        parameters=PARAMETERS,
        outputs=_outputs_of_backward,
        fake=_fake_backward,
        derivative=derivative_of_backward(_BACKWARD, _double_backward),
    )
)
