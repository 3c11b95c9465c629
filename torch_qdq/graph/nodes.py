"""Reads and adds the nodes of a traced graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from torch_qdq._compat import schema_of
from torch_qdq.graph.program import SUBPROGRAM, VOLATILE
from torch_qdq.targets.families import DROPOUTS

# In a node's meta.
MODULE = "module"  # The name of the module whose forward ran it.
LINE = "line"  # Where in that forward.
FOLDED = "folded"  # How many ops have been folded into it.
FOLDED_NORM = "folded norm"  # The module of a BatchNorm that has been folded through a reshape.
LABEL = "label"  # What to call it, if not by its op.
WIDE = "wide"  # Whether 8 bits would lose too much of its result, for a target without floats.
MARGIN = "margin"  # How far under all others its masked values must lie, if it has such.
NEXT_STATE = "next state"  # For an input that is a state, the node that has it after the call.
STEP_OF = "step of"  # Equal for the nodes that are one op of a recurrent cell, at different times.


def op_of(node: Node) -> str:
    """Such as "aten.add", with no overload."""
    if node.op != "call_function":
        return node.op
    return str(getattr(node.target, "overloadpacket", None) or node.target.__name__)  # type: ignore[union-attr]


def value_readers(node: Node) -> list[Node]:
    """Its users, but for those that ask only for a size."""
    return [each for each in node.users if op_of(each) != "aten.sym_size"]


def is_torch_op(node: Node) -> bool:
    return hasattr(node.target, "overloadpacket")


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def is_volatile(node: Node) -> bool:
    return node.meta.get(VOLATILE, False)


def example(argument: Any) -> Any:
    """With a fake tensor or a symbolic number in place of each node."""
    return fx.map_arg(argument, lambda node: node.meta.get("val"))


def is_float(node: Node) -> bool:
    value = example(node)
    tensors = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(each, Tensor) and each.is_floating_point() for each in tensors)


def arguments_of(node: Node) -> dict[str, Any]:
    """By name, with the defaults."""
    schema = schema_of(node.target).arguments  # type: ignore[arg-type]
    defaults = {each.name: each.default_value for each in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def set_argument(node: Node, name: str, value: Any) -> None:
    position = list(arguments_of(node)).index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def operands_of(node: Node) -> list[Node]:
    """Unlike `all_input_nodes`, with each as often as it is passed."""
    found: list[Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return found


def only_reader(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 and not is_volatile(node) else None


def add_call(before: Node, function: Callable[..., Any], *args: Any) -> Node:
    """A node that counts as part of the same line of the model as `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args)
    node.meta = {key: before.meta[key] for key in (MODULE, LINE)}
    node.meta["val"] = function(*example(args))
    return node


def unpacked(pair: Node, before: Node) -> list[Node]:
    return [add_call(before, operator.getitem, pair, index) for index in range(2)]


def replace(node: Node, by: Node) -> None:
    by.meta[VOLATILE] = is_volatile(node)
    node.replace_all_uses_with(by)
    node.graph.erase_node(node)


def fixed_nodes(graph: fx.Graph) -> set[Node]:
    """Those that the model's state alone decides, as it does a weight."""
    fixed: set[Node] = set()
    for node in graph.nodes:
        is_random = has_tag(node, torch.Tag.nondeterministic_seeded) and op_of(node) not in DROPOUTS
        if (
            node.op in ("get_attr", "call_function")
            and not (is_random or is_volatile(node) or SUBPROGRAM in node.meta)
            and op_of(node)
            != "aten.embedding"  # Its weight is quantized, even for fixed positions.
            and fixed.issuperset(node.all_input_nodes)
        ):
            fixed.add(node)
    return fixed


def data_nodes(graph: fx.Graph) -> set[Node]:
    """Those that depend on more than the model's state and the inputs' sizes."""
    data: set[Node] = set()
    for node in graph.nodes:
        if isinstance(example(node), Tensor | list | tuple) and (
            op_of(node) in ("placeholder", "aten.embedding")
            or not data.isdisjoint(node.all_input_nodes)
        ):
            data.add(node)
    return data
