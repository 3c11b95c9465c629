"""Relates the graph of train mode to that of eval mode, for which the quantizers are planned."""

import collections
import contextlib
from collections.abc import Hashable, Iterator, Mapping

from torch import fx, nn
from torch.fx import Node

from torch_qdq.graph.nodes import (
    FOLDED,
    LINE,
    MODULE,
    arguments_of,
    op_of,
    set_argument,
)
from torch_qdq.nn.model_tree import joined
from torch_qdq.targets.families import DROPOUTS


@contextlib.contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """A BatchNorm keeps to its running statistics, as it is folded with those."""
    before = {module: module.training for module in model.modules()}
    try:
        for module in model.train(training).modules():
            if getattr(module, "running_mean", None) is not None:
                module.training = False
        yield
    finally:
        for module, was_training in before.items():
            module.training = was_training


def counterparts(in_eval: fx.Graph, in_training: fx.Graph) -> dict[Node, Node]:
    """Pairs a module's calls of an op in order. If one mode has more, it goes line by line."""
    found: dict[Node, Node] = {}
    for by_line in True, False:
        ours, theirs = _calls(in_eval, by_line), _calls(in_training, by_line)
        for key, calls in ours.items():
            if len(calls) == len(theirs[key]):
                found.update(zip(calls, theirs[key], strict=True))
    return found


def _calls(graph: fx.Graph, by_line: bool) -> dict[Hashable, list[Node]]:
    calls: dict[Hashable, list[Node]] = collections.defaultdict(list)
    for node in graph.nodes:
        if node.op == "call_function":
            place = node.meta[MODULE], node.meta[LINE] if by_line else None
            calls[place, op_of(node), node.meta.get(FOLDED)].append(node)
    return calls


def follow_modules(in_eval: fx.Graph, pairs: Mapping[Node, Node] | None) -> None:
    """Each dropout asks its own module for the mode. `pairs` is None if there is one graph."""
    for node in in_eval.nodes:
        if op_of(node) not in DROPOUTS or arguments_of(node)["train"]:
            continue
        if pairs is None:
            _follow_module(node)
        elif node in pairs and arguments_of(pairs[node])["train"]:
            _follow_module(node)
            _follow_module(pairs[node])


def _follow_module(dropout: Node) -> None:
    with dropout.graph.inserting_before(dropout):
        flag = dropout.graph.get_attr(joined(dropout.meta[MODULE], "training"))
    set_argument(dropout, "train", flag)
