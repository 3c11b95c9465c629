"""Finds peft's adapters in a model, and says which of them merge exactly."""

import collections
import math
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from torch_qdq._integration.deferred import when_imported
from torch_qdq.integrations.lora import QuantizedLora, variant_of
from torch_qdq.integrations.offloading import is_offloaded
from torch_qdq.integrations.versions import require
from torch_qdq.nn.layer_types import qualified_name
from torch_qdq.nn.model_tree import modules_of
from torch_qdq.packed.layers import PackedPlace
from torch_qdq.packed.packing import unpack_in_place

# By name, so that peft needs no import.
_ADAPTER = "peft.tuners.tuners_utils.BaseTunerLayer"
_TRAINED_COPY = "peft.utils.other.ModulesToSaveWrapper"
_LORA = {
    f"peft.tuners.lora.layer.{name}"
    for name in ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d")
}


def adapters_of(model: nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if any(qualified_name(each) == _ADAPTER for each in type(module).__mro__)
    }


def modules_of_adapters(model: nn.Module, kind: Any = nn.Module) -> set[nn.Module]:
    """All that merging takes out of the model, for the adapters of one kind."""
    found: set[nn.Module] = set()
    for adapter in adapters_of(model).values():
        if isinstance(adapter, kind):
            found |= set(adapter.modules()) - set(adapter.get_base_layer().modules())
    for module in model.modules():
        if qualified_name(type(module)) == _TRAINED_COPY:
            found.update(module.get_submodule("original_module").modules())
    return found


def merged_modules(model: nn.Module) -> set[nn.Module]:
    """The same, for those that `prepare` has met. Later ones run beside the quantized layers."""
    return modules_of_adapters(model, QuantizedLora)


def check_merges_exactly(
    model: nn.Module, adapters: dict[str, Any], layers: set[nn.Module]
) -> None:
    """`layers` are those that can become a `QuantizedLayer`."""
    if adapters:
        require("peft", "Quantizing a model with adapters")
    owners = collections.Counter(
        each for module in model.modules() for each in module.parameters(recurse=False)
    )
    for name, adapter in adapters.items():
        if problem := _problem(adapter, owners, layers):
            raise ValueError(
                f"model has an adapter on {name!r} that does not merge into its quantized weight "
                f"exactly: {problem}. Merge it first, or leave it in float with overrides"
            )


def caveats(adapters: dict[str, Any], *, learns_ranges: bool) -> Iterator[str]:
    if adapters and learns_ranges:
        yield (
            "peft's checkpoints hold only the adapters, so a run that resumes from one loses what "
            "learn_ranges has trained; save the model's state_dict too"
        )
    for name, adapter in adapters.items():
        if any(getattr(each, "p", 0) for each in adapter.lora_dropout.values()):
            yield (
                f"The adapters' dropout, as on {name!r}, has no effect, as they are merged into "
                "the weights on each call"
            )
            return


def merges_of(model: nn.Module) -> dict[nn.Module, Any]:
    """For each layer that has adapters, the function that adds them to its weight and bias."""
    adapters: Any = modules_of(model, QuantizedLora).values()
    return {each.base_layer: each.merge_adapters for each in adapters}


def trained_adapters(model: nn.Module) -> Iterator[str]:
    """The names of those that have changed since `prepare`, by more than a cast would explain."""
    for name, layer in modules_of(model, QuantizedLora).items():
        now, before = layer.sums(), layer.sums_as_prepared or {}
        if any(not math.isclose(now[k], before[k], rel_tol=2**-7) for k in now.keys() & before):
            yield name


def refuse_unmerged(model: nn.Module, caller: str) -> None:
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLora):
            raise ValueError(f"model has an adapter on {name!r}; merge_and_unload before {caller}")


def let_peft_train_packed_modules() -> None:
    """peft trains a copy of each of its `modules_to_save`, which therefore need float weights."""

    def unpack(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if (
            module is None
            or name != "original_module"
            or qualified_name(type(parent)) != _TRAINED_COPY
        ):
            return
        places = modules_of(module, PackedPlace).values()
        if own := [place.alias for place in places if place.alias]:
            raise ValueError(
                f"modules_to_save has the packed weight {own[0]!r}, which cannot be trained; leave "
                "it in float with the overrides of prepare"
            )
        for layer in places:
            unpack_in_place(layer)

    def register() -> None:
        register_module_module_registration_hook(unpack)

    when_imported("peft.utils.other", register)


def _problem(adapter: Any, owners: collections.Counter[Any], layers: set[nn.Module]) -> str | None:
    if qualified_name(type(adapter)) not in _LORA:
        return f"it is a {qualified_name(type(adapter))}"
    base = adapter.base_layer
    if base not in layers or not isinstance(base.weight, nn.Parameter):
        return "it is on no plain layer with a plain weight"
    if owners[base.weight] > 1:
        return "its weight is tied to another, which merging would change too"
    if getattr(base, "groups", 1) > 1:
        return "its convolution has groups"
    for matrix in adapter.lora_A.values():
        if matrix.weight.is_meta and not is_offloaded(matrix):
            return "it has no data, as when it is added to a layer that is offloaded already"
    for name in adapter.scaling:
        if variant := variant_of(adapter, name):
            return f"{name!r} is a {variant}"
        if adapter.lora_bias[name] and getattr(base, "bias", None) is None:
            return f"{name!r} has lora_bias, but the layer has no bias"
    return None
