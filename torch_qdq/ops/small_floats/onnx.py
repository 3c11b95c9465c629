"""FP8 as ONNX's QuantizeLinear and DequantizeLinear. The other formats are refused."""

from typing import NoReturn

import torch

from torch_qdq._compat import requested_onnx_opset
from torch_qdq._integration import OnnxForm
from torch_qdq._integration.definition import Arguments
from torch_qdq._integration.onnx.values import Value
from torch_qdq.ops.affine.shared import has_operator, linear_operator
from torch_qdq.ops.onnx_steps import observed_range, spread
from torch_qdq.ops.small_floats.formats import FLOAT_FORMATS
from torch_qdq.ops.small_floats.scales import LEAST_SCALE

FLOAT8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
FLOAT8_SINCE_OPSET = 19


def observed_scale_in_onnx(
    x: Value, format: str, axis: int | None, block_size: int | None
) -> Value:
    """`observed_scale` of each group of a float32 tensor."""
    lo, hi = observed_range(x, axis, block_size)
    return (abs(lo).node("Max", hi) / FLOAT_FORMATS[format].top).node("Max", LEAST_SCALE)


def _round_trip(
    x: Value, scale: Value, codes: torch.dtype, axis: int | None, block_size: int | None
) -> Value:
    # Before opset 21, only a zero point can name the codes' type. Expand takes no float8.
    zero = x.constant(0, x.dtype)
    if axis is not None and scale.rank:
        zero = zero.node("Expand", scale.sizes(), shape=scale.shape)
    parameters = [scale, zero.cast(codes)]
    # ONNX Runtime takes the codes for bytes, and would drop a Relu that it sees before them.
    x = x.node("Max", -torch.inf)
    quantized = linear_operator("QuantizeLinear", x, parameters, codes, axis, block_size)
    return linear_operator("DequantizeLinear", quantized, parameters, x.dtype, axis, block_size)


def _in_onnx(
    input: Value, scale: Value | None, *, format: str, axis: int | None, block_size: int | None
) -> Value:
    if refusal := _too_old(format, input.graph.opset_version):  # That of a translation table.
        raise NotImplementedError(refusal)
    x, codes = input.cast(torch.float32), FLOAT8_DTYPES[format]
    scale = scale.cast(x.dtype) if scale else observed_scale_in_onnx(x, format, axis, block_size)
    if has_operator(x, codes, block_size):
        return _round_trip(x, scale, codes, axis, block_size).cast(input.dtype)
    scale, one = spread(scale, x, axis, block_size), x.constant(1, x.dtype)
    return (_round_trip(x / scale, one, codes, None, None) * scale).cast(input.dtype)


def _too_old(format: str, opset: int | None) -> str | None:
    if opset is None or opset >= FLOAT8_SINCE_OPSET:
        return None
    return f"format {format!r} needs an opset_version of {FLOAT8_SINCE_OPSET} or more, not {opset}"


def _no_form(format: str) -> str:
    return (
        f"format {format!r} cannot be exported to ONNX. Only 'e4m3' and 'e5m2' of "
        "fake_quantize_float can"
    )


def _float_refusal(arguments: Arguments) -> str | None:
    format = arguments["format"]
    if format in FLOAT8_DTYPES:
        return _too_old(format, requested_onnx_opset())
    return _no_form(format) if format in FLOAT_FORMATS else None  # The op refuses any other.


def _never_translated(**arguments: object) -> NoReturn:
    raise AssertionError("the refusal comes first")


FLOAT_FORM = OnnxForm(_in_onnx, _float_refusal)
MICROSCALED_FORM = OnnxForm(_never_translated, lambda arguments: _no_form(arguments["format"]))
