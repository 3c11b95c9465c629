"""Translates a Python function's call while torch.onnx.export traces it."""

import inspect
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_qdq.ops.calls import by_name
from torch_qdq.ops.onnx.translate import translate
from torch_qdq.ops.onnx.values import Shape, Value

_OLDEST_OPSET = 18  # That the exporter writes.


class _TracedGraph:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.opset_version = _requested_opset()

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


def _requested_opset() -> int:
    """The exporter does not tell a model its `opset_version`, so we read the call's argument."""
    export = inspect.unwrap(torch.onnx.export).__code__
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is export:
            return max(frame.f_locals["opset_version"] or 0, _OLDEST_OPSET)
    return _OLDEST_OPSET


def trace_as_onnx(op: torch._ops.OpOverload, args: Sequence[Any], options: dict[str, Any]) -> Any:
    graph = _TracedGraph(args[0].device)

    def converted(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return Value(
            graph, value.detach() if value.requires_grad else value, value.dtype, value.shape
        )

    given = by_name(op, args, options)
    return translate(op, {name: converted(value) for name, value in given.items()})
