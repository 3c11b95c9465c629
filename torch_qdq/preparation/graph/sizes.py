"""Which sizes of a model's inputs may vary."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from torch_qdq.graph.signature import Bounds
from torch_qdq.graph.structure import Path, items_of, shown

_LEAST_TRACED = 2  # torch.export takes a free size to be at least this, and fixes a size of 1.
_ENTRIES = type(None), int, str, Dim, type(Dim.AUTO)


def free_batch(tensors: Mapping[Path, Tensor]) -> list[Any]:
    return [{0: Dim.AUTO} if each.dim() else None for each in tensors.values()]


def requested(
    dynamic_shapes: Any, arguments: dict[str, Any], tensors: Mapping[Path, Tensor]
) -> list[Any]:
    """From the structure of the arguments to an entry for each tensor."""
    if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) <= len(arguments):
        dynamic_shapes = dict(zip(arguments, dynamic_shapes, strict=False))
    if not isinstance(dynamic_shapes, Mapping) or not dynamic_shapes.keys() <= arguments.keys():
        raise ValueError(
            f"dynamic_shapes must be a tuple or a dict for the arguments {list(arguments)}, "
            f"but got {dynamic_shapes!r}"
        )
    return [_dims(dynamic_shapes, path, tensor) for path, tensor in tensors.items()]


def _dims(entry: Any, path: Path, tensor: Tensor) -> dict[int, Any] | None:
    for key in path:
        entry = (items_of(entry) or {}).get(key)
    dims = None if entry is None else items_of(entry)
    is_valid = dims is not None and all(
        dim in range(tensor.dim()) and isinstance(each, _ENTRIES) for dim, each in dims.items()
    )
    if entry is not None and not is_valid:
        raise ValueError(
            f"dynamic_shapes must map dimensions of {shown(path)}, which has {tensor.dim()}, "
            f"to names or Dims, but got {entry!r}"
        )
    return dims


def names_of(dims: dict[int, Any] | None) -> dict[int, str]:
    names = {dim: getattr(each, "__name__", each) for dim, each in (dims or {}).items()}
    return {dim: each for dim, each in names.items() if isinstance(each, str)}


def without_names(dims: dict[int, Any] | None) -> dict[int, Any] | None:
    return dims and {d: Dim.DYNAMIC if isinstance(e, str) else e for d, e in dims.items()}


def widened(tensor: Tensor, dims: dict[int, Any] | None) -> Tensor:
    """Repeated along each size of 1 that is to vary."""
    for dim, entry in (dims or {}).items():
        if tensor.size(dim) == 1 and entry not in (None, Dim.STATIC) and not isinstance(entry, int):
            tensor = torch.cat([tensor] * _LEAST_TRACED, dim)
    return tensor


def bounds_of(size: Any, ranges: Mapping[Any, Any]) -> Bounds:
    if isinstance(size, int) or size.node.expr.is_number:
        return int(size), int(size)
    known = ranges.get(size.node.expr)
    least = int(known.lower) if known is not None and known.lower > _LEAST_TRACED else 0
    return least, int(known.upper) if known is not None and known.upper.is_Integer else None


def covers(shapes: list[list[Bounds]], others: list[list[Bounds]]) -> bool:
    """Whether the first bounds admit every size that the others do."""
    pairs = zip(itertools.chain(*shapes), itertools.chain(*others), strict=True)
    return all(
        least <= low and (most is None or (high is not None and high <= most))
        for (least, most), (low, high) in pairs
    )
