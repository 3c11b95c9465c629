"""The ops under torch.vmap: one call for the batch, in which each sample has groups of its own."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_qdq._compat import vmap_levels as levels
from torch_qdq._integration.definition import OpDefinition, Per
from torch_qdq._integration.op_call import OpCall


def register(definition: OpDefinition) -> None:
    # Not through torch.library.register_vmap, which refuses an op with a keyword-only tensor.
    if levels:
        definition.library.impl(definition.op, partial(_kernel, definition), levels.key.name)


def _kernel(definition: OpDefinition, /, *args: Any, **options: Any) -> Any:
    interpreter = levels.current()
    level, sample = interpreter.level(), OpCall(definition, definition.by_name(args, options))
    sample.check_shapes()
    unwrapped = {name: levels.unwrap(each, level) for name, each in sample.tensors.items()}
    with levels.excluding(levels.KeySet(levels.key)):  # Hands calls to the next level out.
        batched = {
            name: t.movedim(dim, 0) for name, (t, dim) in unwrapped.items() if dim is not None
        }
        if not batched:
            return definition.op(*args, **options)
        outputs = _run_batched(sample, batched, interpreter.batch_size())
    results = tuple(levels.wrap(each, 0, level) for each in outputs)
    return results if len(results) > 1 else results[0]


def _run_batched(sample: OpCall, batched: dict[str, Tensor], size: int) -> list[Tensor]:
    """`sample` gives the shapes. The batch is the first dimension of `batched` and the results."""
    definition = sample.definition
    shares_groups = (
        sample.block_size is None
        and not sample.observes_range
        and not batched.keys() & sample.parameters
        and sample.outputs == (Per.ELEMENT,)
    )
    has_no_rows = sample.is_lone_block or (not shares_groups and "axis" not in definition.defaults)
    # A tensor that is needed whole cannot differ between samples, and nor can its gradient.
    per_sample = {*batched, *(kind for kind in sample.outputs if isinstance(kind, str))}
    if has_no_rows or per_sample - {*definition.data, *definition.parameters}:
        calls = (sample.changed(**{n: t[i] for n, t in batched.items()}) for i in range(size))
        return [torch.stack(each) for each in zip(*(call.run() for call in calls), strict=True)]

    def for_each_sample(name: str) -> Tensor:
        tensor = sample.tensors[name]
        return batched[name] if name in batched else tensor.expand(size, *tensor.shape)

    def for_each_group(name: str) -> Tensor:
        tensor = for_each_sample(name)
        has_one_value = tensor.dim() == 1 or not groups
        return (tensor.reshape(size, *[1] * len(groups)) if has_one_value else tensor).expand(
            size, *groups
        )

    groups, data = sample.group_shape(), {name: for_each_sample(name) for name in sample.data}
    axis = None if sample.axis is None else sample.axis % sample.input.dim() + 1
    unused = dict.fromkeys(sample.ignored)
    call = sample.changed(**data, **unused)
    if shares_groups:
        return [*(call if axis is None else call.changed(axis=axis)).run()]

    parameters = {name: for_each_group(name) for name in sample.parameters}
    if sample.block_size is not None:
        outputs = [*call.changed(**parameters, axis=axis).run()]
    else:
        outputs = _run_as_rows(call.changed(**parameters), axis, (size, *groups))
    for index, kind in enumerate(sample.outputs):
        if isinstance(kind, str) and sample.arguments[kind].shape != groups:
            total = outputs[index].reshape(size, math.prod(groups)).sum(1)
            outputs[index] = total.reshape(size, *sample.arguments[kind].shape)
        elif kind is Per.NOTHING:
            outputs[index] = outputs[index].reshape(size, 0)
    return outputs


def _run_as_rows(call: OpCall, axis: int | None, groups: tuple[int, ...]) -> list[Tensor]:
    """With a row for each group of each sample."""
    source, place = (0, 0) if axis is None else (axis, 1)
    moved = {name: each.movedim(source, place) for name, each in call.data.items()}
    shape = moved["input"].shape
    rows = math.prod(groups), math.prod(shape[len(groups) :])
    outputs = call.changed(
        **{name: each.reshape(rows) for name, each in moved.items()},
        **{name: each.flatten() for name, each in call.parameters.items()},
        axis=0,
    ).run()
    return [
        output.reshape(shape).movedim(place, source)
        if kind is Per.ELEMENT
        else output.reshape((0,) if kind is Per.NOTHING else groups)
        for output, kind in zip(outputs, call.outputs, strict=True)
    ]
