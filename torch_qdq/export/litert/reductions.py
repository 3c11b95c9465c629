"""Writes the ops that run along an axis."""

from dataclasses import replace
from typing import Any

import torch

from torch_qdq.export.litert.builder import Builder, Operand, in_order
from torch_qdq.export.litert.call import Call, writers
from torch_qdq.targets.families import aten

_REDUCTIONS = {
    "aten.mean": "MEAN",
    "aten.sum": "SUM",
    "aten.prod": "REDUCE_PROD",
    "aten.amax": "REDUCE_MAX",
    "aten.amin": "REDUCE_MIN",
    "aten.any": "REDUCE_ANY",
    "aten.all": "REDUCE_ALL",
}


def _reduction(add: Builder, call: Call) -> Operand:
    x, dim = add.operand(call.args[0], call.result.dtype), call.options.get("dim")
    axes = [dim] if isinstance(dim, int) else dim or range(x.rank)
    like = x
    for axis in axes:
        like = like.resized(axis, 1)
    inputs = add.stored(x), sorted(map(x.place_of, axes))
    reduced = add.op(_REDUCTIONS[call.op], inputs, like, grid=call.grid, keepDims=True)
    return add.reshape(reduced, call.shape)


def _softmax(add: Builder, call: Call) -> Operand:
    x = add.operand(call.args[0], call.result.dtype)
    like = replace(x, order=x.ending_in(call.options["dim"]))
    if "log" in call.op:
        return add.op("LOG_SOFTMAX", [add.stored(x, like.order)], like)
    return add.op("SOFTMAX", [add.stored(x, like.order)], like, grid=call.grid, beta=1.0)


def _cumsum(add: Builder, call: Call) -> Operand:
    x = add.operand(call.args[0], call.result.dtype)
    axis = torch.tensor(x.place_of(call.options["dim"]), dtype=torch.int32)
    return add.op("CUMSUM", [add.stored(x), axis], x)


def _position(add: Builder, call: Call) -> Any:
    x, dim = call.args[0], call.options["dim"]
    x = add.reshape(x, [torch.Size(x.shape).numel()]) if dim is None else x
    axis = (dim or 0) % x.rank
    like = in_order(replace(x.value, shape=x.shape[:axis] + x.shape[axis + 1 :]))
    code = "ARG_MAX" if call.op == "aten.argmax" else "ARG_MIN"
    found = add.op(code, [add.as_in_torch(x), [axis]], like, dtype=torch.int64, outputType="INT64")
    return add.reshape(found, call.shape)


WRITERS = writers(
    {
        tuple(_REDUCTIONS): _reduction,
        aten("softmax _softmax log_softmax _log_softmax"): _softmax,
        aten("cumsum"): _cumsum,
        aten("argmax argmin"): _position,
    }
)
