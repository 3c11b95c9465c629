"""Writes a lookup table. LiteRT's interpreter has no TABLE op."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_qdq.export.litert.builder import Builder, Operand, in_order
from torch_qdq.export.litert.elementwise import broadcast, builtin_for
from torch_qdq.export.litert.flatbuffer import serialized
from torch_qdq.export.litert.graph import Value
from torch_qdq.export.litert.interpreter import run_file
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.steps import Lookup

# The builtins with int8 kernels, and the scale and zero point that each needs for its output.
_BUILTINS = {
    "LOGISTIC": (1 / 256, -128),
    "TANH": (1 / 128, 0),
    **dict.fromkeys(["QUANTIZE", "HARD_SWISH", "LEAKY_RELU", "GELU"]),
}
_MOST_RATIO = 64  # Past it, some of them fail or overflow.


def looked_up(add: Builder, x: Operand, lookup: Lookup) -> Operand:
    """As a builtin if that gives every entry, since delegates take those. Otherwise as GATHER."""
    (input,), output = lookup.inputs, lookup.output
    assert output is not None
    if (builtin := _candidate(lookup, input, output)) is not None:
        code, options = builtin
        entries = _entries_of(code, input, output, add.is_delegated, **options)
        if entries.equal(lookup.entries):
            return add.unary(code, x, grid=output, **options)
    whole = in_order(x.value)
    if input.dtype == torch.int8:
        indices = add.unary("CAST", whole, dtype=torch.uint8)
        indices, entries = add.unary("CAST", indices, dtype=torch.int32), lookup.entries
    else:
        half, indices = len(lookup.entries) // 2, add.unary("CAST", whole, dtype=torch.int32)
        indices = broadcast(add, "ADD", indices, add.operand(half, torch.int32))
        entries = lookup.entries.roll(half)
    inputs = add.constant(entries, output).value, indices.value
    return Operand(add.op("GATHER", inputs, whole, grid=output).value, x.shape, x.order)


def _candidate(lookup: Lookup, input: Grid, output: Grid) -> tuple[str, dict[str, Any]] | None:
    if lookup.op is None or not 1 / _MOST_RATIO < input.scale / output.scale < _MOST_RATIO:
        return None
    if lookup.op[0] == "aten.clone":
        return "QUANTIZE", {}
    builtin, is_int8 = builtin_for(*lookup.op), input.dtype == output.dtype == torch.int8
    if builtin is None or builtin[0] not in _BUILTINS or not is_int8:
        return None
    return builtin if _BUILTINS[builtin[0]] in (None, (output.scale, output.zero_point)) else None


@functools.lru_cache(256)
def _entries_of(code: str, input: Grid, output: Grid, is_delegated: bool, **options: Any) -> Tensor:
    add, codes = Builder(is_delegated=is_delegated), input.every_code()
    x = add.graph.inputs["x"] = Value(tuple(codes.shape), input.dtype, grid=input)
    add.graph.outputs["y"] = add.unary(code, in_order(x), grid=output, **options).value
    return run_file(serialized(add.graph), {"x": codes}, is_delegated=is_delegated)["y"]
