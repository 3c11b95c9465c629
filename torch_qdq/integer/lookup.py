"""A function of one element as the table that a runtime's ops give for it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_qdq.graph.functions import GATED, Function
from torch_qdq.integer.arithmetic import Arithmetic, builds_of
from torch_qdq.integer.chains import Link, chain_for, run_chain
from torch_qdq.integer.grid import Grid

_MOST_MEAN_ERROR = 1  # In codes. Past it, a chain is too coarse for the grids.


@dataclass(frozen=True)
class Form:
    """A function that `arithmetic` may have a chain for. Unless gated, it is a line under 0."""

    name: str
    slope: float
    shift: float
    arithmetic: Arithmetic

    @staticmethod
    def of(name: str | None, function: Function, arithmetic: Arithmetic) -> "Form | None":
        if name not in arithmetic.chained:
            return None
        before, shift = function(torch.tensor([-1.0, 0])).tolist() if name not in GATED else (0, 0)
        return Form(name, shift - before, shift, arithmetic)

    def chain(self, factors: Tensor | None, input: Grid, output: Grid) -> tuple[list[Link], Any]:
        """And its entries. No links and None if the runtime's kernels refuse these grids."""
        if not input.dtype == output.dtype == self.arithmetic.byte_dtype:
            return [], None
        links = chain_for(self.name, self.slope, self.shift, factors, input, output.whole)
        if not all(each.suits(self.arithmetic) for each in links):
            return [], None
        return links, _by_channel(
            run_chain(links, self.arithmetic, _codes(input, factors)), factors
        )

    def tables(self, factors: Tensor | None, input: Grid, output: Grid) -> list[Tensor]:
        """The chain's entries on each CPU, if there is a chain."""
        forms = (replace(self, arithmetic=each) for each in builds_of(self.arithmetic).values())
        chains = (form.chain(factors, input, output) for form in forms)
        return [entries for links, entries in chains if links]

    def adopted(self, entries: Tensor, factors: Tensor | None, input: Grid, output: Grid) -> Tensor:
        """Its own entries in place of those that its chain gives on another CPU."""
        grids = None if factors is None else factors.cpu(), input, output
        is_chained = any(map(entries.cpu().equal, self.tables(*grids)))
        return self.chain(*grids)[1].to(entries.device) if is_chained else entries


def tabulated(
    function: Function, form: Form | None, factors: Tensor | None, input: Grid, output: Grid
) -> tuple[Tensor, list[Link]]:
    """The entry for each code, in a row for each channel if there are `factors`, and their chain.

    `function` applies the factors by itself.
    """
    values = function(input.values_of(_codes(input, factors)))
    exact = _by_channel(output.whole.codes_of(values), factors)
    tables = form.tables(factors, input, output) if form else []  # One file serves every CPU.
    errors = [float((each.float() - exact).abs().mean(-1).max()) for each in tables]
    if form is None or not errors or max(errors) > _MOST_MEAN_ERROR:
        return exact, []
    links, entries = form.chain(factors, input, output)
    return entries, links


def rows_of(entries: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows as one table, and where each channel's starts."""
    rows, places = entries.unique(dim=0, return_inverse=True)
    return rows.flatten(), (places * entries.size(1)).view_as(factors).int()


def _codes(grid: Grid, factors: Tensor | None) -> Tensor:
    return grid.every_code().view(-1, *[1] * (0 if factors is None else factors.dim()))


def _by_channel(entries: Tensor, factors: Tensor | None) -> Tensor:
    return entries.flatten() if factors is None else entries.flatten(1).T.contiguous()
