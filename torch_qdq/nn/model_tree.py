"""Finds the modules, places and weights in a model."""

import collections
from collections.abc import Collection
from typing import Any, TypeVar

from torch import nn

from torch_qdq.nn import NumericVerify, Quantizer
from torch_qdq.nn.host import Host, PlacedWeight
from torch_qdq.nn.nonuniform import NonUniformQuantizer
from torch_qdq.nn.place import Place

M = TypeVar("M", bound=nn.Module)
MOST_IN_FLOAT = 0.1  # Of the weights, before that is worth a warning.


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def modules_of(model: nn.Module, kind: type[M]) -> dict[str, M]:
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def names_by_module(model: nn.Module) -> dict[nn.Module, list[str]]:
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    return names


def with_tied_weights(model: nn.Module) -> set[nn.Module]:
    """The modules whose parameter `weight` is also that of another."""
    holders = collections.defaultdict(list)
    for module in model.modules():
        if (weight := dict(module.named_parameters(recurse=False)).get("weight")) is not None:
            holders[weight].append(module)
    return {module for each in holders.values() if len(each) > 1 for module in each}


class LoneQuantizer(Place):
    """Stands for one that was placed by hand, and is no part of the model."""

    def __init__(self, quantizer: Quantizer) -> None:
        super().__init__()
        self.add_quantizer("input", quantizer, is_owner=False)


def places_of(model: nn.Module) -> dict[str, Place]:
    """By the names that users know them by."""
    places: dict[str, Place] = {}
    owned: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, Place):
            owned.update(module.quantizers().values())
            parent = name.rpartition(".")[0]
            places[name if module.alias is None else joined(parent, module.alias)] = module
        elif isinstance(module, NumericVerify):
            owned.add(module.quantizer)
        elif isinstance(module, Quantizer) and module not in owned:
            places[name] = LoneQuantizer(module)
    return places


def placed_weights(model: nn.Module) -> dict[Place, PlacedWeight]:
    hosts = modules_of(model, Host).values()
    return {each.place: each for host in hosts for each in host.placed_weights()}


def missed_weights(model: nn.Module, used: Collection[Any]) -> set[Place]:
    """The places that a run has not used, and that the user would expect it to.

    Most parameters that enter no product are no weights, such as the embeddings of positions.
    They count only if they are many.
    """
    placed = placed_weights(model)
    sizes = {place: sum(t.numel() for t in each.tensors) for place, each in placed.items()}
    unused = {each for each in placed if each not in used}
    are_many = sum(sizes[each] for each in unused if each.alias) > MOST_IN_FLOAT * sum(
        sizes.values()
    )
    return {each for each in unused if are_many or not each.alias}


def trained_places(model: nn.Module) -> list[str]:
    """Those whose weights have changed since `prepare`, other than by loading."""
    placed = placed_weights(model)
    return [
        name
        for name, place in places_of(model).items()
        if place in placed and place.refinement is not None
        if any(map(place.refinement.has_moved, placed[place].tensors[:1]))
    ]


def name_quantizers(model: nn.Module) -> None:
    """So that the errors of those that were placed by hand say where they are."""
    for name, module in model.named_modules():
        if isinstance(module, Quantizer):
            parent = name.rpartition(".")[0]
            has_owner = name and isinstance(model.get_submodule(parent), Place | NumericVerify)
            module.take_name(parent if has_owner else name)


def require_quantizers(found: Collection[object]) -> None:
    if not found:
        raise ValueError("model has no quantizers; pass the result of prepare or prepare_graph")


def refuse_small_floats(model: nn.Module, caller: str, allowed: Collection[str] = ()) -> None:
    for name, quantizer in modules_of(model, NonUniformQuantizer).items():
        if quantizer.format not in allowed:
            taken = " or ".join(["integers", *map(repr, allowed)])
            raise ValueError(
                f"model has the format {quantizer.format!r} in {name!r}, but {caller} takes only "
                f"{taken}"
            )
