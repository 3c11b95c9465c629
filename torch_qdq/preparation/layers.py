"""`prepare`, which quantizes a model layer by layer, without tracing it."""

from typing import Any, TypeVar

import torch
from torch import nn

from torch_qdq._checks import check_choice, check_flags
from torch_qdq.integrations import adapters, offloading
from torch_qdq.integrations.lora import QuantizedLora
from torch_qdq.integrations.pretrained.saving import extend_save_pretrained
from torch_qdq.nn import model_tree
from torch_qdq.nn.host import add_refinement, follow_ties
from torch_qdq.nn.layer import QuantizedLayer, weight_of
from torch_qdq.nn.mixins import mix_in
from torch_qdq.nn.place import Place
from torch_qdq.nn.settings import (
    ActivationSpec,
    Settings,
    WeightSpec,
    checked_settings,
)
from torch_qdq.preparation import eligibility, quantizers
from torch_qdq.preparation.gguf import GgufRules
from torch_qdq.preparation.overrides import Overrides
from torch_qdq.preparation.own_weights import can_read_weights
from torch_qdq.preparation.plan import Plan, plan_for
from torch_qdq.preparation.rules import Rules
from torch_qdq.preparation.vllm import VllmRules
from torch_qdq.readers.modules import WeightReader, weights_within_reach
from torch_qdq.run import models
from torch_qdq.targets import TARGETS

M = TypeVar("M", bound=nn.Module)
_RULES: dict[str, type[Rules]] = {"gguf": GgufRules, "vllm": VllmRules}


def prepare(
    model: M,
    *,
    target: str = "onnxruntime",
    weights: int | str | WeightSpec | None = 8,
    activations: int | str | ActivationSpec | None = 8,
    learn_ranges: bool = False,
    overrides: Overrides | None = None,
    inplace: bool = False,
    embeddings: bool = False,
    all_weights: bool = False,
    outputs: bool = False,
    tables: bool = False,
) -> M:
    """Returns the model with its Linear, convolution and registered layers quantized.

    A layer becomes a subclass of its own class, and keeps its attributes and parameters. Call
    `calibrate` before running the model.

    Args:
        model: A float model. It is not traced or run.
        target: "onnxruntime", "litert", "litert-reference", "gguf" or "vllm", whose rounding and
            codes to use. The last two refuse what their files cannot hold.
        weights: A bit width, a format such as "e4m3" or "q4_0", a `WeightSpec`, or None for float.
        activations: The same for each layer's input, with an `ActivationSpec`.
        learn_ranges: Gives each range a parameter for the optimizer.
        overrides: Maps names or patterns such as "blocks.*.mlp" to None for float, a bit width,
            a format or a dict of these options. A name covers all that its module holds. Later ones
            win. A bare width or format changes only that, so float tensors stay in float.
        inplace: Changes `model` and not a copy.
        embeddings: Quantizes the weights of `nn.Embedding` too, with a scale for each row.
        all_weights: Also quantizes the weights that a module puts into a product by itself, as
            fused experts, `nn.MultiheadAttention` and recurrent layers do. The routers of
            transformers stay in float.
        outputs: Quantizes each layer's output as well, which integer kernels need.
        tables: Turns Sigmoid, Tanh, GELU, SiLU and ELU modules into `Table`s.
    """
    models.check_float_model(model, "prepare")
    check_flags(inplace=inplace, embeddings=embeddings, all_weights=all_weights)
    options = {"weights": weights, "activations": activations, "learn_ranges": learn_ranges}
    check_choice("target", target, TARGETS)
    rules = _RULES.get(target, Rules)(model, embeddings=embeddings, all_weights=all_weights)
    defaults = checked_settings(target, outputs=outputs, tables=tables, **rules.options_of(options))
    plan = plan_for(model, defaults, {} if overrides is None else overrides, rules)

    # Otherwise a caller's inference mode would give a model that cannot be trained.
    with torch.inference_mode(False):
        result = _carry_out(plan, model if inplace else models.copy_of(model))
        rules.finish(result)
    if rules.all_weights:
        _make_readers(result)
    placed_weights = model_tree.placed_weights(result).values()
    for placed in placed_weights:
        add_refinement(placed, offloading.execution_device(placed.host))
    follow_ties(result, placed_weights)
    model_tree.name_quantizers(result)
    extend_save_pretrained(result)
    return result


