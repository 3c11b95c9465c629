"""Tracing spells out the model's device and dtype, which `to()` must be able to change.

A graph shows `.to(x.dtype)` and `.to(torch.float32)` alike. A trace in another dtype does not.
"""

import collections
import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.fx.node import map_aggregate

from torch_qdq.graph.nodes import LINE, MODULE, example, is_float, is_torch_op, op_of, operands_of
from torch_qdq.graph.program import SUBPROGRAM, Program, autocast_type, erase_unused
from torch_qdq.preparation.graph.tracing import Traced
from torch_qdq.preparation.graph.training import counterparts, in_mode

_WRITTEN = "written"  # In a node's meta: whether its dtype stays when the model's changes.


def observe_dtypes(
    model: nn.Module, graphs: list[fx.Graph], trace_again: Callable[..., Traced]
) -> None:
    """`graphs` has that of eval mode, and then that of train mode if there is one."""
    _, parameter = _first_parameter(model)
    if parameter is None:
        return
    dtype, probe = parameter.dtype, None
    counts: dict[Hashable, int] = {}
    for training, graph in zip([False, True], graphs, strict=False):
        calls = _calls_with_dtype(graph)
        if not any(dtype in _dtypes(node) for each in calls.values() for node in each):
            continue
        if any(counts.get(place) != len(each) for place, each in calls.items()):
            counts = {place: len(each) for place, each in calls.items()}
            with in_mode(model, training=training):
                probe = _in_another_dtype(trace_again, dtype)
        # A model that runs in no other dtype keeps all of its own.
        probed = calls if probe is None else _calls_with_dtype(probe)
        for place, ours in calls.items():
            stays = [dtype in _dtypes(node) for node in probed[place]]
            for index, node in enumerate(ours):
                node.meta[_WRITTEN] = stays[index] if len(stays) == len(ours) else any(stays)
        if probe is not None:
            _add_skipped_casts(graph, probe, dtype)


def _in_another_dtype(trace_again: Callable[..., Traced], dtype: torch.dtype) -> fx.Graph | None:
    # A narrow one first, in which a model shows what it computes in float32 at the least.
    for other in torch.bfloat16, torch.float32, torch.float64:
        if other != dtype:
            with contextlib.suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return trace_again(dtype=other).graph
    return None


def _add_skipped_casts(graph: fx.Graph, probe: fx.Graph, dtype: torch.dtype) -> None:
    """Those under a condition such as `if x.dtype != weight.dtype`. In `dtype` they do nothing."""
    twins = counterparts(graph, probe) | {graph.output_node(): probe.output_node()}
    known, casts = set(twins.values()), {}
    for reader in filter(twins.__contains__, graph.nodes):
        operands = (filter(is_float, operands_of(each)) for each in (reader, twins[reader]))
        for ours, theirs in zip(*operands, strict=False):
            is_skipped = op_of(theirs) == "aten.to" and theirs not in known
            if is_skipped and getattr(example(ours), "dtype", None) == dtype:
                if (ours, theirs) not in casts:
                    with graph.inserting_before(reader):
                        cast = graph.call_function(torch.ops.aten.to.dtype, (ours, dtype))
                    stays = example(theirs).dtype == dtype
                    cast.meta = theirs.meta | {"val": example(ours), _WRITTEN: stays}
                    casts[ours, theirs] = cast
                reader.replace_input_with(ours, casts[ours, theirs])


def _calls_with_dtype(graph: fx.Graph) -> dict[Hashable, list[Node]]:
    calls: dict[Hashable, list[Node]] = collections.defaultdict(list)
    for node in filter(_dtypes, _ops_in(graph)):
        calls[node.meta[MODULE], node.meta[LINE], op_of(node)].append(node)
    return calls


def _ops_in(graph: fx.Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if SUBPROGRAM in node.meta:
            yield from _ops_in(node.meta[SUBPROGRAM])
        elif is_torch_op(node):
            yield node


def _dtypes(node: Node) -> list[torch.dtype]:
    arguments = *node.args, *node.kwargs.values()
    return [each for each in arguments if isinstance(each, torch.dtype) and each.is_floating_point]


def _first_parameter(model: nn.Module) -> tuple[str, Tensor | None]:
    floats = ((name, each) for name, each in model.named_parameters() if each.is_floating_point())
    return next(floats, ("", None))


def following_program(graph: fx.Graph, model: nn.Module) -> Program:
    name, parameter = _first_parameter(model)
    with graph.inserting_before(_first_step(graph)):
        holder = graph.get_attr(name)
    return _program(graph, holder, parameter)


def _first_step(graph: fx.Graph) -> Node:
    return next(each for each in graph.nodes if each.op != "placeholder")


def _program(graph: fx.Graph, holder: Node, traced: Tensor | None) -> Program:
    """`holder` has the current device and dtype, which were those of `traced`."""
    with graph.inserting_before(holder.next):
        now = {key: graph.call_function(getattr, (holder, key)) for key in ("device", "dtype")}
        autocast = graph.call_function(autocast_type, (now["device"],))
        anchor = graph.call_function(torch.ops.aten.empty.memory_format, ([0],), {**now})

    def followed(argument: Any, node: Node) -> Any:
        key = "device" if isinstance(argument, torch.device) else "dtype"
        is_literal = isinstance(argument, torch.device | torch.dtype)
        stays = key == "dtype" and node.meta.get(_WRITTEN)
        is_models = is_literal and argument == getattr(traced, key, None)
        return now[key] if is_models and not stays else argument

    for node in graph.nodes:
        if is_torch_op(node):
            arguments = node.args, node.kwargs
            node.args, node.kwargs = map_aggregate(arguments, lambda a, n=node: followed(a, n))  # type: ignore[misc]
        # A region sees nothing but its operands, so it gets one more.
        is_followed = traced is not None and op_of(node) in ("wrap_with_autocast", "cond")
        for each in node.all_input_nodes:
            if isinstance(region := each.meta.get(SUBPROGRAM), fx.Graph):
                with region.inserting_before(_first_step(region)):
                    inner = region.placeholder("anchor") if is_followed else region.get_attr("")
                each.meta[SUBPROGRAM] = _program(region, inner, traced if is_followed else None)
        if is_followed and op_of(node) == "cond":
            node.update_arg(3, (*node.args[3], anchor))
        elif is_followed and traced is not None:
            kind = autocast if node.args[0] == traced.device.type else node.args[0]
            node.args = kind, *node.args[1:], anchor
    erase_unused([autocast, anchor])
    return Program(graph)
