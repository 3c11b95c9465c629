"""An fx graph that runs on the parameters and modules of whichever model it is given.

A `GraphModule` would own a module tree of its own, and is unpickled by tracing its code again.
This is stored as plain data, which does not depend on the version of torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.fx.node import map_aggregate

# In a node's meta, and kept by a program.
SUBPROGRAM = "subprogram"  # Of a get_attr that stands for a branch or a region.
NAME = "name"  # What the user calls it.
ROLE = "role"  # "kernel" if the target runs it on codes, and "move" if it keeps their grid.
LAST_FLOATS = "last floats"  # Whether outputs that are no floats are made of it.
VOLATILE = "volatile"  # Whether something writes to its tensor in place.
ROW_LENGTH = "row length"  # Of a softmax for a target without floats.
_NOTES = NAME, ROLE, VOLATILE, LAST_FLOATS, ROW_LENGTH


@dataclass(frozen=True)
class Result:
    """That of an earlier step."""

    step: int


class Program:
    def __init__(self, graph: fx.Graph) -> None:
        results: dict[fx.Node, Any] = {
            node: Result(index) for index, node in enumerate(graph.nodes)
        }
        self.steps = [
            (
                node.op,
                node.meta.get(SUBPROGRAM) or _stored(node.target),
                *_plain(fx.map_arg((node.args, node.kwargs), results.__getitem__)),
            )
            for node in graph.nodes
        ]
        self.notes = [
            {key: node.meta[key] for key in _NOTES if key in node.meta} for node in graph.nodes
        ]
        self.run = self.compiled(takes_model=True).forward

    run: Callable[..., Any]  # Takes the model, and then the graph's inputs.

    def graph(self) -> fx.Graph:
        """A new one, to read or to edit."""
        graph = fx.Graph()
        nodes: list[fx.Node] = []
        for index, (kind, target, *arguments) in enumerate(self.steps):
            args, kwargs = _with_nodes(arguments, nodes)
            meta = {SUBPROGRAM: target} if isinstance(target, Program) else {}
            if meta or kind == "placeholder":
                target = f"{kind}_{index}"
            elif kind == "call_function" and isinstance(target, str):
                target = fetch(torch.ops, target)
            name = None if kind == "call_function" else f"{kind}_{index}"
            nodes.append(graph.create_node(kind, target, args, kwargs, name))
            nodes[-1].meta = meta | self.notes[index]
        return graph

    def compiled(self, *, takes_model: bool) -> fx.GraphModule:
        graph, holder = self.graph(), nn.Module()
        with graph.inserting_before():
            model = graph.placeholder("model") if takes_model else None
        for node in graph.nodes:
            if SUBPROGRAM in node.meta:
                holder.add_module(node.target, node.meta[SUBPROGRAM].compiled(takes_model=False))
            elif node.op in ("get_attr", "call_module"):
                # The path stays a string, as a module's name need not be valid in Python.
                node.args = model, node.target, *node.args
                node.op, node.target = "call_function", fetch if node.op == "get_attr" else _call
        return fx.GraphModule(holder, graph)

    def __getstate__(self) -> dict[str, Any]:
        return {"steps": self.steps, "notes": self.notes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.steps, self.notes = state["steps"], state["notes"]
        self.run = self.compiled(takes_model=True).forward

    def __deepcopy__(self, memo: dict[int, Any]) -> "Program":
        return self  # It never changes.


def fetch(owner: Any, path: str) -> Any:
    found, names = owner, path.split(".")
    for depth, name in enumerate(names):
        try:
            found = getattr(found, name)
        except AttributeError:
            if not isinstance(owner, nn.Module):
                raise
            raise RuntimeError(
                f"Layer {'.'.join(names[:depth]) or name!r} was replaced or removed after "
                f"prepare_graph, and the graph needs {path!r}. Change the float model, and call "
                "prepare_graph again"
            ) from None
    return found


def autocast_type(device: torch.device) -> str:
    return "cpu" if device.type == "meta" else device.type


def evaluate(model: nn.Module, argument: Any) -> Any:
    """The value of nodes that depend on the model's state alone."""
    values: dict[fx.Node, Any] = {}

    def value_of(node: Any) -> Any:
        if node.op == "get_attr":
            return fetch(model, node.target)
        if node not in values:
            args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
            values[node] = node.target(*args, **kwargs)
        return values[node]

    return fx.map_arg(argument, value_of)


def erase_unused(nodes: list[fx.Node]) -> None:
    """Those of `nodes` that nothing reads, and then what only they read."""
    pending = dict.fromkeys(nodes)
    while pending:
        node, _ = pending.popitem()
        if not node.users and node.op != "placeholder":
            pending |= dict.fromkeys(node.all_input_nodes)
            node.graph.erase_node(node)


def _call(model: nn.Module, path: str, /, *args: Any, **kwargs: Any) -> Any:
    place, _, name = path.rpartition(".")
    if name == "input_quantizer":  # Its place may have factors for the input.
        return fetch(model, place).simulated_input(*args)
    return fetch(model, path)(*args, **kwargs)


def _stored(target: Any) -> Any:
    """The ops of `torch.ops` cannot be pickled."""
    return f"{target.namespace}.{target.__name__}" if hasattr(target, "namespace") else target


def _plain(value: Any) -> Any:
    """Without fx's own list and dict."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


def _with_nodes(arguments: Any, nodes: list[fx.Node]) -> Any:
    return map_aggregate(arguments, lambda a: nodes[a.step] if isinstance(a, Result) else a)
