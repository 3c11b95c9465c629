"""Traces a model with `torch.export`, into a graph that reads the model's own state."""

import contextlib
import operator
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from torch_qdq.graph import structure
from torch_qdq.graph.nodes import LINE, MODULE, op_of
from torch_qdq.graph.program import SUBPROGRAM
from torch_qdq.graph.signature import Bounds
from torch_qdq.preparation.graph.carried_state import held_by
from torch_qdq.preparation.graph.sizes import bounds_of
from torch_qdq.run.outputs import unused_name
from torch_qdq.run.state import Snapshot

_WRAPPED = "model"  # The attribute of `_FlatCall`.
_CASTS = "to", "type", "type_as", "float", "double", "half", "bfloat16"
_CAST_OPS = "aten.to", "aten.type_as", "aten._assert_tensor_metadata"


@dataclass
class Traced:
    graph: fx.Graph
    outputs: Any  # The template of what the model returns.
    shapes: list[list[Bounds]]  # Of the inputs.
    constants: dict[str, Tensor]  # That the graph needs as buffers of the model.
    assigns_tensors: bool  # Whether the call left the model with a new one.


class _SeparateCasts(TorchFunctionMode):
    """Casts an alias. A cast that does nothing returns its input, so the trace would have all later
    readers of that input read the cast, which is wrong once the model has another dtype."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _CASTS and args[0].is_floating_point():
            args = torch.ops.aten.alias.default(args[0]), *args[1:]
        return func(*args, **(kwargs or {}))


class _FlatCall(nn.Module):
    """Takes and returns plain lists, so that torch need not know the model's containers."""

    def __init__(self, model: nn.Module, arguments: Any, on_output: Callable[..., None]) -> None:
        super().__init__()
        self.model, self.arguments, self.on_output = model, arguments, on_output

    def forward(self, tensors: list[Tensor]) -> list[Any]:
        args, kwargs = structure.filled(self.arguments, iter(tensors))
        before, held = _host_generators(), held_by(self.model)
        try:
            # Its own hooks stay, and run around the graph.
            with _SeparateCasts():
                output = self.model.forward(*args, **kwargs)
        except RuntimeError as error:
            # For that type torch may print the whole graph so far, which would bury our message.
            raise ValueError(str(error)) from error
        if self.model.training and _host_generators() != before:
            raise ValueError("it draws from Python's or NumPy's generator, which a graph cannot do")
        found = structure.leaves(output, ("output",))
        for path, value in found.items():
            if not isinstance(value, structure.TRACED + structure.CONSTANTS):
                raise TypeError(
                    f"{structure.shown(path)} is a {type(value).__name__}, but must be a tensor, "
                    "tuple, dict or dataclass. To leave out a cache, pass use_cache=False"
                )
        self.on_output(structure.template_of(output), bool(held_by(self.model).keys() - held))
        return [each for each in found.values() if isinstance(each, structure.TRACED)]


def _host_generators() -> bytes:
    numpy = sys.modules.get("numpy.random")
    return pickle.dumps((random.getstate(), numpy and numpy.get_state()))


