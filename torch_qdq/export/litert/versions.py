"""The version of each builtin that an operator needs. An older runtime then refuses the file."""

import torch

from torch_qdq.export.litert.graph import Operator

# For int8 and for int16.
_QUANTIZED = {
    "CONV_2D": (3, 4),
    "DEPTHWISE_CONV_2D": (3, 5),
    "TRANSPOSE_CONV": (3, 3),
    "FULLY_CONNECTED": (4, 7),
    "CAST": (3, 1),
    "GELU": (2, 2),
    "QUANTIZE": (2, 2),
    **dict.fromkeys(["SUB", "TRANSPOSE"], (2, 5)),
    **dict.fromkeys(["MUL", "GATHER", "MAXIMUM", "MINIMUM", "STRIDED_SLICE"], (2, 4)),
    **dict.fromkeys(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"], (2, 4)),
    **dict.fromkeys(["ADD", "BATCH_MATMUL", "CONCATENATION", "DEQUANTIZE", "MEAN"], (2, 3)),
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN"], (2, 3)),
    **dict.fromkeys(["LOGISTIC", "TANH", "SOFTMAX", "RELU", "RELU6", "PAD", "PADV2"], (2, 3)),
}
_INT4_WEIGHTS = {"CONV_2D": 7, "DEPTHWISE_CONV_2D": 7, "FULLY_CONNECTED": 10, "DEQUANTIZE": 6}
_FIVE_AXES = {"TRANSPOSE": 4, "STRIDED_SLICE": 4, "PAD": 4, "PADV2": 4, "SUB": 3, "DIV": 2}
_BOOLEANS = {"TRANSPOSE": 3, "GATHER": 3, "STRIDED_SLICE": 3}


def version_of(operator: Operator) -> int:
    code, inputs, options = operator.code, operator.inputs, operator.options
    x, output = inputs[2 if code == "TRANSPOSE_CONV" else 0], operator.output
    is_wide = x.dtype == torch.int16
    features = [
        (x.dtype == torch.int8 or is_wide, _QUANTIZED.get(code, (1, 1))[is_wide]),
        (x.dtype == torch.bool, _BOOLEANS.get(code, 1)),
        (len(output.shape) > 4, _FIVE_AXES.get(code, 1)),
        (any(each.is_int4 for each in inputs), _INT4_WEIGHTS.get(code, 1)),
        (code == "TRANSPOSE" and len(x.shape) > 5, 6),
        (code == "QUANTIZE" and output.dtype == torch.int16, 2),
        (code == "DEQUANTIZE" and x.scales is not None, 5),
        (code == "RESIZE_BILINEAR" and options["halfPixelCenters"], 3),
        (code == "CONV_2D" and x.shape[-1] != inputs[1].shape[-1], 6),
        (code == "DEPTHWISE_CONV_2D", 2),
        (code == "TRANSPOSE_CONV", 4 if "fusedActivationFunction" in options else 3),
        (code == "FULLY_CONNECTED", 13 if is_wide and inputs[-2:][0].is_int4 else 5),
        (code == "MUL" and _has_ratio_of_one_or_more(operator), 3),
    ]
    return max([1, *(version for is_used, version in features if is_used)])


def _has_ratio_of_one_or_more(product: Operator) -> bool:
    a, b, output = (each.grid for each in (*product.inputs, product.output))
    return bool(a and b and output and a.scale * b.scale >= output.scale)
