"""The ops on DTensors. Each rank works on its own shard, and plain tensors count as replicated.

Ranks communicate only for an observed range that spans shards, for a block that a shard's edge
cuts, and for an input that is a partial sum.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torch_qdq import _compat
from torch_qdq._integration.definition import Arguments, OpDefinition, Per
from torch_qdq._integration.op_call import OpCall


def register(definition: OpDefinition) -> None:
    if dtensor := _compat.dtensor():
        dtensor.handlers[definition.op] = partial(_handler, definition)


def _handler(definition: OpDefinition, op_call: Any, args: Any, kwargs: Arguments) -> Any:
    call = OpCall(definition, definition.by_name(args, kwargs))
    call.check_shapes()
    mesh = next(each.device_mesh for each in call.tensors.values() if isinstance(each, DTensor))
    of_data = _data_placements(call, mesh)
    of_groups = [_group_placement(call, each) for each in of_data]
    replicated = [Replicate()] * mesh.ndim

    def placements_of(name: str) -> Sequence[Placement]:
        is_per_group = name in call.parameters and call.arguments[name].dim() > 0
        return of_data if name in call.data else of_groups if is_per_group else replicated

    local = call.changed(
        **{name: _shard(each, mesh, placements_of(name)) for name, each in call.tensors.items()}
    )
    splitting = [
        dim for dim in range(mesh.ndim) if of_data[dim].is_shard() and not of_groups[dim].is_shard()
    ]
    outputs = (
        _run_observing(local, mesh, splitting) if call.observes_range and splitting else local.run()
    )

    results: list[Tensor] = []
    for output, kind in zip(outputs, call.outputs, strict=True):
        if kind is Per.ELEMENT:
            results.append(_whole(output, mesh, of_data, call.input.shape))
        elif kind is Per.GROUP:
            results.append(_whole(output, mesh, of_groups, call.group_shape()))
        elif isinstance(kind, str):
            parameter = call.arguments[kind]
            sums = [
                Partial() if data.is_shard() and not own.is_shard() else own
                for data, own in zip(of_data, placements_of(kind), strict=True)
            ]
            gradient = _whole(output, mesh, sums, parameter.shape)
            is_plain = not isinstance(parameter, DTensor)
            results.append(gradient.full_tensor().to(parameter.device) if is_plain else gradient)
        else:
            results.append(_whole(output, mesh, replicated, output.shape))
    return tuple(results) if len(results) > 1 else results[0]


def _data_placements(call: OpCall, mesh: DeviceMesh) -> list[Placement]:
    if not isinstance(call.input, DTensor):
        return [Replicate()] * mesh.ndim
    placements, kept = call.input.placements, []
    for dim, placement in enumerate(placements):
        is_kept = type(placement) is Shard
        if is_kept and call.block_size is not None and _is_along_axis(call, placement):
            length = -(-call.input.size(call.axis or 0) // mesh.size(dim))
            is_kept = length % call.block_size == 0 and placements.count(placement) == 1
        kept.append(placement if is_kept else Replicate())
    return kept


def _is_along_axis(call: OpCall, placement: Placement) -> bool:
    return call.axis is not None and placement.is_shard(call.axis % call.input.dim())


def _group_placement(call: OpCall, of_data: Placement) -> Placement:
    if call.block_size is not None:
        return of_data
    return Shard(0) if _is_along_axis(call, of_data) else Replicate()


def _shard(tensor: Any, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    if not isinstance(tensor, DTensor):
        if not any(each.is_shard() for each in placements):
            return tensor
        tensor = DTensor.from_local(tensor.detach(), mesh, [Replicate()] * mesh.ndim)
    return tensor.detach().redistribute(mesh, placements).to_local()


def _whole(
    shard: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    order = sorted(range(shard.dim()), key=shard.stride, reverse=True)
    stride = torch.empty_permuted(shape, order, device="meta").stride()
    return DTensor.from_local(shard, mesh, placements, shape=torch.Size(shape), stride=stride)


def _run_observing(call: OpCall, mesh: DeviceMesh, splitting: list[int]) -> tuple[Tensor, ...]:
    """Each group is given the extremes of all its shards as two more elements.

    Passing them as a range would clamp to it, which an observed range does not.
    """
    moved = call.input.unsqueeze(0) if call.axis is None else call.input.movedim(call.axis, 0)
    rows = moved.reshape(len(moved), math.prod(moved.shape[1:]))
    finite = torch.nn.functional.pad(rows.nan_to_num(0, 0, 0), (0, 1))
    reach = torch.stack([-finite.amin(1), finite.amax(1)], 1)
    collectives = _compat.dtensor()
    for dim in splitting:
        reach = collectives.wait(collectives.all_reduce(reach, "max", (mesh, dim)))
    extended = torch.cat([rows, -reach[:, :1], reach[:, 1:]], 1)
    output, *per_group = call.changed(input=extended, axis=0).run()
    result = output[:, :-2].reshape(moved.shape)
    result = result[0] if call.axis is None else result.movedim(0, call.axis)
    others = (each.reshape(call.group_shape()) for each in per_group)
    return torch.empty_like(call.input).copy_(result), *others
