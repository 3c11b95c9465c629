"""One operator for each builtin, type and feature that a file can have, by name."""

from dataclasses import replace

import torch

from litert_support import schema
from torch_qdq.export.litert.flatbuffer import serialized
from torch_qdq.export.litert.graph import Graph, Operator, Value
from torch_qdq.integer.grid import Grid

FLOAT, INT8, INT16, INT32, INT64 = torch.float32, torch.int8, torch.int16, torch.int32, torch.int64
CODES = [FLOAT, INT8, INT16]
NUMBERS = [*CODES, INT32, INT64]
ALL = [*NUMBERS, torch.uint8, torch.bool]
IMAGE = 1, 1, 1, 2
STRIDES = {"padding": "VALID", "strideH": 1, "strideW": 1}


def value(dtype, shape=IMAGE, scale=2**-7):
    has_grid = dtype in (INT8, INT16)
    return Value(shape, dtype, grid=Grid(scale, 0, -128, 127, dtype) if has_grid else None)


def constant(data, dtype=INT32):
    data = torch.tensor(data, dtype=dtype)
    return Value(tuple(data.shape), dtype, data=data)


def weight(dtype, shape, axis=0, is_int4=False):
    scales = None if dtype == FLOAT else torch.arange(1.0, shape[axis] + 1)
    return Value(shape, dtype, "", torch.ones(shape, dtype=dtype), None, scales, axis, is_int4)


def _elementwise():
    on_codes = "ABS EXP GELU HARD_SWISH LEAKY_RELU LOG LOGISTIC RELU RELU6 RSQRT SQRT TANH"
    for code in on_codes.split():
        options = {"LEAKY_RELU": {"alpha": 0.1}, "GELU": {"approximate": False}}.get(code, {})
        for dtype in CODES:
            yield "", code, [value(dtype)], value(dtype), options
    for code in ["CEIL", "COS", "FLOOR", "LOG_SOFTMAX", "NEG", "ROUND", "SIGN", "SIN"]:
        yield "", code, [value(FLOAT)], value(FLOAT), {}
    yield "", "LOGICAL_NOT", [value(torch.bool)], value(torch.bool), {}
    for codes, dtypes in {
        "ADD MAXIMUM MINIMUM MUL SUB": NUMBERS,
        "ATAN2 DIV": [FLOAT],
        "FLOOR_DIV POW": [FLOAT, INT32],
        "EQUAL FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL": [FLOAT, INT32, INT64],
        "LOGICAL_AND LOGICAL_OR": [torch.bool],
    }.items():
        for code in codes.split():
            compares = any(word in code for word in ("EQUAL", "GREATER", "LESS"))
            for dtype in dtypes:
                output = value(torch.bool if compares else dtype)
                yield "", code, [value(dtype), value(dtype)], output, {}
    for code in ["DIV", "MAXIMUM", "MINIMUM", "SUB"]:
        five = value(FLOAT, (1, *IMAGE))
        yield "5d", code, [five, replace(five)], replace(five), {}
        yield "5d broadcast", code, [value(FLOAT, (1,) * 5), five], replace(five), {}
    yield "coarse", "MUL", [value(INT8, scale=1.0), value(INT8)], value(INT8), {}


def _conversions():
    for dtype in ALL:
        for other in ALL:
            name = str(other).replace("torch.", "to ")
            if other != dtype:
                yield name, "CAST", [Value(IMAGE, dtype)], Value(IMAGE, other), {}
            if dtype in (*CODES, torch.uint8) and other in (INT8, INT16):
                yield name, "QUANTIZE", [value(dtype)], value(other, scale=0.5), {}
    for dtype in INT8, INT16, torch.uint8:
        yield "", "DEQUANTIZE", [value(dtype)], value(FLOAT), {}
    for name, rows, is_int4 in ("row", 1, False), ("rows", 2, False), ("int4", 2, True):
        yield name, "DEQUANTIZE", [weight(INT8, (rows, 2), 0, is_int4)], value(FLOAT, (rows, 2)), {}


