"""The version of each builtin that an operator needs. An older runtime then refuses the file.

Delegates refuse versions too, so none is higher than the operator's features ask for.
"""

import torch

from torch_qdq.export.litert.graph import Graph, Operator


def _versions(text: str) -> dict[str, int]:
    return {code: int(version) for code, version in (each.split(":") for each in text.split())}


# For int8 and for int16 codes.
_QUANTIZED = {
    code: versions
    for versions, codes in {
        (1, 2): "LEAKY_RELU",
        (2, 1): "ARG_MAX ARG_MIN GELU LOG_SOFTMAX STRIDED_SLICE SUM",
        (2, 2): "EXP LOG REDUCE_PROD SQRT TRANSPOSE_CONV",
        (2, 3): "ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION DEQUANTIZE LOGISTIC "
        "MAX_POOL_2D MEAN PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RELU6 RSQRT SOFTMAX TANH",
        (2, 4): "GATHER MAXIMUM MINIMUM MUL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE",
        (2, 5): "SUB TRANSPOSE",
        (3, 4): "CONV_2D",
        (3, 5): "DEPTHWISE_CONV_2D",
        (4, 7): "FULLY_CONNECTED",
    }.items()
    for code in codes.split()
}
_OTHER_TYPES = {
    torch.float32: _versions("FLOOR_DIV:2"),
    torch.bool: _versions("GATHER:3 PAD:5 PADV2:5 STRIDED_SLICE:3 TRANSPOSE:3"),
    torch.int64: _versions("ADD:4 MUL:5 SUB:4"),
}
_INT4_WEIGHTS = _versions("CONV_2D:7 DEPTHWISE_CONV_2D:7 DEQUANTIZE:6 FULLY_CONNECTED:10")
_BIAS_TYPE = _versions("CONV_2D:8 FULLY_CONNECTED:11 TRANSPOSE_CONV:5")
_FIVE_AXES = _versions("PAD:4 PADV2:4 SLICE:5 STRIDED_SLICE:4 TRANSPOSE:4")
_FIVE_BROADCAST_AXES = _versions("DIV:2 MAXIMUM:3 MINIMUM:3 SUB:3")

_FIRST_WITH_INT8 = "1.14.0"
# The versions above that each later release brought.
_RELEASES = {
    "1.15.0": "DEQUANTIZE:3 GATHER:3 HARD_SWISH:1 MUL:3 QUANTIZE:2 SUM:2 TRANSPOSE:3",
    "2.0.0": "FULLY_CONNECTED:5",
    "2.1.0": "FULLY_CONNECTED:6 RELU:2 STRIDED_SLICE:3",
    "2.2.0": "RESIZE_BILINEAR:3 SELECT_V2:1 STRIDED_SLICE:4 TRANSPOSE_CONV:2",
    "2.3.0": "AVERAGE_POOL_2D:3 BATCH_MATMUL:1 CONCATENATION:3 CONV_2D:4 DEPTHWISE_CONV_2D:5 DIV:2 "
    "FULLY_CONNECTED:7 LEAKY_RELU:2 LOGISTIC:3 MAXIMUM:3 MAX_POOL_2D:3 MINIMUM:3 MUL:4 PACK:3 "
    "RESIZE_NEAREST_NEIGHBOR:3 SOFTMAX:3 SUB:3 TANH:3 TRANSPOSE:4 TRANSPOSE_CONV:3",
    "2.4.0": "ABS:2 ADD:3 BATCH_MATMUL:3 CUMSUM:1 GATHER:4 MEAN:3 PAD:3 PADV2:3 "
    "RESIZE_NEAREST_NEIGHBOR:4 SLICE:4 SUB:4 TRANSPOSE:5",
    "2.5.0": "ABS:3 REDUCE_MAX:3 REDUCE_MIN:3 RELU:3 RELU6:3 RESIZE_BILINEAR:4 RSQRT:2 SLICE:5",
    "2.6.0": "ADD:4 MUL:5 PAD:4 PADV2:4 REDUCE_ALL:1 REDUCE_PROD:2",
    "2.7.0": "DEQUANTIZE:5",
    "2.8.0": "CAST:3",
    "2.9.0": "CONV_2D:6 GELU:1",
    "2.10.0": "ATAN2:1",
    "2.11.0": "CONV_2D:7 DEPTHWISE_CONV_2D:7 FULLY_CONNECTED:10 SIGN:1",
    "2.12.0": "EXP:2 TRANSPOSE:6",
    "2.13.0": "GATHER:6 TRANSPOSE_CONV:4",
    "2.15.0": "CONV_2D:8 FULLY_CONNECTED:11 LOG:2 RSQRT:3 TRANSPOSE_CONV:5",
    "2.18.0": "DEQUANTIZE:6 FULLY_CONNECTED:13",
    "2.20.0": "PAD:5 PADV2:5",
    "2.21.0": "SQRT:2",
}


