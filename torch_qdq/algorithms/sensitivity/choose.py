"""`choose_precision`, which gives each weight the width that a budget allows."""

import math
import statistics
import warnings
from collections.abc import Iterable
from numbers import Real
from typing import Any

from torch import nn

from torch_qdq._checks import check_choice, check_integer
from torch_qdq.algorithms.sensitivity.knapsack import Point, Widths
from torch_qdq.algorithms.sensitivity.overrides import overrides_for
from torch_qdq.algorithms.sensitivity.search import Search
from torch_qdq.algorithms.sensitivity.weights import SharedWeight, quantized_weights
from torch_qdq.nn import model_tree
from torch_qdq.nn.uses import listening
from torch_qdq.run.batches import Forward
from torch_qdq.run.masks import MaskOf
from torch_qdq.run.metrics import Damage, Metric
from torch_qdq.run.runner import Batch, Runner, Trial

Sizes = dict[SharedWeight, dict[int, int]]  # The bytes at each width.


def choose_precision(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    max_damage: float | None = None,
    max_bytes: float | None = None,
    forward: Forward | None = None,
    widths: Iterable[int] = (4, 8),
    packing: str = "exported",
    metric: str | Metric | None = None,
    progress: bool | None = None,
    mask: MaskOf | None = None,
) -> dict[str, dict[str, Any] | None]:
    """Returns `overrides` that give each quantized weight a width, and keep all other settings.

    Pass them to the call that prepared `model`, in place of any that it had, and calibrate as
    before. A run of the whole model on `batches` has confirmed the result. The model is left as
    it was.

    Args:
        model: Prepared and calibrated, and not yet refined or trained.
        batches: As for `calibrate`. They are read once, and kept for the length of the call.
        max_damage: The most that `report(...).damage` may be. Alone, it asks for the fewest bytes.
        max_bytes: The most that the codes of the quantized weights may take. It asks for the least
            damage. Tied weights count once for each grid that they are on. Scales, zero points,
            biases and float weights do not count.
        forward: As for `report`.
        widths: The bit widths to choose from.
        packing: "exported" counts a code as the exported files store it: half a byte up to 4 bits,
            one byte up to 8, and two beyond. So 2 bits save nothing over 4. "dense" counts its
            bits alone, for a format of your own.
        metric: As for `report`.
        progress: As for `calibrate`.
        mask: As for `calibrate`.

    Raises:
        ValueError: If the budget cannot be met. The message gives the best that can be had.
    """
    runner = Runner(model, batches, forward=forward, mask=mask, metric=metric, progress=progress)
    _check_budget(max_damage, max_bytes)
    choices, model = _checked_widths(widths), runner.model
    check_choice("packing", packing, ["exported", "dense"])
    model_tree.require_quantizers(runner.places)
    model_tree.refuse_small_floats(model, "choose_precision")
    if any(each.scale_dtype is not None for each in runner.quantizers):
        raise ValueError("model has formats whose widths are fixed; choose with report instead")
    if any(each.refined_parts() for each in runner.places.values()):
        raise ValueError("model is refined for its present widths; choose first, and then refine")

    with runner:
        # Every trial must see the same data, which a loader that shuffles would not give.
        kept = list(runner.batches("Reading"))
        sizes = {
            weight: {width: weight.bytes_at(width, packing) for width in options}
            for weight, options in _widths_by_weight(runner, kept, choices).items()
        }
        if max_bytes is None:
            assert max_damage is not None
            best = _search(runner, kept, sizes).least_size(max_damage)
        else:
            _require_room(sizes, max_bytes, choices, packing)
            best = _search(runner, kept, sizes).least_damage(max_bytes)
    _require_damage_within(best, max_damage, max_bytes, choices)
    chosen = zip(sizes, best.widths, strict=True)
    return overrides_for(
        model, {layer: width for weight, width in chosen for layer in weight.quantizers}
    )


def _check_budget(max_damage: object, max_bytes: object) -> None:
    if max_damage is None and max_bytes is None:
        raise ValueError("choose_precision needs a budget: pass max_damage, max_bytes or both")
    for name, value in {"max_damage": max_damage, "max_bytes": max_bytes}.items():
        if value is not None and (not isinstance(value, Real) or isinstance(value, bool)):
            raise TypeError(f"{name} must be a number or None, but got {value!r}")
        if value is not None and math.isnan(value):
            raise ValueError(f"{name} must be a number or None, but got nan")


