"""A module that holds the float weights of some places. Each front end has one kind."""

import collections
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq._compat import remove_load_hooks
from torch_qdq.nn import migration
from torch_qdq.nn.mixins import Mixin
from torch_qdq.nn.place import Parameters, Place
from torch_qdq.nn.refinement import Refinement, differs


@dataclass(frozen=True, eq=False)
class PlacedWeight:
    """A place's float weight.

    Attributes:
        sources: The names within `host` of the matrices that it is made from.
        floats: Gives it and its bias.
        groups: Those of its linear or convolution. None if it is of another kind.
    """

    place: Place
    host: "Host"
    sources: list[str]
    floats: Callable[[], Parameters]
    groups: int | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [self.host.get_parameter(name) for name in self.sources]


class Host(Mixin):
    def placed_weights(self) -> list[PlacedWeight]:
        return []

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        placed = [each for each in self.placed_weights() if each.place.refinement is not None]
        migration.forget_for_old_ranges(self, [each.place for each in placed], state_dict, prefix)
        for each in placed:
            if each.place.refinement is not None and each.sources:
                incoming = state_dict.get(prefix + each.sources[0])
                each.place.refinement.meet_weight(each.tensors[0], incoming)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if migration.has_old_places(self):
            placed = self.placed_weights()
            for each in placed:
                add_refinement(each)
            migration.take_old_refinements([each.place for each in placed])


def follow_ties(model: nn.Module, weights: Iterable[PlacedWeight]) -> None:
    """A checkpoint may have a tied weight only under the name of another module."""
    holders: dict[Tensor, list[Any]] = collections.defaultdict(list)
    for module in model.modules():
        for name, each in module.named_parameters(recurse=False):
            holders[each].append((module, name))
    for placed in weights:
        if placed.place.refinement is not None and placed.sources:
            own = placed.host.get_submodule(placed.sources[0].rpartition(".")[0])
            for module, name in holders[placed.tensors[0]]:
                if module is not own:
                    hook = partial(_meet_tied_weight, placed.place.refinement, name)
                    module.register_load_state_dict_pre_hook(hook)


def unfollow_ties(model: nn.Module) -> None:
    """For places that have given up their refinements, which those hooks would keep in memory."""
    for module in model.modules():
        remove_load_hooks(module, lambda hook: getattr(hook, "func", None) is _meet_tied_weight)


def _meet_tied_weight(
    refinement: Refinement, name: str, module: nn.Module, state: Any, prefix: str, *_: Any
) -> None:
    """Pickled models refer to it by this name."""
    present, incoming = getattr(module, name), state.get(prefix + name)
    fits = isinstance(incoming, Tensor) and incoming.shape == present.shape and not incoming.is_meta
    if fits and differs(present, incoming):
        refinement.meet_weight(present, incoming)


@torch.inference_mode(False)
@torch.no_grad()
def add_refinement(placed: PlacedWeight, device: torch.device | None = None) -> None:
    """Gives a place room for what `refine` may find, and says where its channels are."""
    place, (weight, bias), shapes = placed.place, placed.floats(), {}
    if placed.groups is not None and (
        weight.dim() == 2 or (weight.dim() > 2 and not place.is_transposed)
    ):
        outputs, inputs, *kernel = weight.T.shape if place.is_transposed else weight.shape
        inputs, ones = inputs * placed.groups, [1] * len(kernel)
        shapes = {"input_factors": (inputs, *ones), "column_factors": (inputs,)}
        shapes |= {"row_factors": (outputs,)} | ({} if bias is None else {"bias_shift": (outputs,)})
        shapes |= {"output_factors": (outputs, *ones)} if place.is_whole_layer else {}
        place.activation_axis = -1 - len(kernel)
        place.takes_factors |= not place.is_whole_layer
    if place.weight_quantizer is not None:
        # Never on the meta device, from which a float checkpoint would not take it.
        with device or (torch.device("cpu") if weight.is_meta else weight.device):
            source = next(iter(placed.tensors), weight.new_empty(0))
            place.refinement = Refinement(place.weight_quantizer, weight.shape, source, **shapes)
        place.refinement.train(place.training)
