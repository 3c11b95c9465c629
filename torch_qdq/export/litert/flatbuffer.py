"""Turns a graph into the bytes of a .tflite file, with the schema of `ai-edge-litert`."""

from typing import Any

import numpy as np
import torch

from torch_qdq.export.litert.graph import Graph, Operator, Value
from torch_qdq.export.litert.versions import min_runtime_version, version_of

_SCHEMA_VERSION = 3
_ALIGNMENT = 16  # Of constants, which the kernels read in place.
_LAST_BYTE_CODE = 127  # Older runtimes read an op's code from one byte.
_RELEASE_BYTES = 16  # LiteRT's tools write another release over it in place.

# The tables of options whose names do not follow from their op's.
_OPTIONS = {
    "AVERAGE_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "BATCH_MATMUL": "BatchMatMul",
    **dict.fromkeys(["MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"], "Reducer"),
    **dict.fromkeys(["REDUCE_ANY", "REDUCE_ALL"], "Reducer"),
}
# The converter or Vela crashes on these without a table. The runtime would take the same values.
_IMPLIED: dict[str, dict[str, Any]] = {
    **{code: {"potScaleInt16": False} for code in ("ADD", "SUB")},
    **{code: {"fusedActivationFunction": "NONE"} for code in ("MUL", "DIV")},
    "RESIZE_NEAREST_NEIGHBOR": {"alignCorners": False},
}
_ENUMS = {
    "padding": "Padding",
    "fusedActivationFunction": "ActivationFunctionType",
    "quantizedBiasType": "TensorType",
    "outputType": "TensorType",
}


def serialized(graph: Graph) -> bytes:
    import flatbuffers

    indices = {value: index for index, value in enumerate(graph.values())}
    names = {value: name for name, value in (*graph.inputs.items(), *graph.outputs.items())}
    buffers: dict[bytes, int] = {b"": 0}
    codes: dict[tuple[str, int], int] = {}
    subgraph = _table(
        "SubGraph",
        name="main",
        tensors=[
            _tensor(each, names.get(each, f"{each.name}/{indices[each]}"), buffers)
            for each in indices
        ],
        inputs=[indices[each] for each in graph.inputs.values()],
        outputs=[indices[each] for each in graph.outputs.values()],
        operators=[_operator(each, indices, codes) for each in graph.operators],
    )
    if sum(map(len, buffers)) >= flatbuffers.Builder.MAX_BUFFER_SIZE:
        raise ValueError("model has over 2 GB of weights, which a flatbuffer cannot hold")

    def mapped(values: dict[str, Value]) -> list[Any]:
        return [_table("TensorMap", name=n, tensorIndex=indices[v]) for n, v in values.items()]

    ends = {"inputs": mapped(graph.inputs), "outputs": mapped(graph.outputs)}
    release = min_runtime_version(graph).encode().ljust(_RELEASE_BYTES, b"\0")
    model = _table(
        "Model",
        version=_SCHEMA_VERSION,
        description="torch_qdq",
        subgraphs=[subgraph],
        operatorCodes=[_operator_code(*each) for each in codes],
        buffers=[_AlignedBuffer(each) for each in (*buffers, release)],
        metadata=[_table("Metadata", name="min_runtime_version", buffer=len(buffers))],
        signatureDefs=[_table("SignatureDef", signatureKey="serving_default", **ends)],
    )
    builder = flatbuffers.Builder(sum(map(len, buffers)) + 1024)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _schema(name: str) -> Any:
    from ai_edge_litert import schema_py_generated

    return getattr(schema_py_generated, name)


def _table(kind: str, /, **fields: Any) -> Any:
    table = _schema(f"{kind}T")()
    assert fields.keys() <= vars(table).keys()
    vars(table).update(fields)
    return table


class _AlignedBuffer:
    def __init__(self, data: bytes) -> None:
        self.data = data

    def Pack(self, builder: Any) -> int:
        builder.Prep(_ALIGNMENT, len(self.data))
        array = np.frombuffer(self.data, np.uint8) if self.data else None
        return _table("Buffer", data=array).Pack(builder)


def _tensor(value: Value, name: str, buffers: dict[bytes, int]) -> Any:
    kind = "INT4" if value.is_int4 else str(value.dtype).removeprefix("torch.").upper()
    sizes = [-1 if axis in value.free_axes else size for axis, size in enumerate(value.shape)]
    return _table(
        "Tensor",
        name=name,
        shape=list(value.shape),
        shapeSignature=sizes if value.free_axes else None,
        hasRank=True,
        type=getattr(_schema("TensorType"), kind),
        buffer=buffers.setdefault(_bytes_of(value), len(buffers)),
        quantization=_quantization(value),
    )


def _bytes_of(value: Value) -> bytes:
    if value.data is None:
        return b""
    data = value.data.flatten()
    if value.is_int4:
        low, high = torch.nn.functional.pad(data, (0, len(data) % 2)).view(-1, 2).unbind(1)
        data = low & 15 | high << 4
    return data.numpy().tobytes()


def _quantization(value: Value) -> Any:
    if value.grid is not None:
        scales, zero_points = [value.grid.scale], [value.grid.zero_point]
    elif value.scales is not None:
        scales, zero_points = value.scales.tolist(), [0] * len(value.scales)
    elif value.dtype == torch.uint8:
        scales, zero_points = [1.0], [0]
    else:
        return None
    grid = {"scale": scales, "zeroPoint": zero_points, "quantizedDimension": value.scale_axis}
    return _table("QuantizationParameters", **grid)


def _operator(
    operator: Operator, indices: dict[Value, int], codes: dict[tuple[str, int], int]
) -> Any:
    table = _table(
        "Operator",
        opcodeIndex=codes.setdefault((operator.code, version_of(operator)), len(codes)),
        inputs=[indices[each] for each in operator.inputs],
        outputs=[indices[each] for each in operator.outputs],
    )
    if given := operator.options or _IMPLIED.get(operator.code):
        kind = _OPTIONS.get(operator.code, operator.code.title().replace("_", "")) + "Options"
        options = {
            name: getattr(_schema(_ENUMS[name]), each) if name in _ENUMS else each
            for name, each in given.items()
        }
        table.builtinOptions = _table(kind, **options)
        table.builtinOptionsType = getattr(_schema("BuiltinOptions"), kind)
    return table


def _operator_code(code: str, version: int) -> Any:
    number = getattr(_schema("BuiltinOperator"), code)
    numbers = {"builtinCode": number, "deprecatedBuiltinCode": min(number, _LAST_BYTE_CODE)}
    return _table("OperatorCode", version=version, **numbers)
