"""Finds the layers that vLLM runs as one, and gives their weights one range."""

import re
from typing import Any

import torch
from torch import nn

from torch_qdq._groups import finite_range
from torch_qdq.integrations import adapters, offloading
from torch_qdq.nn.model_tree import joined
from torch_qdq.nn.refinement import ROUNDING, Refinement, has_values
from torch_qdq.nn.vllm_weights import SharedRange

_OURS = re.compile(r"\.(weight_quantizer|refinement)\.")
# By their names within one module of transformers.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def fused_layers(model: nn.Module) -> list[tuple[nn.Module, dict[str, Any]]]:
    """Each set by its layers' names, without their adapters, and with the module that holds it."""
    bases = {each: each.get_base_layer() for each in adapters.adapters_of(model).values()}
    found = []
    for prefix, parent in model.named_modules():
        children = {name: bases.get(each, each) for name, each in parent.named_children()}
        for names in _FUSED:
            layers = {
                joined(prefix, name): children[name]
                for name in names
                if isinstance(children.get(name), nn.Linear)
            }
            if len(layers) > 1 and len({each.in_features for each in layers.values()}) == 1:
                found.append((parent, layers))
    return found


def sharing_layers(model: nn.Module) -> list[dict[str, Any]]:
    """The sets whose weights have one range."""
    return [
        layers
        for _, layers in fused_layers(model)
        if all(
            isinstance(getattr(e, "weight_quantizer", None), SharedRange) for e in layers.values()
        )
    ]


@torch.no_grad()
def fit_shared_ranges(model: nn.Module) -> None:
    """To the weights as they are now, unless `refine` has rounded those on the present grid."""
    merges = adapters.merges_of(model)

    def ends_of(layer: Any) -> Any:
        with offloading.loaded(layer):
            if not (has_values(layer.weight) and layer.weight.dim() == 2):  # Or it is a shard.
                return None
            floats = layer.weight, layer.bias
            weight, _, _ = layer.refined(*(merges[layer](*floats) if layer in merges else floats))
        return torch.cat(finite_range(weight, None, None)).cpu()

    for layers in (each.values() for each in sharing_layers(model)):
        if any(each.refinement and _is_rounded(each.refinement) for each in layers):
            continue
        found = [ends_of(each) for each in layers]
        if all(each is not None for each in found):
            for layer in layers:
                layer.weight_quantizer.ends.copy_(torch.stack(torch.cat(found).aminmax()))


def _is_rounded(refinement: Refinement) -> bool:
    return not set(ROUNDING).isdisjoint(refinement.parts_in_use())


def follow_float_checkpoints(parent: nn.Module) -> None:
    """One brings other weights, and no range for them."""
    parent.register_load_state_dict_pre_hook(_note_ranges)
    parent.register_load_state_dict_post_hook(_fit_to_new_weights)


def _refinements_in(parent: nn.Module) -> list[Any]:
    return [layer.refinement for layers in sharing_layers(parent) for layer in layers.values()]


def _note_ranges(parent: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """An earlier shard may have had them. Pickled models refer to both hooks by name."""
    are_here = any(key.startswith(prefix) and _OURS.search(key) for key in state)
    came_first = any(each.awaits_weight for each in _refinements_in(parent))
    vars(parent)["is_given_ranges"] = are_here or came_first


def _fit_to_new_weights(parent: nn.Module, *_: Any) -> None:
    is_given = vars(parent).pop("is_given_ranges")
    if not is_given and any(each.meets_weight for each in _refinements_in(parent)):
        fit_shared_ranges(parent)