@contextlib.contextmanager
def _as_if_cast(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """With no values, and so no memory."""
    attributes = (each for module in model.modules() for each in vars(module).values())
    tensors = *model.parameters(), *model.buffers(), *attributes
    floats = {t: t.data for t in tensors if isinstance(t, Tensor) and t.is_floating_point()}
    try:
        for tensor in floats:
            tensor.data = tensor.new_zeros((), dtype=dtype).expand(tensor.shape)
        yield
    finally:
        for tensor, data in floats.items():
            tensor.data = data


def trace(
    model: nn.Module,
    arguments: Any,
    tensors: list[Tensor],
    dims: list[Any],
    dtype: torch.dtype | None = None,
) -> Traced:
    """`arguments` is the template of `(args, kwargs)`, and `dims` has each tensor's free sizes.

    With a `dtype`, it only shows what the model would do in that. Fixed sizes make that faster.
    """
    if dtype is not None:
        tensors = [each.to(dtype) if each.is_floating_point() else each for each in tensors]
        with _as_if_cast(model, dtype):
            return trace(model, arguments, tensors, [None] * len(dims))
    outputs: list[Any] = []
    flat = _FlatCall(model, arguments, lambda *facts: outputs.append(facts))
    inputs = [each.detach().clone() for each in tensors]  # One passed twice would be one input.
    with (
        torch.enable_grad(),
        torch.autocast(inputs[0].device.type, enabled=False),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "The tensor attributes? .*_flat_weights")  # Any RNN's.
        state = Snapshot(model)  # torch leaves its fake tensors in attributes that are new.
        try:
            exported = torch.export.export(flat, (inputs,), dynamic_shapes=(dims,), strict=False)
        except Exception as error:
            if "Constraints violated" not in str(error):
                raise
            reason = f"its code fixes or limits a size that dynamic_shapes leaves free. {error}"
            raise ValueError(reason) from error
        finally:
            state.restore()

    traced = Traced(fx.Graph(), outputs[-1][0], [], {}, outputs[-1][1])
    placeholders = exported.graph.find_nodes(op="placeholder")
    given = []
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        if spec.target is None:
            given.append(traced.graph.placeholder(node.name))
            shape = node.meta["val"].shape
            traced.shapes.append([bounds_of(each, exported.range_constraints) for each in shape])
        elif spec.kind.name in ("PARAMETER", "BUFFER"):
            given.append(traced.graph.get_attr(spec.target.removeprefix(f"{_WRAPPED}.")))
        else:
            name = f"{'train' if model.training else 'eval'}_constant_{len(traced.constants)}"
            name = unused_name(name, dir(model))
            traced.constants[name] = exported.constants[spec.target].detach()
            given.append(traced.graph.get_attr(name))
        given[-1].meta = {"val": node.meta["val"], MODULE: "", LINE: ""}
    modules = dict(model.named_modules(remove_duplicate=False))
    traced.graph.output(_inline(exported.graph_module, given, traced.graph, modules))
    for node in traced.graph.find_nodes(op="get_attr"):
        if not node.users:
            traced.graph.erase_node(node)
    return traced


def _inline(source: Any, inputs: list[Any], graph: fx.Graph, modules: dict[str, nn.Module]) -> Any:
    """Copies a GraphModule's nodes to the end of `graph`, and returns its results."""
    copies = dict(zip(source.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in source.graph.nodes:
        if node.op in ("placeholder", "get_attr") or op_of(node) == "aten._assert_tensor_metadata":
            continue
        if op_of(node) == "wrap_with_set_grad_enabled":
            enabled, region, *args = node.args
            inputs = [copies[each] if enabled else _detached(copies[each]) for each in args]
            copies[node] = list(_inline(getattr(source, region.target), inputs, graph, modules))
            continue
        for each in node.all_input_nodes:
            if each.op == "get_attr":
                copies[each] = graph.get_attr(each.name)
                copies[each].meta[SUBPROGRAM] = _subprogram(getattr(source, each.target), modules)
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op == "output":
            return args[0]
        if node.target is operator.getitem and isinstance(args[0], list):
            copies[node] = args[0][args[1]]
        elif op_of(node) == "aten.alias" and _is_for_cast(node):
            copies[node] = args[0]
        else:
            copies[node] = graph.call_function(node.target, args, kwargs)
            copies[node].meta = _meta_of(node, modules)


def _is_for_cast(alias: Node) -> bool:
    return all(op_of(user) in _CAST_OPS for user in alias.users)


def _subprogram(source: fx.GraphModule, modules: dict[str, nn.Module]) -> fx.Graph:
    graph = fx.Graph()
    inputs = [graph.placeholder(each.name) for each in source.graph.find_nodes(op="placeholder")]
    graph.output(_inline(source, inputs, graph, modules))
    return graph


def _detached(node: Node) -> Node:
    if not isinstance(node.meta.get("val"), Tensor):
        return node
    detached = node.graph.call_function(torch.ops.aten.detach.default, (node,))
    detached.meta = dict(node.meta)
    return detached


def _meta_of(node: Node, modules: dict[str, nn.Module]) -> dict[str, Any]:
    callers = (path for path, _ in reversed(node.meta.get("nn_module_stack", {}).values()))
    names = (path.removeprefix(f"{_WRAPPED}.") for path in callers)
    return {
        "val": node.meta.get("val"),
        MODULE: next((name for name in names if name in modules), ""),
        LINE: (node.meta.get("stack_trace") or "").rpartition("File ")[2],
    }
