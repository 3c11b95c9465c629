"""Translates raw ops when the exporter converts a graph, with onnxscript."""

from collections.abc import Callable, Sequence
from typing import Any

import onnxscript
import torch
from onnxscript import ir

from torch_qdq._integration.definition import DEFINITIONS, OpDefinition
from torch_qdq._integration.onnx.translate import translate
from torch_qdq._integration.onnx.values import ONNX_DTYPES, Shape, Value

_TORCH_DTYPES = {number: dtype for dtype, number in ONNX_DTYPES.items()}


class _ScriptGraph:
    def __init__(self, opset_version: int) -> None:
        self.opset_version = opset_version
        self.opset = getattr(onnxscript, f"opset{opset_version}")

    def constant(self, values: Any, dtype: torch.dtype) -> Any:
        array = torch.tensor(values, dtype=dtype, device="cpu").numpy()
        return self.opset.Constant(value=ir.tensor(array))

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


def _translator(definition: OpDefinition, graph: _ScriptGraph) -> Callable[..., Any]:
    def converted(name: str, value: Any) -> Any:
        if isinstance(value, ir.Value):
            assert value.dtype is not None
            assert value.shape is not None
            # The exporter works out shapes itself here, so any number will do for a dynamic size.
            shape = tuple(size if isinstance(size, int) else 2 for size in value.shape)
            return Value(graph, value, _TORCH_DTYPES[value.dtype], shape)
        return _TORCH_DTYPES[value] if name == "dtype" else value

    def translator(*args: Any, **options: Any) -> Any:
        given = definition.by_name(args, options)
        return translate(definition, {name: converted(name, each) for name, each in given.items()})

    return translator


def translators(opset_version: int) -> dict[Callable[..., Any], Callable[..., Any]]:
    """That of an op with no ONNX form says so."""
    graph = _ScriptGraph(opset_version)
    return {op: _translator(each, graph) for op, each in DEFINITIONS.items()}
