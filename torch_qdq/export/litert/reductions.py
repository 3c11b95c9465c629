"""Writes the ops that run along an axis."""

import math
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch

from torch_qdq.export.litert.builder import Builder, Operand, in_order
from torch_qdq.export.litert.call import OpToWrite, writers
from torch_qdq.export.litert.limits import check_sums
from torch_qdq.export.litert.moves import padded
from torch_qdq.targets.families import aten

_LONGEST_RUN = 2048  # The AVX2 kernel is right up to 8192, and others have fewer lanes.
_REDUCTIONS = {
    "aten.mean": "MEAN",
    "aten.sum": "SUM",
    "aten.prod": "REDUCE_PROD",
    "aten.amax": "REDUCE_MAX",
    "aten.amin": "REDUCE_MIN",
    "aten.any": "REDUCE_ANY",
    "aten.all": "REDUCE_ALL",
}


def _reduction(add: Builder, call: OpToWrite) -> Operand:
    dtype = torch.bool if call.op in aten("any all") else call.result.dtype
    x, dim = _with_an_axis(add, add.operand(call.args[0], dtype)), call.options.get("dim")
    axes = [each % x.rank for each in ([dim] if isinstance(dim, int) else dim or range(x.rank))]
    if call.kernel is not None:
        check_sums(math.prod(x.shape[axis] for axis in axes) * call.kernel.inputs[0].most_steps)
    needs_gaps = call.kernel is not None and add.is_delegated and _has_long_runs(x, axes)
    if needs_gaps:
        x = padded(add, Operand(x.value, (*x.shape, 1), (*x.order, x.rank)), [(0, 1)])
    like = x
    for axis in axes:
        like = like.resized(axis, 1)
    inputs = add.stored(x), sorted(map(x.place_of, axes))
    reduced = add.op(_REDUCTIONS[call.op], inputs, like, grid=call.grid, keepDims=True)
    reduced = add.take(reduced, -1, [0]) if needs_gaps else reduced
    return add.operand(add.reshape(reduced, call.shape), call.result.dtype)


def _has_long_runs(x: Operand, axes: list[int]) -> bool:
    """XNNPACK adds int8 codes that lie side by side in 16 bits, and can overflow on x86."""
    run = list(takewhile(lambda axis: axis in axes or x.shape[axis] == 1, x.order[::-1]))
    may_grow = len(run) == x.rank and x.order[0] in axes  # With a free batch.
    is_long = may_grow or math.prod(x.shape[axis] for axis in run) > _LONGEST_RUN
    return is_long and x.value.dtype == torch.int8


def _with_an_axis(add: Builder, x: Operand) -> Operand:
    return x if x.rank else add.reshape(x, [1])


def _softmax(add: Builder, call: OpToWrite) -> Operand:
    x = _with_an_axis(add, add.operand(call.args[0], call.result.dtype))
    like = replace(x, order=x.ending_in(call.options["dim"]))
    inputs = [add.stored(x, like.order)]
    if "log" in call.op:
        return add.reshape(add.op("LOG_SOFTMAX", inputs, like), call.shape)
    return add.reshape(add.op("SOFTMAX", inputs, like, grid=call.grid, beta=1.0), call.shape)


def _cumsum(add: Builder, call: OpToWrite) -> Operand:
    x = _with_an_axis(add, add.operand(call.args[0], call.result.dtype))
    axis = torch.tensor(x.place_of(call.options["dim"]), dtype=torch.int32)
    return add.reshape(add.op("CUMSUM", [add.stored(x), axis], x), call.shape)


def _position(add: Builder, call: OpToWrite) -> Any:
    x, dim = call.args[0], call.options["dim"]
    x = add.reshape(x, [torch.Size(x.shape).numel()]) if dim is None else _with_an_axis(add, x)
    axis = (dim or 0) % x.rank
    like = in_order(replace(x.value, shape=x.shape[:axis] + x.shape[axis + 1 :]))
    code = "ARG_MAX" if call.op == "aten.argmax" else "ARG_MIN"
    found = add.op(code, [add.as_in_torch(x), [axis]], like, dtype=torch.int64, outputType="INT64")
    return add.reshape(found, call.shape)


def _top(add: Builder, call: OpToWrite) -> Any:
    x, k, dim, is_largest = call.args[:4]
    if not (x.rank and k and x.value.dtype in (torch.float32, torch.int32, torch.int64)):
        return NotImplemented
    x = x if is_largest else add.unary("NEG", x)
    like = replace(x.resized(dim, k), order=x.ending_in(dim))
    values = add.op("TOPK_V2", [add.stored(x, like.order), torch.tensor(k).int()], like)
    indices = replace(values, value=replace(values.value, dtype=torch.int32))
    add.graph.operators[-1].second_output = indices.value
    wide = add.operand(indices, torch.int64)
    add.as_int32[wide.value] = indices.value
    return [values if is_largest else add.unary("NEG", values), wide]


WRITERS = writers(
    {
        tuple(_REDUCTIONS): _reduction,
        aten("softmax _softmax log_softmax _log_softmax"): _softmax,
        ("aten.topk", "ordered_topk"): _top,
        aten("cumsum"): _cumsum,
        aten("argmax argmin"): _position,
    }
)
