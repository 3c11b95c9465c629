"""Finds the concatenations whose parts are too unlike for one grid."""

import collections
import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq._groups import finite_range
from torch_qdq.graph import QuantizedGraph
from torch_qdq.graph.ops import JoinedGrid
from torch_qdq.graph.program import fetch
from torch_qdq.nn import model_tree
from torch_qdq.run.dataflow import hooked
from torch_qdq.run.ranks import Ranks

_LEAST_SHARE = 1 / 16  # Of the grid, for a part. That leaves it 4 of 8 bits.


class PartWidths:
    """A tied grid is called for each part, so each call in the graph has a width of its own."""

    def __init__(self, model: nn.Module) -> None:
        self._grids = list(model_tree.modules_of(model, JoinedGrid).values())
        watched = {each for grid in self._grids for each in (grid, *grid.parts)}
        self._widths: dict[Any, list[float]] = collections.defaultdict(list)
        for host in model_tree.modules_of(model, QuantizedGraph).values() if watched else ():
            for node in host.eval_trace.program.graph().find_nodes(op="call_module"):
                if (module := fetch(host, node.target)) in watched:
                    self._widths[module].append(0)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """For one run in eval mode."""
        calls: collections.Counter[Any] = collections.Counter()

        def see(quantizer: Any, args: Any, values: Tensor) -> None:
            widths, (low, high) = self._widths[quantizer], finite_range(values, None, None)
            place = calls[quantizer] % len(widths)
            widths[place] = max(widths[place], float(high) - float(low))
            calls[quantizer] += 1

        return hooked(self._widths, see)

    def verdicts(self, ranks: Ranks) -> dict[JoinedGrid, bool]:
        """For each grid that has seen data, whether its parts must stay apart."""
        for widths in self._widths.values():
            widths[:] = ranks.max(torch.tensor(widths, dtype=torch.float64, device="cpu")).tolist()
        found = {}
        for grid in self._grids:
            if parts := [width for each in grid.parts for width in self._widths[each] if width]:
                found[grid] = min(parts) < _LEAST_SHARE * max(self._widths[grid])
        return found