def _carry_out(plan: Plan, model: nn.Module) -> Any:
    modules, names = dict(model.named_modules()), model_tree.names_by_module(model)
    devices = _devices_by_name(model)
    for layer in eligibility.obstacles(model):
        vars(layer)["prepared_with"] = None

    def note(place: Place, name: str, settings: Settings) -> None:
        place.prepared_with = settings
        for role, quantizer in place.quantizers().items():
            quantizer.label = f"The {role} quantizer of layer {name!r}"

    for name, settings in plan.layers.items():
        module = modules[name]
        if eligibility.is_table_activation(module):
            with devices[name]:
                table = quantizers.table(settings, module).train(module.training)
            for alias in filter(None, names[module]):
                model.set_submodule(alias, table)
            model = table if module is model else model
            note(table, name, settings)
        else:
            note(_quantize_layer(module, settings), name, settings)
    for (name, path), settings in plan.weights.items():
        place = _quantize_weight(modules[name], path, settings)
        note(place, model_tree.joined(name, path), settings)
    for name in plan.adapters:
        adapter = mix_in(modules[name], QuantizedLora)
        adapter.sums_as_prepared = adapter.sums()
    _close_fast_paths(model)
    return model


def _make_readers(model: nn.Module) -> None:
    """Only running a module would show whether it reads the weights of the layers that it holds."""
    float_layers = (m for m in eligibility.obstacles(model) if not eligibility.is_embedding(m))
    in_float = {each for layer in float_layers for each in layer.parameters(recurse=False)}
    for layer in model_tree.modules_of(model, QuantizedLayer).values():
        # A reader knows a weight by its identity, which neither a tied nor a computed one has.
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        layer.has_reader = weight is not None and weight not in in_float
    of_adapters = adapters.modules_of_adapters(model)
    for module in model.modules():
        if module in of_adapters or not can_read_weights(module):
            continue
        if type(module).forward is not nn.Sequential.forward and weights_within_reach(module):
            mix_in(module, WeightReader)


def _quantize_weight(module: nn.Module, path: str, settings: Settings) -> Place:
    place = Place(path).train(module.training)
    with offloading.execution_device(module) or module.get_parameter(path).device:
        place.add_quantizer("input", quantizers.activation_quantizer(settings, -1))
        place.add_quantizer("weight", quantizers.quantizer_of_rows(settings))
    place.activation_axis = -1
    module.add_module(f"{path.replace('.', '_')}_quantizers", place)
    return place


def _quantize_layer(module: Any, settings: Settings) -> Place:
    weight, layer = weight_of(module), mix_in(module, QuantizedLayer)
    axis, kind = quantizers.channel_axis_of_activations(weight), layer.layer_type
    groups = module.groups if kind.is_transposed_convolution else 1
    with offloading.execution_device(layer) or weight.device:
        layer.add_quantizer("input", quantizers.activation_quantizer(settings, axis))
        layer.add_quantizer(
            "weight", quantizers.weight_quantizer(settings, weight, kind.channel_axis, groups)
        )
        outputs = quantizers.activation_quantizer(settings, axis) if settings.outputs else None
        layer.add_quantizer("output", outputs)
    layer.refinement = None
    return layer


def _devices_by_name(model: nn.Module) -> dict[str, torch.device]:
    """That of a module's first parameter, or else that of the module above it."""
    devices: dict[str, torch.device] = {}
    for name, module in model.named_modules():
        above = devices.get(name.rpartition(".")[0]) or torch.get_default_device()
        own = next((each.device for each in module.parameters()), above)
        devices[name] = offloading.execution_device(module) or own
    return devices


def _close_fast_paths(model: nn.Module) -> None:
    """In inference, torch's encoder reads its layers' weights directly unless it finds a hook."""
    for layer in model_tree.modules_of(model, nn.TransformerEncoderLayer).values():
        layer.register_forward_pre_hook(_do_nothing)
    for encoder in model_tree.modules_of(model, nn.TransformerEncoder).values():
        encoder.use_nested_tensor = False


def _do_nothing(*args: Any) -> None:
    pass
