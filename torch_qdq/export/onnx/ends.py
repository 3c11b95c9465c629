"""A file's inputs and outputs: the names of their sizes, and their codes for `integer_io`."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_qdq.integer.grid import Grid

_GRIDS = "grids"  # In a file's metadata.


def name_sizes(
    model: Any,
    feeds: Mapping[str, Any],
    names: Mapping[Tensor, dict[int, str]],
    *,
    are_shared: bool = False,
) -> None:
    """The exporter gives each free size a symbol such as `s31`.

    Args:
        are_shared: Whether sizes of one name are known to be equal, even if their symbols differ.
    """
    new_names: dict[str, str] = {}
    uses: Counter[str] = Counter()
    for value in model.graph.inputs:
        for dim, name in names.get(feeds[value.name], {}).items():
            symbol = getattr(value.shape[dim], "value", None)
            # Inputs need not have one batch, and a runtime may trust equal names.
            if symbol and symbol.isidentifier() and symbol not in new_names:
                uses[name] += 1
                is_taken = uses[name] > 1 and not are_shared
                new_names[symbol] = f"{name}_{uses[name]}" if is_taken else name

    def renamed(size: Any) -> Any:
        text = getattr(size, "value", None)
        return re.sub(r"\w+", lambda m: new_names.get(m[0], m[0]), text) if text else size

    for value in (
        *model.graph.inputs,
        *(v for node in model.graph.all_nodes() for v in node.outputs),
    ):
        if value.shape is not None:
            value.shape = type(value.shape)(map(renamed, value.shape))


def take_and_return_codes(model: Any) -> None:
    """An output that has no grid stays in float."""
    from onnxscript import ir

    graph, grids = model.graph, {}
    for value in [each for each in graph.inputs if each.dtype.is_floating_point()]:
        readers = [each for each in value.consumers() if each.op_type != "Shape"]
        if len(readers) != 1 or readers[0].op_type != "QuantizeLinear" or not _grid_of(readers[0]):
            raise ValueError(
                f"integer_io=True needs one grid for each float input, but {value.name} is unused, "
                "or is read in float or on several grids"
            )
        grids[value.name], value.dtype = _grid_of(readers[0]), readers[0].inputs[2].dtype
        ir.convenience.replace_all_uses_with(readers[0].outputs[0], value)
        graph.remove(readers[0], safe=True)
    for value in graph.outputs:
        node = value.producer()
        if node.op_type == "DequantizeLinear" and (grid := _grid_of(node)):
            copy = ir.node("Identity", node.inputs[:1])
            graph.append(copy)
            (codes,), grids[value.name] = copy.outputs, grid
            codes.dtype, codes.shape = node.inputs[2].dtype, value.shape
            codes.name, value.name = value.name, f"{value.name}_floats"
            graph.outputs[graph.outputs.index(value)] = codes
            if not value.uses():
                graph.remove(node, safe=True)
    model.metadata_props[_GRIDS] = json.dumps(grids)


def _grid_of(node: Any) -> dict[str, Any] | None:
    constants = [each.const_value for each in node.inputs[1:]]
    if len(constants) != 2 or any(each is None or each.size != 1 for each in constants):
        return None
    scale, zero_point = (each.numpy() for each in constants)
    grid = {"scale": scale.item(), "zero_point": zero_point.item(), "dtype": zero_point.dtype.name}
    return grid if zero_point.dtype.kind in "iu" else None


def grids_in(metadata: Mapping[str, str]) -> dict[str, Grid]:
    return {
        name: Grid(each["scale"], each["zero_point"], 0, 0, getattr(torch, each["dtype"])).whole
        for name, each in json.loads(metadata.get(_GRIDS, "{}")).items()
    }
