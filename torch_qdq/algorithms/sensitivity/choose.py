"""`choose_precision`, which gives each weight the width that a budget allows."""

import math
import warnings
from collections.abc import Iterable
from numbers import Real
from typing import Any

from torch import nn

from torch_qdq._checks import check_choice, check_integer
from torch_qdq.algorithms.sensitivity import metrics
from torch_qdq.algorithms.sensitivity.knapsack import Point, Widths
from torch_qdq.algorithms.sensitivity.overrides import overrides_for
from torch_qdq.algorithms.sensitivity.search import Search
from torch_qdq.algorithms.sensitivity.trials import Trials
from torch_qdq.algorithms.sensitivity.weights import Weight, quantized_weights
from torch_qdq.nn import model_tree
from torch_qdq.nn.refinement import Refinement
from torch_qdq.run import modes
from torch_qdq.run.batches import Forward, check_batches, checked_forward, require_batches
from torch_qdq.run.padding import MaskOf, Padding
from torch_qdq.run.progress import shows_progress


def choose_precision(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    max_damage: float | None = None,
    max_bytes: float | None = None,
    forward: Forward | None = None,
    widths: Iterable[int] = (4, 8),
    packing: str = "exported",
    metric: str | metrics.Metric | None = None,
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
    model = model_tree.unwrapped(model)
    check_batches(batches)
    _check_budget(max_damage, max_bytes)
    choices = _checked_widths(widths)
    check_choice("packing", packing, ["exported", "dense"])
    metrics.check_metric(metric)
    run, padding = checked_forward(forward), Padding(model, mask)
    is_shown = shows_progress(progress)
    model_tree.require_quantizers(model_tree.quantized_layers(model))
    model_tree.refuse_small_floats(model, "choose_precision")
    if model_tree.modules_of(model, Refinement):
        raise ValueError("model is refined for its present widths; choose first, and then refine")
    # Every trial must see the same data, which a loader that shuffles would not give.
    kept = list(batches)
    require_batches(len(kept))
    trials = Trials(model, kept, run, metric, padding, is_shown)

    with modes.inspecting(model), padding.attached():
        sizes = {
            weight: {width: weight.bytes_at(width, packing) for width in options}
            for weight, options in _widths_by_weight(model, trials, choices).items()
        }
        if max_bytes is None:
            assert max_damage is not None
            best = _search(trials, sizes).least_size(max_damage)
        else:
            _require_room(sizes, max_bytes, choices, packing)
            best = _search(trials, sizes).least_damage(max_bytes)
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
    model: nn.Module, trials: Trials, choices: list[int]
) -> dict[Weight, list[int]]:
    """A weight that the batches do not reach would seem to do no harm at any width."""
    weights = quantized_weights(model)
    if not weights:
        raise ValueError("model has no quantized weights; prepare it with weights=8, for example")
    reached = trials.reached([layer for each in weights for layer in each.quantizers])
    if not reached:
        raise ValueError(
            "batches reach no quantized weight; forward must run the model it is given"
        )
    unseen = [each for each in weights if reached.isdisjoint(each.quantizers)]
    if unseen:
        names = {layer: name for name, layer in model_tree.quantized_layers(model).items()}
        listed = ", ".join(repr(names[layer]) for each in unseen for layer in each.quantizers)
        warnings.warn(f"These layers saw no data, and keep their widths: {listed}", stacklevel=3)
    present = {each: [max(one.num_bits for one in each.quantizers.values())] for each in unseen}
    return dict.fromkeys(weights, choices) | present


def _search(trials: Trials, sizes: dict[Weight, dict[int, int]]) -> Search:
    def measure(candidates: list[Widths]) -> list[float]:
        whole = [dict(zip(sizes, each, strict=True)) for each in candidates]
        return trials.damages(whole, alone=False)

    singles = [{weight: width} for weight, options in sizes.items() for width in options]
    damages = iter(trials.damages(singles, alone=True))
    alone = [{width: next(damages) for width in options} for options in sizes.values()]
    return Search(list(sizes.values()), alone, measure)


def _require_room(
    sizes: dict[Weight, dict[int, int]], max_bytes: float, choices: list[int], packing: str
) -> None:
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
