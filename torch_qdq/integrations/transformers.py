"""What we know of the classes of transformers. They go by name, so that it needs no import."""

from typing import Any

from torch import nn

from torch_qdq.nn.layer_types import register_transposed_linear
from torch_qdq.nn.model_tree import joined
from torch_qdq.readers.products import PRODUCTS

_ACTIVATIONS = "FastGELU GELU NewGELU QuickGELU SiLU"
TABLE_ACTIVATIONS = {
    f"transformers.activations.{name}"
    for name in (
        *(f"{each}Activation" for each in _ACTIVATIONS.split()),
        "GELUTanh",
        "PytorchGELUTanh",
    )
}

# Each says that hooks are installed, and has to stay for as long as they do.
HOOK_FLAGS = {"_output_capturing_hooks_installed"}

register_transposed_linear("transformers.pytorch_utils.Conv1D")
PRODUCTS["grouped_mm_fallback"] = ("input", "weight", "offs"), PRODUCTS["_grouped_mm"][1]


def is_theirs(module: nn.Module) -> bool:
    """Also code from the hub, which is in `transformers_modules`."""
    return type(module).__module__.startswith("transformers")


def routers(model: nn.Module) -> set[str]:
    """The names of the modules that choose among experts."""
    found = set()
    for prefix, module in model.named_modules():
        if is_theirs(module):
            names = dict(module.named_children()).keys()
            if any("expert" in name for name in names):
                found |= {
                    joined(prefix, n) for n in names & {"gate", "router", "shared_expert_gate"}
                }
            if type(module).__name__.endswith("Router"):
                found.add(prefix)
    return found - {""}


def is_stack_of_experts(module: nn.Module, parameter: Any) -> bool:
    """Whether that parameter of the module has a matrix for each expert."""
    return "Expert" in type(module).__name__ and parameter.dim() == 3


def embedding_and_head(model: Any) -> set[nn.Module]:
    """The layers that take tokens and that give their logits, without any adapter around them."""
    if not hasattr(model, "get_input_embeddings"):
        return set()
    ends = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
    return {layer for each in ends for layer in each.modules()}


def beside_the_language_model(model: nn.Module) -> set[nn.Module]:
    """The modules that a model of several modalities has for the others, such as a vision tower."""
    parents = (each for each in model.modules() if "language_model" in dict(each.named_children()))
    if (parent := next(parents, None)) is None:
        return set()
    own = {parent, *parent.get_submodule("language_model").modules(), *embedding_and_head(model)}
    return set(parent.modules()) - own


def summed_axis_of_experts(module: nn.Module) -> int | None:
    """That of their stacked weights, if the module says."""
    is_transposed = getattr(module, "is_transposed", None) if is_theirs(module) else None
    return None if is_transposed is None else -2 if is_transposed else -1


def model_type_of(model: Any) -> str | None:
    return getattr(getattr(model, "config", None), "model_type", None)


def rope_parameters_of(model: Any) -> list[dict[str, Any]]:
    """Those of its rotary embedding, for each kind of layer."""
    config = model.config.get_text_config()
    found = getattr(config, "rope_parameters", None) or {}
    if not found and hasattr(config, "rope_theta"):  # Before version 5.
        found = getattr(config, "rope_scaling", None) or {}
        found = {"rope_type": found.get("type", "default"), "rope_theta": config.rope_theta} | found
    return [found] if "rope_theta" in found else [*filter(None, found.values())]


def dummy_inputs_of(model: Any) -> dict[str, Any] | None:
    """The keyword arguments that a model offers for a trial run."""
    inputs = getattr(model, "dummy_inputs", None)
    if not inputs or model.device.type == "meta":  # An offloaded model moves them by itself.
        return inputs
    return {name: each.to(model.device) for name, each in inputs.items()}


def has_no_classes(model: Any) -> bool:
    """Whether its `logits` are values that no softmax reads."""
    kind = getattr(getattr(model, "config", None), "problem_type", None)
    return kind in ("regression", "multi_label_classification")
