"""Which float layers can be quantized, and why the others cannot."""

import glob
from collections.abc import Iterator

from torch import Tensor, nn

from torch_qdq._groups import has_axis
from torch_qdq.graph import QuantizedGraph
from torch_qdq.integrations import transformers
from torch_qdq.integrations.adapters import merged_modules
from torch_qdq.integrations.offloading import has_replaced_forward
from torch_qdq.nn import QuantizedLayer
from torch_qdq.nn.layer import weight_of
from torch_qdq.nn.layer_types import has_own_forward, layer_type_of, qualified_name, registered_base
from torch_qdq.nn.model_tree import joined, modules_of, places_of
from torch_qdq.nn.place import Place
from torch_qdq.preparation.own_weights import own_weights
from torch_qdq.preparation.patterns import NameIndex
from torch_qdq.readers.modules import WeightReader

# The reasons to stay in float that prepare's options may have caused.
BY_REQUEST = "left in float by request"
NEEDS_EMBEDDINGS = "it needs embeddings=True"
ADDED_LATER = "prepare has not seen it, as when it is added or swapped in later"
NEEDS_STATIC = "its integer kernel needs static ranges"
BY_SETTINGS = BY_REQUEST, NEEDS_EMBEDDINGS, ADDED_LATER, NEEDS_STATIC

_TABLE_ACTIVATIONS = {
    *map(qualified_name, [nn.Sigmoid, nn.Tanh, nn.GELU, nn.SiLU, nn.ELU]),
    *transformers.TABLE_ACTIVATIONS,
}


def is_table_activation(module: object) -> bool:
    return qualified_name(type(module)) in _TABLE_ACTIVATIONS


def is_embedding(module: nn.Module) -> bool:
    return registered_base(type(module)) is not None and layer_type_of(type(module)).is_embedding


def obstacles(model: nn.Module, *, all_weights: bool = False) -> dict[nn.Module, str | None]:
    """For each float layer of a known type, why it cannot be quantized, or None if it can."""
    read_by_parent = {each.out_proj for each in modules_of(model, nn.MultiheadAttention).values()}
    found: dict[nn.Module, str | None] = {}
    for module in model.modules():
        base = registered_base(type(module))
        if base is None or isinstance(module, QuantizedLayer):
            continue
        weight, axis = weight_of(module), layer_type_of(base).channel_axis
        if module in read_by_parent and not all_weights:
            found[module] = (
                "MultiheadAttention reads its weight and never calls it; see all_weights"
            )
        elif has_replaced_forward(module) or (
            has_own_forward(type(module)) and not _can_keep_forward(module)
        ):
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


def _can_keep_forward(layer: nn.Module) -> bool:
    """An embedding has no input to quantize, so any `forward` can run on its quantized weight."""
    return is_embedding(layer) and [name for name, _ in layer.named_parameters()] == ["weight"]


def float_layers(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The name of each layer, weight or op that stays in float, and why."""
    has_readers, prepared = bool(modules_of(model, WeightReader)), places_of(model)
    reasons = obstacles(model, all_weights=has_readers)
    # Models of format 0.1 do not record what prepare saw.
    knows_layers = any(p.prepared_with and p.prepared_with.target_name for p in prepared.values())
    index = NameIndex(name for name, _ in (*model.named_modules(), *model.named_parameters()))
    routing = {
        name for each in transformers.routers(model) for name in index.matching(glob.escape(each))
    }
    router = "it is a router, which takes an override that names it"
    passed = merged_modules(model)
    for name, module in model.named_modules():
        if isinstance(module, QuantizedGraph):
            passed.update(module.modules())
            yield from ((joined(name, op), reason) for op, reason in module.float_ops)
        elif module in passed or isinstance(module, QuantizedLayer):
            continue
        elif module in reasons and not _has_quantized_weights(module):
            if knows_layers and "prepared_with" not in vars(module):
                yield name, ADDED_LATER
            elif has_readers and name in routing:
                yield name, router
            elif is_embedding(module):
                yield name, reasons[module] or NEEDS_EMBEDDINGS
            else:
                yield name, reasons[module] or BY_REQUEST
        elif not (weights := own_weights(module)):
            continue
        elif has_readers or all(each.obstacle for each in weights):
            for weight in weights:
                if (path := joined(name, weight.path)) not in prepared:
                    yield path, router if path in routing else weight.obstacle or BY_REQUEST
        else:
            yield name, f"{type(module).__name__} is not a registered layer type; see all_weights"


def _has_quantized_weights(module: nn.Module) -> bool:
    return any(isinstance(each, Place) and each.alias for each in module.children())
