"""From a call of an op to its translation."""

from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from torch_qdq.ops.onnx import affine, min_max
from torch_qdq.ops.onnx.quantize_and_dequantize import quantize_and_dequantize
from torch_qdq.ops.onnx.table import table
from torch_qdq.ops.onnx.values import Value

TRANSLATIONS: dict[str, Any] = {
    each.__name__: each
    for each in [
        affine.dequantize_affine,
        affine.fake_quantize_affine,
        affine.numeric_verify,
        affine.quantize_affine,
        min_max.dequantize,
        min_max.quantize,
        quantize_and_dequantize,
        table,
    ]
}


def translate(op: torch._ops.OpOverload, arguments: dict[str, Any]) -> Any:
    """Takes every argument by name, with `Value`s for tensors. Returns the outputs' handles."""
    check_exportable(op, arguments)
    input = arguments["input"]
    # Constants are 1-d. With a Reshape beside int8 codes, ONNX Runtime can break its own graph.
    if input.rank == 0:
        vector = input.node("Expand", input.constant([1], torch.int64), shape=(1,))
        arguments = arguments | {"input": vector}
    result = TRANSLATIONS[op._opname](**arguments)
    first, *others = result if isinstance(result, tuple) else [result]
    first = first.take(first.constant(0, torch.int64)) if input.rank == 0 else first
    return (first.handle, *(each.handle for each in others)) if others else first.handle


def check_exportable(op: torch._ops.OpOverload, arguments: dict[str, Any]) -> None:
    """Also raises what the op would for its options, by running it on one element."""
    if op._opname == "numeric_verify" and not arguments.get("debug_mode"):
        raise NotImplementedError(
            "numeric_verify with debug_mode=False cannot be exported, as ONNX has no way to raise. "
            "Pass debug_mode=True to export the differences."
        )

    def stand_in(name: str, value: Any) -> Any:
        if not isinstance(value, Value | torch.Tensor):
            return value
        ones = [1] * len(value.shape)
        shape = {"input": ones, "reference": ones, "table": value.shape}.get(name, ())
        zero_point = arguments.get("quant_min") or min(0, arguments.get("quant_max") or 0)
        fill = zero_point if name == "zero_point" else 1
        return torch.full(shape, fill, device="cpu").to(value.dtype)

    with _disable_current_modes(), torch._C.DisableTorchFunction():
        op(**{name: stand_in(name, value) for name, value in arguments.items()})