def version_of(operator: Operator) -> int:
    code, inputs, option = operator.code, operator.inputs, operator.options.get
    x, output = inputs[2 if code == "TRANSPOSE_CONV" else 0], operator.output
    is_wide, has_int4 = x.dtype == torch.int16, any(each.is_int4 for each in inputs)
    is_broadcast = any(each.shape != output.shape for each in inputs)
    features = [
        (True, _OTHER_TYPES.get(x.dtype, {}).get(code, 1)),
        (x.dtype == torch.int8 or is_wide, _QUANTIZED.get(code, (1, 1))[is_wide]),
        (has_int4, _INT4_WEIGHTS.get(code, 1)),
        (is_wide and option("quantizedBiasType"), _BIAS_TYPE.get(code, 1)),
        (len(x.shape) > 4, _FIVE_AXES.get(code, 1)),
        (len(output.shape) > 4 and is_broadcast, _FIVE_BROADCAST_AXES.get(code, 1)),
        (code == "CAST" and torch.int8 in (x.dtype, output.dtype), 3),
        (code == "CONV_2D" and x.shape[-1] != inputs[1].shape[-1], 6),
        (code == "DEPTHWISE_CONV_2D" and _is_dilated(operator), 2),
        (code == "DEQUANTIZE" and x.scales is not None and len(x.scales) > 1, 5),
        (code == "FULLY_CONNECTED" and option("keepNumDims"), 5),
        (code == "FULLY_CONNECTED" and len(inputs) == 2, 6),
        (code == "FULLY_CONNECTED" and is_wide and has_int4, 13),
        (code == "GATHER" and inputs[1].dtype == torch.int16, 6),
        (code == "MUL" and _has_ratio_of_one_or_more(operator), 3),
        (code == "QUANTIZE" and output.dtype == torch.int16, 2),
        (code == "RESIZE_NEAREST_NEIGHBOR" and option("alignCorners"), 3),
        (code.startswith("RESIZE") and option("halfPixelCenters"), 3),
        (code == "TRANSPOSE" and len(x.shape) > 5, 6),
        (code == "TRANSPOSE_CONV" and len(inputs) == 4, 3),
        (code == "TRANSPOSE_CONV" and option("fusedActivationFunction"), 4),
    ]
    return max(version for is_used, version in features if is_used)


def min_runtime_version(graph: Graph) -> str:
    """The first release, by TensorFlow's numbers, that has all the operators."""
    used = {(each.code, version_of(each)) for each in graph.operators}
    for release in reversed(_RELEASES):
        new = _versions(_RELEASES[release])
        if any(code in new and version >= new[code] for code, version in used):
            return release
    return _FIRST_WITH_INT8


def _is_dilated(convolution: Operator) -> bool:
    return any(convolution.options.get(f"dilation{axis}Factor", 1) > 1 for axis in "HW")


def _has_ratio_of_one_or_more(product: Operator) -> bool:
    a, b, output = (each.grid for each in (*product.inputs, product.output))
    return bool(a and b and output and a.scale * b.scale >= output.scale)