def _moves():
    for dtype, rank in [*((each, 4) for each in ALL), (FLOAT, 5), (INT16, 5), (INT8, 6)]:
        # The converter drops an operator that changes nothing.
        x, one = value(dtype, (2,) * rank), value(dtype, (1,) * rank)
        zeros, ones, sides = constant([0] * rank), constant([1] * rank), constant([[0, 1]] * rank)
        for code, inputs, output in [
            ("GATHER", [x, constant([1, 0])], x),
            ("PAD", [one, sides], x),
            ("PADV2", [one, sides, value(dtype, ())], x),
            ("RESHAPE", [one, constant([1])], value(dtype, (1,))),
            ("SELECT_V2", [value(torch.bool, x.shape), x, one], x),
            ("SLICE", [x, zeros, ones], one),
            ("STRIDED_SLICE", [x, zeros, ones, ones], one),
            ("TRANSPOSE", [x, constant(range(rank)[::-1])], x),
        ]:
            options = {"GATHER": {"axis": 0}, "STRIDED_SLICE": {"beginMask": 0}}.get(code, {})
            if rank < 6 or code == "TRANSPOSE":
                yield f"{rank}d" * (rank > 4), code, inputs, replace(output), options
    for dtype in ALL:
        pair = [value(dtype), value(dtype)]
        yield "", "CONCATENATION", pair, value(dtype, (2, 1, 1, 2)), {"axis": 0}
    for dtype in [*CODES, INT32]:
        pair = [value(dtype, (1,)), value(dtype, (1,))]
        yield "", "PACK", pair, value(dtype, (2, 1)), {"valuesCount": 2}
    yield "by int16", "GATHER", [value(FLOAT), constant([0], INT16)], value(FLOAT), {"axis": 0}
    for code in "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR":
        for dtype in CODES:
            for name in "", "alignCorners", "halfPixelCenters":
                options = {name or "alignCorners": bool(name)}
                yield name, code, [value(dtype), constant([1, 1])], value(dtype), options


def _reductions():
    axis, kept = constant([0]), {"keepDims": True}
    for codes, dtypes in {
        "REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM": NUMBERS,
        "MEAN": CODES,
        "REDUCE_ALL REDUCE_ANY": [torch.bool],
    }.items():
        for code in codes.split():
            for dtype in dtypes:
                yield "", code, [value(dtype), axis], value(dtype), kept
    for code in "ARG_MAX", "ARG_MIN":
        for dtype in FLOAT, INT8, INT16, INT32:
            yield "", code, [value(dtype), axis], value(INT64, IMAGE[1:]), {"outputType": "INT64"}
    for dtype in FLOAT, INT32, INT64:
        yield "", "CUMSUM", [value(dtype), constant(0)], value(dtype), {}
        yield "", "TOPK_V2", [value(dtype), constant(2)], value(dtype), {}, value(INT32)
    window = {**STRIDES, "filterHeight": 1, "filterWidth": 1}
    for dtype in CODES:
        yield "", "SOFTMAX", [value(dtype)], value(dtype), {"beta": 1.0}
        for code in "AVERAGE_POOL_2D", "MAX_POOL_2D":
            yield "", code, [value(dtype)], value(dtype), window


def _products():
    for dtype in CODES:
        square = value(dtype, (2, 2))
        yield "", "BATCH_MATMUL", [value(dtype), square], value(dtype), {}
        stored, sums = {FLOAT: (FLOAT, FLOAT), INT8: (INT8, INT32), INT16: (INT8, INT64)}[dtype]
        typed = {"quantizedBiasType": "INT64"} if dtype == INT16 else {}
        dilated, relu = {"dilationHFactor": 2}, {"fusedActivationFunction": "RELU"}
        for code, shape, options, variants in [
            ("CONV_2D", (2, 1, 1, 2), STRIDES | typed, {"int4": {}, "grouped": {}}),
            ("DEPTHWISE_CONV_2D", IMAGE, STRIDES, {"int4": {}, "dilated": dilated}),
            ("FULLY_CONNECTED", (2, 2), {"keepNumDims": True} | typed, {"int4": {}, "no bias": {}}),
            ("TRANSPOSE_CONV", (2, 1, 1, 2), STRIDES | typed, {"no bias": {}, "relu": relu}),
        ]:
            for name, more in ({"": {}} | variants).items():
                x = value(dtype, (1, 1, 1, 4) if name == "grouped" else IMAGE)
                w = weight(stored, shape, 3 * (shape == IMAGE), name == "int4")
                inputs = [constant(IMAGE), w, x] if code == "TRANSPOSE_CONV" else [x, w]
                inputs += [weight(sums, (2,))] * (name != "no bias")
                if (name, dtype) != ("int4", FLOAT):
                    yield name, code, inputs, value(dtype), options | more


def _named(name, code, inputs, *rest):
    dtype = str(inputs[2 if code == "TRANSPOSE_CONV" else 0].dtype).removeprefix("torch.")
    return f"{code} {dtype} {name}".strip(), Operator(code, inputs, *rest)


OPERATORS = dict(
    _named(*each)
    for family in (_elementwise, _conversions, _moves, _reductions, _products)
    for each in family()
)


def file_of(*operators):
    inputs = dict.fromkeys(x for each in operators for x in each.inputs if x.data is None)
    outputs = [y for each in operators for y in each.outputs]
    ends = [{f"{k}{i}": v for i, v in enumerate(vs)} for k, vs in (("x", inputs), ("y", outputs))]
    return serialized(Graph(*ends, list(operators)))


def versions_in(file):
    """Those of its builtins, and the release that it asks for."""
    model = schema.ModelT.InitFromPackedBuf(file)
    [index] = (each.buffer for each in model.metadata if each.name == b"min_runtime_version")
    release = bytes(model.buffers[index].data).rstrip(b"\0").decode()
    return [each.version for each in model.operatorCodes], release
