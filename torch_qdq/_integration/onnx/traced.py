"""Translates a Python function's call while torch.onnx.export traces it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_qdq._compat import requested_onnx_opset
from torch_qdq._integration.definition import Arguments, OpDefinition
from torch_qdq._integration.onnx.translate import translate
from torch_qdq._integration.onnx.values import Shape, Value

_OLDEST_OPSET = 18  # That the exporter writes.
_DEFAULT_OPSET = 20


class _TracedGraph:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.opset_version = max(requested_onnx_opset() or _DEFAULT_OPSET, _OLDEST_OPSET)

    def constant(self, values: Any, dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def node(
        self,
        op_type: str,
        inputs: Sequence[Tensor],
        attributes: dict[str, Any],
        dtype: torch.dtype,
        shape: Shape,
    ) -> Tensor:
        node = torch.onnx.ops.symbolic(
            op_type, inputs, attributes, dtype=dtype, shape=shape, version=self.opset_version
        )
        return node if node.device == self.device else node.to(self.device)


def trace_as_onnx(definition: OpDefinition, args: Sequence[Any], options: Arguments) -> Any:
    graph = _TracedGraph(args[0].device)

    def converted(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return Value(
            graph, value.detach() if value.requires_grad else value, value.dtype, value.shape
        )

    given = definition.by_name(args, options)
    return translate(definition, {name: converted(value) for name, value in given.items()})
