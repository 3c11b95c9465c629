"""Tells, on data that was set aside, whether a change has helped."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.graph.model import channel_groups
from torch_qdq.run.dataflow import hooked, tensors_in
from torch_qdq.run.metrics import Damage
from torch_qdq.run.runner import Batch, Runner

_SURE, _VERY_SURE = 1.5, 3  # Standard errors.
_HARMLESS = 1.01
_SURE_FROM_ONE = 0.5  # Of the damage, for a lone sample, whose spread is unknown.
_SAMPLED = 4096  # Values of each block's output.
_LEAST_TERMS = 4  # To tell a spread from.


@dataclass(frozen=True)
class Outcome:
    """`inner` has the relative error of each block's output.

    A classifier's few outputs leave much to chance, and its blocks' many values do not.
    """

    damage: Damage
    inner: dict[nn.Module, float]

    def is_lower_than(self, old: "Outcome") -> bool:
        return self.damage.mean < old.damage.mean

    def beats(self, old: "Outcome") -> bool:
        """Also on other data. The tokens of a sample count as one, as they may all be alike."""
        ours, theirs = self.damage.rows, old.damage.rows
        if ours.shape != theirs.shape or math.isinf(old.damage.mean):
            return self.is_lower_than(old)
        blocks = [each for each in self.inner if self.inner[each] != old.inner.get(each, math.nan)]
        errors = [[each.inner.get(at, math.nan) for at in blocks] for each in (self, old)]
        now, before = torch.tensor(errors, device="cpu")
        if len(blocks) >= _LEAST_TERMS and _is_surely_less(now, before):
            may_be_chance = len(ours) >= _LEAST_TERMS and not _is_surely_less(
                theirs, ours, _VERY_SURE
            )
            return self.is_lower_than(old) or (may_be_chance and math.isfinite(self.damage.mean))
        if len(ours) == 1:  # The user's own metric, with its one term, may have any scale.
            is_sure = self.damage.count == 1 or bool(ours < _SURE_FROM_ONE * theirs)
        else:
            is_sure = _is_surely_less(ours, _HARMLESS * theirs)
        return is_sure and self.is_lower_than(old)


class Judge:
    def __init__(self, runner: Runner, batches: list[Batch]) -> None:
        self._runner, self._batches = runner, batches
        self._exact: dict[Batch, dict[nn.Module, Tensor]] = {}

    def outcome(self) -> Outcome:
        """Of the model as it is now."""
        runner, damages, inner = self._runner, list[Damage](), dict[nn.Module, float]()
        seen: dict[nn.Module, Tensor] = {}

        def see(block: nn.Module, args: Any, output: Any) -> None:
            for each in tensors_in(output):
                if each.is_floating_point() and each.layout == torch.strided and not each.is_nested:
                    seen[block] = each.flatten()[:: each.numel() // _SAMPLED | 1].float().clone()
                    break

        # A graph's blocks return their tensors with the factors in them.
        writers = (group.writers[0] for group in channel_groups(runner.model))
        is_scaled = any("row_factors" in each.refinement.parts() for each in writers)
        # The user's own metric alone says what matters.
        with hooked([] if callable(runner.metric) else runner.blocks, see):
            for batch in self._batches:
                seen.clear()
                expected = runner.expected(batch, keeps=True)
                exact = self._exact.setdefault(batch, dict(seen))
                if exact and is_scaled:
                    runner.run(batch)
                    exact = dict(seen)
                damages += runner.damages(batch, expected, [runner.as_given], "")
                for block, values in exact.items():
                    if block in seen and seen[block].shape == values.shape:
                        error = (seen[block] - values).abs().sum() / values.abs().sum()
                        inner[block] = inner.get(block, 0) + float(error.nan_to_num(0, 0))
        return Outcome(Damage.of(damages), inner)


def _is_surely_less(ours: Tensor, theirs: Tensor, margin: float = _SURE) -> bool:
    """Also by their roots, as one term with a large gain would otherwise look like chance."""
    roots = [each.abs().sqrt().copysign(each) for each in (ours, theirs)]
    gains = theirs - ours, roots[1] - roots[0]
    return any(each.mean() > margin * each.std() / len(each) ** 0.5 for each in gains)
