"""`prepare`, which quantizes a model layer by layer, without tracing it."""

from typing import Any, TypeVar

import torch
from torch import nn

from torch_qdq._checks import check_choice, check_flags
from torch_qdq.integrations import adapters, offloading
from torch_qdq.integrations.lora import lora_class
from torch_qdq.integrations.pretrained.saving import extend_save_pretrained
from torch_qdq.nn import model_tree
from torch_qdq.nn.layer import QuantizedLayer, quantized_class
from torch_qdq.nn.settings import (
    ActivationSpec,
    Settings,
    WeightSpec,
    checked_options,
)
from torch_qdq.preparation import eligibility, quantizers, undo
from torch_qdq.preparation.overrides import Overrides
from torch_qdq.preparation.own_weights import can_read_weights
from torch_qdq.preparation.plan import Plan, plan_for
from torch_qdq.readers import QuantizedWeight
from torch_qdq.readers.modules import reader_class, weights_within_reach
from torch_qdq.targets import TARGETS

M = TypeVar("M", bound=nn.Module)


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
        target: "onnxruntime", "litert" or "litert-reference", whose rounding and codes to use.
        weights: A bit width, a format such as "e4m3" or "mxfp4", a `WeightSpec`, or None for float.
        activations: The same for each layer's input, with an `ActivationSpec`.
        learn_ranges: Gives each range a parameter for the optimizer.
        overrides: Maps names or patterns such as "blocks.*.mlp" to None for float, a bit width,
            a format or a dict of these options. A name covers all that its module holds. Later ones
            win. A bare width or format changes only that, so float tensors stay in float.
        inplace: Changes `model` and not a copy.
        embeddings: Quantizes the weights of `nn.Embedding` too, with a scale for each row.
        all_weights: Also quantizes the weights that a module puts into a product by itself, as
            fused experts, `nn.MultiheadAttention` and recurrent layers do. Routers stay in float.
        outputs: Quantizes each layer's output as well, which integer kernels need.
        tables: Turns Sigmoid, Tanh, GELU, SiLU and ELU modules into `Table`s.
    """
    float_model = undo.float_view(model)
    model_tree.check_float_model(float_model, "prepare")
    check_choice("target", target, TARGETS)
    check_flags(inplace=inplace, embeddings=embeddings, all_weights=all_weights)
    options = {"weights": weights, "activations": activations, "learn_ranges": learn_ranges}
    options |= {"outputs": outputs, "tables": tables}
    defaults = Settings(TARGETS[target], **checked_options(options))
    plan = plan_for(
        float_model, defaults, {} if overrides is None else overrides, embeddings, all_weights
    )

    # Otherwise a caller's inference mode would give a model that cannot be trained.
    with torch.inference_mode(False):
        result: Any = undo.made_float(model) if inplace else model_tree.copy_of(float_model)
        result = _carry_out(plan, result, target)
    if all_weights:
        _make_readers(result)
    extend_save_pretrained(result)
    return result


def _carry_out(plan: Plan, model: nn.Module, target: str) -> Any:
    modules, names = dict(model.named_modules()), model_tree.names_by_module(model)
    devices = _devices_by_name(model)
    for layer in eligibility.obstacles(model):
        vars(layer)["prepared_with"] = None

    def note(layer: nn.Module, name: str, settings: Settings) -> None:
        vars(layer)["prepared_with"] = {"target": target, **settings.as_plain_data()}
        for tensor, quantizer in model_tree.quantizers_of(layer).items():
            quantizer.label = f"The {tensor} quantizer of layer {name!r}"

    for name, settings in plan.layers.items():
        module = layer = modules[name]
        if eligibility.is_table_activation(module):
            with devices[name]:
                layer = quantizers.table(settings, module).train(module.training)
            for alias in filter(None, names[module]):
                model.set_submodule(alias, layer)
            model = layer if module is model else model
        else:
            _quantize_layer(module, settings)
        note(layer, name, settings)
    for (name, path), settings in plan.weights.items():
        note(
            _quantize_weight(modules[name], path, settings), model_tree.joined(name, path), settings
        )
    for name in plan.adapters:
        model_tree.change_class(modules[name], lora_class)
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
            model_tree.change_class(module, reader_class)


def _quantize_weight(module: nn.Module, path: str, settings: Settings) -> QuantizedWeight:
    weight = module.get_parameter(path)
    layer = QuantizedWeight(path, is_stack=weight.dim() > 2)
    with offloading.execution_device(module) or weight.device:
        made = {
            "input": quantizers.activation_quantizer(settings, -1),
            "weight": quantizers.quantizer_of_rows(settings),
        }
    for tensor, quantizer in made.items():
        if quantizer is not None:
            layer.add_quantizer(tensor, quantizer, is_owner=True)
    module.add_module(f"{path.replace('.', '_')}_quantizers", layer.train(module.training))
    return layer


def _quantize_layer(layer: Any, settings: Settings) -> None:
    weight = eligibility.weight_of(layer)
    model_tree.change_class(layer, quantized_class)
    axis = quantizers.channel_axis_of_activations(weight)
    groups = layer.groups if layer.layer_type.is_transposed_convolution else 1
    with offloading.execution_device(layer) or weight.device:
        made = {
            "input": quantizers.activation_quantizer(settings, axis),
            "weight": quantizers.weight_quantizer(
                settings, weight, layer.layer_type.channel_axis, groups
            ),
            "output": quantizers.activation_quantizer(settings, axis) if settings.outputs else None,
        }
    for tensor, quantizer in made.items():
        setattr(layer, f"{tensor}_quantizer", quantizer and quantizer.train(layer.training))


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
