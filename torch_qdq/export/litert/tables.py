"""Writes a lookup table. LiteRT's interpreter has no TABLE op."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_qdq.export.litert.builder import Builder, Operand, in_order
from torch_qdq.export.litert.elementwise import broadcast, builtin_for
from torch_qdq.export.litert.flatbuffer import serialized
from torch_qdq.export.litert.graph import Value
from torch_qdq.export.litert.interpreter import run_file
from torch_qdq.graph.functions import GATED
from torch_qdq.integer.chains import Link
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.lookup import rows_of
from torch_qdq.integer.steps import Lookup

# The builtins with int8 kernels, and the scale and zero point that each needs for its output.
_BUILTINS = {
    "LOGISTIC": (1 / 256, -128),
    "TANH": (1 / 128, 0),
    **dict.fromkeys(["QUANTIZE", "HARD_SWISH", "LEAKY_RELU", "GELU"]),
}
_MOST_RATIO = 64  # Past it, some of them fail or overflow.
_LAST_BITS = 6 * 2.0**-24  # How far off a float function may be, as a share of a value.

Write = Callable[[Builder, Operand], Operand]


def looked_up(add: Builder, x: Operand, lookup: Lookup) -> Operand:
    """As a chain or a builtin if that gives every entry on any CPU. Else as the slower GATHER."""
    (input,), output, factors = lookup.inputs, lookup.output, lookup.factors
    assert output is not None
    for write in _candidates(lookup, input, output, add.is_delegated):
        if _gives_entries(write, lookup, add.is_delegated):
            return write(add, x)
    entries, starts = lookup.entries, None
    if factors is not None:
        entries, starts = rows_of(entries, factors)
    indices = x if factors is not None else in_order(x.value)
    if input.dtype == torch.int8:
        indices = add.unary("CAST", indices, dtype=torch.uint8)
    else:
        half = len(entries) // 2
        entries, starts = entries.roll(half), torch.tensor(half, dtype=torch.int32)
    indices = add.unary("CAST", indices, dtype=torch.int32)
    indices = indices if starts is None else broadcast(add, "ADD", indices, add.constant(starts))
    inputs = add.constant(entries, output).value, indices.value
    found = add.op("GATHER", inputs, in_order(indices.value), grid=output)
    return replace(x if factors is None else indices, value=found.value)


def _candidates(lookup: Lookup, input: Grid, output: Grid, is_delegated: bool) -> Iterator[Write]:
    """Each gives the entries on every CPU or on none, so this one can tell."""
    if links := lookup.chain():
        yield functools.partial(_chained, links, output)
    form = lookup.form.name if lookup.form and input.dtype == torch.int8 else ""
    if form in GATED and not (form == "silu" and _silu_has_ties(lookup, input)):
        yield functools.partial(_gated_in_float, form, lookup.factors, output)
    if lookup.factors is None and (builtin := _builtin(lookup, input, output)) is not None:
        code, options = builtin
        # The optimized HARD_SWISH rounds in another way on Arm.
        varies = code == "HARD_SWISH" and is_delegated
        if not varies and not (code == "GELU" and _gelu_has_ties(lookup, input)):
            yield lambda add, x: add.unary(code, x, grid=output, **options)


def _silu_has_ties(lookup: Lookup, input: Grid) -> bool:
    x = input.values_of(input.every_code())
    scaled = x if lookup.factors is None else x * lookup.factors.view(-1, 1)
    values = x * scaled.double().sigmoid()
    return _has_ties(lookup, values, values * _LAST_BITS)


def _gelu_has_ties(lookup: Lookup, input: Grid) -> bool:
    assert lookup.op is not None
    x = input.values_of(input.every_code()).double()
    return _has_ties(lookup, functional.gelu(x, **lookup.op[1]), x * _LAST_BITS)


def _has_ties(lookup: Lookup, values: Tensor, errors: Tensor) -> bool:
    """Whether a float function's last bits, which depend on the CPU, can change an entry."""
    assert lookup.output is not None
    ends = torch.stack([values - errors, values + errors]).float()
    return bool((lookup.output.whole.codes_of(ends) != lookup.entries).any())


def _chained(links: list[Link], output: Grid, add: Builder, first: Operand) -> Operand:
    x = first
    for link in links:
        grid = output if link is links[-1] else link.output
        if link.other is None:
            code, options = builtin_for(f"aten.{link.op}", {"negative_slope": link.slope})  # type: ignore[misc]
            x = add.unary(code, x, grid=grid, **options)
        else:
            other = first if link.constant is None else add.constant(link.constant, link.other)
            x = broadcast(add, link.op.upper(), x, other, grid=grid)
    return x


def _gated_in_float(
    form: str, factors: Tensor | None, output: Grid, add: Builder, codes: Operand
) -> Operand:
    """For grids that need a finer gate than 8 bits give. The delegate takes these ops too."""
    x = scaled = add.unary("DEQUANTIZE", codes, dtype=torch.float32)
    if factors is not None:
        scaled = broadcast(add, "MUL", x, add.constant(factors))
    if form == "silu":
        return add.unary(
            "QUANTIZE", broadcast(add, "MUL", x, add.unary("LOGISTIC", scaled)), grid=output
        )
    x = add.unary("HARD_SWISH", scaled)
    x = x if factors is None else broadcast(add, "DIV", x, add.constant(factors))
    return add.unary("QUANTIZE", x, grid=output)


def _builtin(lookup: Lookup, input: Grid, output: Grid) -> tuple[str, dict[str, Any]] | None:
    if lookup.op is None or not 1 / _MOST_RATIO < input.scale / output.scale < _MOST_RATIO:
        return None
    if lookup.op[0] == "aten.clone":
        return "QUANTIZE", {}
    builtin, is_int8 = builtin_for(*lookup.op), input.dtype == output.dtype == torch.int8
    if builtin is None or builtin[0] not in _BUILTINS or not is_int8:
        return None
    return builtin if _BUILTINS[builtin[0]] in (None, (output.scale, output.zero_point)) else None


def _gives_entries(write: Write, lookup: Lookup, is_delegated: bool) -> bool:
    add, (input,) = Builder(is_delegated=is_delegated), lookup.inputs
    ones = [] if lookup.factors is None else [1] * (lookup.factors.dim() - 1)
    expected = lookup.entries.movedim(-1, 0)
    expected = expected.reshape(*expected.shape, *ones)
    codes = input.every_code().view(-1, *[1] * (expected.dim() - 1)).expand_as(expected)
    x = add.graph.inputs["x"] = Value(tuple(codes.shape), input.dtype, grid=input)
    add.graph.outputs["y"] = add.as_in_torch(write(add, in_order(x)))
    found = run_file(serialized(add.graph), {"x": codes}, is_delegated=is_delegated)
    return found["y"].equal(expected)
