"""Translates raw ops when the exporter converts a graph, with onnxscript."""

from collections.abc import Callable, Sequence
from typing import Any

import onnxscript
import torch
from onnxscript import ir

from torch_qdq.ops.calls import by_name
from torch_qdq.ops.library import ops
from torch_qdq.ops.onnx.translate import TRANSLATIONS, translate
from torch_qdq.ops.onnx.values import ONNX_DTYPES, Shape, Value

_TORCH_DTYPES = {number: dtype for dtype, number in ONNX_DTYPES.items()}


class _ScriptGraph:
    def __init__(self, opset_version: int) -> None:
        self.opset_version = opset_version
        self.opset = getattr(onnxscript, f"opset{opset_version}")

    def constant(self, values: Any, dtype: torch.dtype) -> Any:
        return self.opset.Constant(value=ir.tensor(torch.tensor(values, dtype=dtype).numpy()))

    def node(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: dict[str, Any],
        dtype: torch.dtype,
        shape: Shape,
    ) -> Any:
        output = getattr(self.opset, op_type)(*inputs, **attributes)
        output.dtype = ir.DataType(ONNX_DTYPES[dtype])
        return output


def _translator(op: torch._ops.OpOverload, graph: _ScriptGraph) -> Callable[..., Any]:
    defaults = {each.name: each.default_value for each in op._schema.arguments}
    default_dtype = torch.int8 if op is ops.quantize_affine.default else torch.float32

    def converted(name: str, value: Any) -> Any:
        if isinstance(value, ir.Value):
            assert value.dtype is not None
            assert value.shape is not None
            # The exporter works out shapes itself here, so any number will do for a dynamic size.
            shape = tuple(size if isinstance(size, int) else 2 for size in value.shape)
            return Value(graph, value, _TORCH_DTYPES[value.dtype], shape)
        return _TORCH_DTYPES[value] if name == "dtype" else value

    def translator(*args: Any, **options: Any) -> Any:
        given = by_name(op, args, options)
        arguments = defaults | ({"dtype": default_dtype} if "dtype" in defaults else {})
        return translate(
            op, arguments | {name: converted(name, each) for name, each in given.items()}
        )

    return translator


def translators(opset_version: int) -> dict[Callable[..., Any], Callable[..., Any]]:
    graph = _ScriptGraph(opset_version)
    overloads = [
        getattr(packet, each)
        for name in TRANSLATIONS
        for packet in [getattr(ops, name)]
        for each in packet
    ]
    return {op: _translator(op, graph) for op in overloads}