def _checked_widths(widths: Iterable[int]) -> list[int]:
    if not isinstance(widths, Iterable) or isinstance(widths, str):
        raise TypeError(f"widths must hold bit widths, such as (4, 8), but got {widths!r}")
    checked = sorted({check_integer("each of widths", each, 2, 16) for each in widths})
    if not checked:
        raise ValueError("widths is empty; pass bit widths such as (4, 8)")
    return checked


def _widths_by_weight(
    runner: Runner, batches: list[Batch], choices: list[int]
) -> dict[SharedWeight, list[int]]:
    """A weight that the batches do not reach would seem to do no harm at any width."""
    weights = quantized_weights(runner.model)
    if not weights:
        raise ValueError("model has no quantized weights; prepare it with weights=8, for example")
    reached: set[Any] = set()
    with listening(lambda use: reached.add(use.place)):
        for batch in batches:
            runner.expected(batch, keeps=True)
    if all(reached.isdisjoint(each.quantizers) for each in weights):
        raise ValueError(
            "batches reach no quantized weight; forward must run the model it is given"
        )
    unseen = [each for each in weights if reached.isdisjoint(each.quantizers)]
    if unseen:
        names = {layer: name for name, layer in runner.places.items()}
        listed = ", ".join(repr(names[layer]) for each in unseen for layer in each.quantizers)
        warnings.warn(f"These layers saw no data, and keep their widths: {listed}", stacklevel=3)
    present = {each: [max(one.num_bits for one in each.quantizers.values())] for each in unseen}
    return dict.fromkeys(weights, choices) | present


def _search(runner: Runner, batches: list[Batch], sizes: Sizes) -> Search:
    """`calibrate` runs in float, so the activations' ranges hold for any widths of the weights."""

    def trial(widths: Iterable[tuple[SharedWeight, int]]) -> Trial:
        return {each: width for weight, width in widths for each in weight.quantizers.values()}

    def damages(title: str, trials: list[Trial], base: Trial) -> list[float]:
        """What is no number is infinite."""
        by_batch = [
            [
                d.summed()
                for d in runner.damages(b, runner.expected(b), trials, f"{title}, batch {n}", base)
            ]
            for n, b in enumerate(batches, 1)
        ]
        means = (Damage.of(each).mean for each in zip(*by_batch, strict=True))
        return [each if math.isfinite(each) else math.inf for each in means]

    def measure(candidates: list[Widths]) -> list[float]:
        usual = dict(zip(sizes, map(statistics.mode, zip(*candidates, strict=True)), strict=True))
        changes = [trial(zip(sizes, each, strict=True) - usual.items()) for each in candidates]
        return damages(
            "Confirming", changes, dict.fromkeys(runner.quantizers) | {**trial(usual.items())}
        )

    singles = [trial([(weight, width)]) for weight, options in sizes.items() for width in options]
    found = iter(damages("Sensitivities", singles, {}))
    alone = [{width: next(found) for width in options} for options in sizes.values()]
    return Search(list(sizes.values()), alone, measure)


def _require_room(sizes: Sizes, max_bytes: float, choices: list[int], packing: str) -> None:
    least = sum(min(each.values()) for each in sizes.values())
    if least > max_bytes:
        is_padded = packing == "exported" and choices[0] < 4
        raise ValueError(
            f"max_bytes is {max_bytes}, but with widths {choices} the weights take at least "
            f"{least} bytes"
            + ". Exported files give a code 4 bits or more; see packing='dense'"
            * is_padded
        )


def _require_damage_within(
    best: Point, max_damage: float | None, max_bytes: float | None, choices: list[int]
) -> None:
    if best.damage == math.inf:
        raise ValueError("The damage is not finite at any widths that were tried; check batches")
    if max_damage is not None and best.damage > max_damage:
        room = "" if max_bytes is None else f" and max_bytes={max_bytes}"
        raise ValueError(
            f"max_damage is {max_damage}, but the least damage found with widths {choices}{room} "
            f"is {best.damage}, at {best.size} bytes. Only the weights' widths are chosen; report "
            "shows the layers whose activations need more bits"
        )
