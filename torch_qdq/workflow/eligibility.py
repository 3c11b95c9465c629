"""Which float layers can be quantized, and why the others cannot."""

import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from torch_qdq._groups import has_axis
from torch_qdq.graph import QuantizedGraph
from torch_qdq.nn import QuantizedLayer, Quantizer
from torch_qdq.nn.layer_types import layer_type_of, qualified_name, registered_base
from torch_qdq.workflow.model_tree import joined, modules_of

_TRANSFORMERS_ACTIVATIONS = [
    "FastGELUActivation",
    "GELUActivation",
    "GELUTanh",
    "NewGELUActivation",
    "PytorchGELUTanh",
    "QuickGELUActivation",
    "SiLUActivation",
]
_TABLE_ACTIVATIONS = {
    *map(qualified_name, [nn.Sigmoid, nn.Tanh, nn.GELU, nn.SiLU, nn.ELU]),
    *(f"transformers.activations.{name}" for name in _TRANSFORMERS_ACTIVATIONS),
}


def weight_of(layer: Any) -> Any:
    """Computing a parametrized weight can change state, as spectral_norm does."""
    if nn.utils.parametrize.is_parametrized(layer, "weight"):
        return copy.deepcopy(layer.parametrizations.weight)()
    return getattr(layer, "weight", None)


def is_table_activation(module: nn.Module) -> bool:
    return qualified_name(type(module)) in _TABLE_ACTIVATIONS


def is_embedding(module: nn.Module) -> bool:
    return registered_base(type(module)) is not None and layer_type_of(type(module)).is_embedding


def obstacles(model: nn.Module) -> dict[nn.Module, str | None]:
    """For each float layer of a known type, why it cannot be quantized, or None if it can."""
    read_by_parent = {each.out_proj for each in modules_of(model, nn.MultiheadAttention).values()}
    found: dict[nn.Module, str | None] = {}
    for module in model.modules():
        base = registered_base(type(module))
        if base is None or isinstance(module, QuantizedLayer):
            continue
        weight, axis = weight_of(module), layer_type_of(base).channel_axis
        if module in read_by_parent:
            found[module] = "MultiheadAttention reads its weight and never calls it"
        elif type(module).forward is not base.forward or "forward" in vars(module):  # type: ignore[attr-defined]
            found[module] = f"{type(module).__name__} has a forward of its own; see register_layer"
        elif not (isinstance(weight, Tensor) and weight.is_floating_point()):
            found[module] = "it has no floating-point weight"
        elif not has_axis(weight.dim(), axis):
            found[module] = f"its weight has no axis {axis}"
        elif is_embedding(module) and (module.sparse or module.max_norm is not None):
            found[module] = "it has sparse gradients or a max_norm"
        else:
            found[module] = None
    return found


def float_layers(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The name of each layer or op that stays in float, and why."""
    reasons = obstacles(model)
    traced: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, QuantizedGraph):
            traced.update(module.modules())
            yield from ((joined(name, op), reason) for op, reason in module.float_ops)
        elif module in traced:
            continue
        elif module in reasons:
            asked = (
                "it needs embeddings=True" if is_embedding(module) else "left in float by request"
            )
            yield name, reasons[module] or asked
        elif not isinstance(
            module, QuantizedLayer | Quantizer | nn.utils.parametrize.ParametrizationList
        ) and any(parameter.dim() > 1 for parameter in module.parameters(recurse=False)):
            yield name, f"{type(module).__name__} is not a registered layer type"
