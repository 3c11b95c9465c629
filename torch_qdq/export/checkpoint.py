"""A prepared model's tensors, one at a time, for a runtime that has its own code for the model."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.integrations import adapters, offloading, transformers
from torch_qdq.integrations.pretrained.description import changed_by_hand, quantizer_keys
from torch_qdq.nn import QuantizedTensor, model_tree
from torch_qdq.nn.place import Place
from torch_qdq.nn.uses import listening
from torch_qdq.readers.parts import as_rows
from torch_qdq.run.dataflow import watching
from torch_qdq.run.folds import Fold, folds_in, scaled_norm
from torch_qdq.run.runner import Runner

_MOST_ROUNDING = 1e-5  # Between a factor and the reciprocal of its partner.


@dataclass(frozen=True)
class QuantizedWeight:
    """`rows` has one for each output of each expert, and so its blocks lie along its last axis.

    Attributes:
        shape: That of the float weight.
        axes: Those of the float weight that a row runs along.
    """

    place: Place
    shape: torch.Size
    axes: tuple[int, ...]
    rows: QuantizedTensor


class Checkpoint:
    """What the float model's state dict would be, with the factors of `refine` folded into it.

    Attributes:
        names: The keys of that state dict. Tied tensors have one each.
        places: For each of them that is a quantized weight, its place.
    """

    def __init__(self, model: Any, target: str, caller: str) -> None:
        runner = Runner(model, [], forward=None)
        self.model = runner.model
        _check(runner, target, caller)
        ours = quantizer_keys(self.model)
        self.names = [key for key in self.model.state_dict() if key not in ours]
        folds, bypassed = _run_once(runner)
        self._norms = _factors_of_norms(runner, folds, caller)
        self._placed = model_tree.placed_weights(self.model)
        quantized = {
            (id(placed.host), placed.sources[0]): place
            for place, placed in self._placed.items()
            if place not in bypassed and (place.is_whole_layer or place.read_along)
        }
        self.places: dict[str, Place] = {}
        for prefix, module in self.model.named_modules(remove_duplicate=False):
            for path, _ in module.named_parameters(remove_duplicate=False):
                if place := quantized.get((id(module), path)):
                    self.places[model_tree.joined(prefix, path)] = place
        missed = model_tree.missed_weights(self.model, set(quantized.values()))
        if names := [repr(k) for k, v in runner.places.items() if v in missed and v.alias]:
            message = "These weights stay in float, as no run has multiplied by them: "
            warnings.warn(message + ", ".join(names), stacklevel=3)
        if names := [repr(name) for name, place in runner.places.items() if place in bypassed]:
            warnings.warn(
                "These layers stay in float, as they do in the simulation, since a module reads "
                f"their weights and does not call them; see all_weights: {', '.join(names)}",
                stacklevel=3,
            )

    @torch.no_grad()
    def original(self, name: str) -> Tensor:
        """As the model has it, with no factors."""
        holder, attribute = self._holder_of(name)
        with offloading.loaded(holder):
            return getattr(holder, attribute).detach()

    @torch.no_grad()
    def floats(self, name: str) -> Tensor:
        """For a tensor that is none of `places`. A norm that has taken factors is in float32."""
        holder, attribute = self._holder_of(name)
        with offloading.loaded(holder):
            if holder in self._norms and attribute in ("weight", "bias"):
                return scaled_norm(holder, *self._norms[holder])[attribute]
            if attribute == "bias" and holder in self._placed and holder.is_whole_layer:
                return holder.simulated(*self._placed[holder].floats())[1].detach()
            return getattr(holder, attribute).detach()

    @torch.no_grad()
    def quantized(self, name: str) -> QuantizedWeight:
        place: Any = self.places[name]
        weight, bias = self._floats_of(place)
        if weight.numel() and not all(each.isfinite() for each in weight.aminmax()):
            raise ValueError(f"model has values that are not finite in {name!r}")
        axes = _row_axes(place)
        stored, _ = place.integers(as_rows(weight, axes) if place.alias else weight, bias)
        if axes == (0,) and not place.alias:
            parts = {each: getattr(stored, each).t() for each in ("codes", "scale", "zero_point")}
            stored = replace(stored, **parts, axis=None if stored.axis is None else 1 - stored.axis)
        return QuantizedWeight(place, weight.shape, axes, stored)

    @torch.no_grad()
    def simulated(self, name: str) -> Tensor:
        """The rows that the model multiplies by, to check a file against."""
        place: Any = self.places[name]
        (weight, bias), axes = self._floats_of(place), _row_axes(place)
        if place.alias:
            return place.simulated(as_rows(weight, axes), None)[0]
        return as_rows(place.simulated(weight, bias)[0], axes)

    def _floats_of(self, place: Place) -> tuple[Tensor, Tensor | None]:
        with offloading.loaded(self._placed[place].host):
            return self._placed[place].floats()

    def _holder_of(self, name: str) -> tuple[Any, str]:
        path, _, attribute = name.rpartition(".")
        return self.model.get_submodule(path), attribute


def _row_axes(place: Any) -> tuple[int, ...]:
    return place.read_along[0] if place.alias else (1 - place.layer_type.channel_axis % 2,)


def _check(runner: Runner, target: str, caller: str) -> None:
    model_tree.require_quantizers(runner.places)
    if transformers.dummy_inputs_of(runner.model) is None:
        kind = type(runner.model).__name__
        raise TypeError(f"{caller} needs a model of transformers, but got a {kind}")
    if name := next(iter(adapters.adapters_of(runner.model)), None):
        raise ValueError(f"model has an adapter on {name!r}; merge_and_unload before {caller}")
    for name, place in runner.places.items():
        own = place.prepared_with and place.prepared_with.target_name
        if own != target:
            raise ValueError(
                f"{caller} needs a model from prepare(target={target!r}), but {name!r} "
                + (f"has the target {own!r}" if own else "was placed by hand")
            )
        if changed_by_hand(place):
            raise ValueError(
                f"model has a quantizer of {name!r} that was changed or switched off by hand, "
                f"which {caller} cannot write; use the overrides of prepare"
            )
        if "weight" in vars(place):
            raise ValueError(f"{name!r} has a weight that a hook computes; remove that first")
        if nn.utils.parametrize.is_parametrized(place):
            raise ValueError(f"{name!r} has a parametrized weight; remove that first")


def _run_once(runner: Runner) -> tuple[list[Fold], set[Place]]:
    """With the layers whose float weight is read in place of a call.

    It also shows along which axes modules multiply by their own weights.
    """
    places, used, read = runner.places.items(), set[Any](), set[int]()
    with runner:
        example = runner.batch(transformers.dummy_inputs_of(runner.model), None)
        with (
            listening(lambda use: used.add(use.place)),
            watching(runner.model, lambda call: read.update(map(id, call.tensors))),
        ):
            runner.run(example)
        is_refined = any(each.refined_parts() for _, each in places)
        folds = folds_in(runner, example) if is_refined else []
    if name := next((name for name, each in places if len(each.read_along) > 1), None):
        raise ValueError(f"model multiplies by {name!r} along two axes; leave it in float")
    unused = (each for _, each in places if each.is_whole_layer and each not in used)
    return folds, {each for each in unused if id(each.weight) in read}


def _factors_of_norms(runner: Runner, folds: list[Fold], caller: str) -> dict[Any, Any]:
    """With their offsets. Every other factor must cancel against that of the layer before."""
    left = {
        (place, side): getattr(place, side)
        for place in runner.places.values()
        for side in ("input_factors", "output_factors")
        if side in place.refined_parts()
    }
    norms = {}
    for fold in folds:
        factors = [left.get((each, "input_factors")) for each in fold.readers]
        if factors[0] is None or not all(_are_close(each, factors[0]) for each in factors):
            continue
        by_channel = fold.of_writer(factors[0])
        if not _are_close(by_channel[fold.channels], factors[0]):
            continue
        if fold.offset is not None:
            norms[fold.writer] = fold.offset, by_channel
        elif _are_close(left.get((fold.writer, "output_factors")), 1 / by_channel):
            del left[fold.writer, "output_factors"]
        else:
            continue
        for each in fold.readers:
            del left[each, "input_factors"]
    for name, place in runner.places.items():
        if any(each is place for each, _ in left):
            raise ValueError(
                f"{name!r} has factors that no earlier weight can take, and {caller} has no place "
                "for them. Refine the model for its own target"
            )
    return norms


def _are_close(ours: Tensor | None, theirs: Tensor) -> bool:
    return ours is not None and ours.allclose(theirs.to(ours.device), _MOST_ROUNDING, 0)
