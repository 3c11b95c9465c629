"""`convert` for a model from `prepare`: the same model, with packed weights."""

import contextlib
import warnings
from typing import Any, TypeVar

from torch import nn

from torch_qdq.graph import QuantizedGraph
from torch_qdq.integrations import adapters
from torch_qdq.integrations.pretrained import ties
from torch_qdq.integrations.transformers import dummy_inputs_of
from torch_qdq.nn import model_tree
from torch_qdq.nn.host import PlacedWeight
from torch_qdq.nn.place import Place
from torch_qdq.packed.layers import refuse_packed
from torch_qdq.packed.packing import SummedAxes, pack_in_place
from torch_qdq.readers.modules import WeightReader
from torch_qdq.run import models
from torch_qdq.run.modes import plain_settings
from torch_qdq.run.reads import layers_without_readers, noting_reads
from torch_qdq.run.runner import Batch, Runner

M = TypeVar("M", bound=nn.Module)
_NO_RANGE = (
    "has no range yet; call torch_qdq.calibrate(model, batches) with batches that reach it, or "
    "leave it in float with overrides"
)


def convert_layers(model: M, inplace: bool) -> M:
    refuse_packed(model)
    model_tree.require_quantizers(model_tree.places_of(model))
    if name := next(iter(model_tree.modules_of(model, QuantizedGraph)), None):
        raise TypeError(f"model holds a result of prepare_graph, {name!r}; convert that by itself")
    adapters.refuse_unmerged(model, "convert")
    for name, parameter in model.named_parameters():
        models.check_in_memory(name, parameter)

    with plain_settings():
        result = model if inplace else models.copy_of(model, shares_parameters=True)
        _see_own_weights(result)
        read = _read_in_float(result)
        weights, stated_ties = _weights_to_pack(result, read), ties.stated_in(result)
        pack_in_place(result, weights)
        for quantizer in (each for layer in read for each in layer.quantizers().values()):
            quantizer.freeze()
        ties.keep_those_of_floats(stated_ties)
        return result if inplace else models.copy_of(result)


def _see_own_weights(model: nn.Module) -> None:
    """Only a product shows which axes of a module's own weight are its inputs."""
    own = [name for name, place in model_tree.places_of(model).items() if place.alias]
    if not own or any(each.has_run for each in model_tree.modules_of(model, WeightReader).values()):
        return
    advice = f"model must be run once before convert, to show how it multiplies by {own[0]!r}"
    if not all(map(_has_ranges, model_tree.places_of(model).values())):
        advice += "; calibrate does that"
    if (inputs := dummy_inputs_of(model)) is None:
        raise ValueError(advice)
    try:
        _run(model, inputs)
    except Exception as error:
        raise ValueError(advice) from error


def _run(model: nn.Module, inputs: Any) -> None:
    with Runner(model, [], forward=None) as runner:
        runner.run(Batch(inputs, None))


def _read_in_float(model: nn.Module) -> set[Place]:
    """As `calibrate` or a run on the model's own dummy inputs shows."""
    layers = layers_without_readers(model)
    found: set[Place] = {each for each in layers if each.is_read_in_float}
    if layers:
        # A model for images or sound has dummy inputs too, but they are tokens.
        with contextlib.suppress(Exception):
            if inputs := dummy_inputs_of(model):
                with noting_reads(model, found):
                    _run(model, inputs)
    return found


def _weights_to_pack(model: nn.Module, read: set[Place]) -> SummedAxes:
    """Makes every check, so that a conversion in place cannot fail half way."""
    placed_weights, weights = model_tree.placed_weights(model), SummedAxes()
    places: dict[str, Any] = model_tree.places_of(model)
    for name, place in places.items():
        if place not in placed_weights or place in read or (place.alias and not place.read_along):
            continue
        if problem := _problem(placed_weights[place]):
            raise ValueError(f"model cannot be converted, as {name!r} {problem}")
        if place.weight_quantizer is not None and place.weight_quantizer.enabled:
            weights[place] = min(place.read_along) if place.alias else None
    left = ", ".join(repr(name) for name, place in places.items() if place in read)
    why = f"a module reads their float weights without calling them; see all_weights: {left}"
    if not weights:
        raise ValueError("model has no quantized weights to pack" + f", as {why}" * bool(read))
    if read:
        warnings.warn(f"These layers are not packed, as {why}", stacklevel=4)
    missed = model_tree.missed_weights(
        model, [*weights, *(p for p in placed_weights if not p.alias)]
    )
    if names := [repr(name) for name, place in places.items() if place in missed]:
        warnings.warn(
            f"These weights stay in float, as no run has multiplied by them: {', '.join(names)}",
            stacklevel=4,
        )
    return weights


def _has_ranges(place: Place) -> bool:
    return all(each.is_ready or not each.enabled for each in place.quantizers().values())


def _problem(placed: PlacedWeight) -> str | None:
    place, quantizer = placed.place, placed.place.weight_quantizer
    if quantizer is None or not quantizer.enabled:
        is_on = any(each.enabled for each in place.quantizers().values())
        if place.read_along and is_on:
            return "has a quantized input but a float weight; leave both in float with overrides"
        return None
    if not _has_ranges(place):
        return _NO_RANGE
    if place.alias and len(place.read_along) > 1:
        return "is multiplied along two different axes; leave it in float with overrides"
    if not place.alias and "weight" in vars(place):
        return "has a weight that a hook computes; remove that first, as prune.remove does"
    if place.refinement is not None and place.refinement.problem:
        return f"is damaged: {place.refinement.problem}"
    weight, _ = placed.floats()
    if weight.numel() and weight.detach().amax().isnan():
        return "has NaN in its weight"
    return None
