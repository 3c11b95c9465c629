"""Finds the tensors whose parts are too unlike for one grid, as boxes and scores are."""

import collections
import contextlib
import math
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
_WIDEST_FOR_SCORES = 4  # Among scores alone, a class that never came up is no part of its own.


class PartWidths:
    """A tied grid is called for each part, so each call in the graph has a width of its own."""

    def __init__(self, model: nn.Module) -> None:
        self._grids = list(model_tree.modules_of(model, JoinedGrid).values())
        watched = {each for grid in self._grids for each in (grid, *grid.parts)}
        self._widths: dict[Any, list[float]] = collections.defaultdict(list)
        # For each grid and call, the peaks of the slices along each axis.
        self._peaks: dict[Any, dict[Any, Tensor]] = collections.defaultdict(dict)
        for host in model_tree.modules_of(model, QuantizedGraph).values() if watched else ():
            for node in host.eval_trace.program.graph().find_nodes(op="call_module"):
                if (module := fetch(host, node.target)) in watched:
                    self._widths[module].append(0)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """For one run in eval mode."""
        calls: collections.Counter[Any] = collections.Counter()

        def see(quantizer: Any, args: Any, values: Tensor) -> None:
            widths, (low, high) = self._widths[quantizer], finite_range(values, None, None)
            call = calls[quantizer] % len(widths)
            widths[call] = max(widths[call], float(high) - float(low))
            calls[quantizer] += 1
            for axis in range(values.dim()) if getattr(quantizer, "may_hold_scores", False) else ():
                known, (_, peaks) = self._peaks[quantizer], finite_range(values.abs(), axis, None)
                if len(known.setdefault((call, axis), peaks)) == len(peaks):
                    known[call, axis] = known[call, axis].maximum(peaks)

        return hooked(self._widths, see)

    def verdicts(self, ranks: Ranks) -> dict[JoinedGrid, bool]:
        """For each grid that has seen data, whether its parts must stay apart."""

        def of_all_ranks(values: list[float]) -> list[float]:
            return ranks.max(torch.tensor(values, dtype=torch.float64, device="cpu")).tolist()

        widths, found = {k: of_all_ranks(each) for k, each in self._widths.items()}, {}
        for grid in self._grids:
            whole = max(widths.get(grid, [0]))
            parts = [width for each in grid.parts for width in widths.get(each, ()) if width]
            slices = [p.where(p > 0, math.inf).min() for p in self._peaks[grid].values() if len(p)]
            (negated,) = of_all_ranks([-float(min(slices, default=math.inf))])
            parts += [-negated] * (whole > _WIDEST_FOR_SCORES)
            if whole:
                found[grid] = min(parts, default=whole) < _LEAST_SHARE * whole
        return found
