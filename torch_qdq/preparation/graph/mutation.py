"""Takes the in-place ops out of a graph, wherever nothing could tell.

torch's own functionalization would trace the model once more, and would drop its dropout.
"""

import collections
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from torch_qdq._compat import schema_of
from torch_qdq.graph.nodes import (
    arguments_of,
    example,
    is_torch_op,
    is_volatile,
    op_of,
)
from torch_qdq.graph.program import VOLATILE

_ATEN = torch.ops.aten


def remove_mutation(graph: fx.Graph) -> None:
    """Marks as volatile the nodes whose memory is still written to."""
    positions = {node: index for index, node in enumerate(graph.nodes)}
    sharing = collections.defaultdict(list)
    for node in graph.nodes:
        if isinstance(example(node), Tensor):
            sharing[_memory(node)].append(node)

    for node in filter(is_torch_op, graph.nodes):
        aliases = [each for written in _written_by(node) for each in sharing[_memory(written)]]
        if not aliases:
            continue
        is_seen = any(
            each.op != "call_function"
            or any(positions[user] > positions[node] for user in each.users)
            for each in aliases
            if positions[each] < positions[node]
        )
        twin = None if is_seen else _out_of_place(node)
        if twin is not None:
            node.target = twin
        for each in aliases if twin is None else ():
            each.meta[VOLATILE] = True

    for node in graph.find_nodes(op="call_function", target=_ATEN.view.default):
        if not is_volatile(node):  # Later inputs may have other strides than the example's.
            node.target = _ATEN.reshape.default


def _memory(node: Node) -> StorageWeakRef:
    return StorageWeakRef(example(node).untyped_storage())


def _written_by(node: Node) -> list[Node]:
    written: list[Node] = []
    for argument in schema_of(node.target).arguments:  # type: ignore[arg-type]
        if argument.alias_info is not None and argument.alias_info.is_write:
            fx.map_arg(arguments_of(node)[argument.name], written.append)
    return written


def _out_of_place(node: Node) -> Any:
    name, _, overload = node.target.__name__.partition(".")  # type: ignore[union-attr]
    if not (op_of(node).startswith("aten.") and name.endswith("_")):
        return None
    twin = getattr(getattr(_ATEN, name[:-1], None), overload, None)
    dtypes = {each.dtype for each in example(node.all_input_nodes) if isinstance(each, Tensor)}
    is_alike = twin is not None and len(schema_of(twin).arguments) == len(arguments_of(node))
    return twin if is_alike and len(dtypes - {torch.bool}) == 1 else None
