"""`prepare`, which quantizes a model layer by layer, without tracing it."""

import warnings
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from torch_qdq._checks import check_choice, check_flags
from torch_qdq.nn import Table
from torch_qdq.nn.layer import quantized_class
from torch_qdq.targets import TARGETS
from torch_qdq.workflow import eligibility, model_tree
from torch_qdq.workflow.prepare import quantizers
from torch_qdq.workflow.prepare.overrides import Overrides, changes_by_layer, overridden
from torch_qdq.workflow.prepare.settings import (
    ActivationSpec,
    Settings,
    WeightSpec,
    checked_options,
)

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
        outputs: Quantizes each layer's output as well, which integer kernels need.
        tables: Turns Sigmoid, Tanh, GELU, SiLU and ELU modules into `Table`s.
    """
    model_tree.check_float_model(model, "prepare")
    check_choice("target", target, TARGETS)
    check_flags(inplace=inplace, embeddings=embeddings)
    options = {"weights": weights, "activations": activations, "learn_ranges": learn_ranges}
    options |= {"outputs": outputs, "tables": tables}
    defaults = Settings(TARGETS[target], **checked_options(options))
    plan = _plan(model, defaults, {} if overrides is None else overrides, embeddings)

    # Otherwise a caller's inference mode would give a model that cannot be trained.
    with torch.inference_mode(False):
        result: Any = model if inplace else model_tree.copy_of(model)
        return _carry_out(plan, result)


def _carry_out(plan: dict[str, Settings], model: nn.Module) -> Any:
    modules, names = dict(model.named_modules()), model_tree.names_by_module(model)
    devices = _devices_by_name(model)
    for name, settings in plan.items():
        module = layer = modules[name]
        if eligibility.is_table_activation(module):
            with devices[name]:
                layer = quantizers.table(settings, module).train(module.training)
            for alias in filter(None, names[module]):
                model.set_submodule(alias, layer)
            model = layer if module is model else model
        else:
            _quantize_layer(module, settings)
        for tensor, quantizer in model_tree.quantizers_of(layer).items():
            quantizer.label = f"The {tensor} quantizer of layer {name!r}"
    _close_fast_paths(model)
    return model


def _plan(
    model: nn.Module, defaults: Settings, overrides: Overrides, embeddings: bool
) -> dict[str, Settings]:
    """The settings of each module that is to change. Every error comes before any change."""
    names = model_tree.names_by_module(model)
    obstacles = {
        layer: obstacle
        for layer, obstacle in eligibility.obstacles(model).items()
        if embeddings or not eligibility.is_embedding(layer)
    }
    in_tables = {table.fn for table in model_tree.modules_of(model, Table).values()}
    activations = [each for each in names if eligibility.is_table_activation(each)]
    candidates = [each for each, obstacle in obstacles.items() if obstacle is None]
    candidates += [each for each in activations if each not in in_tables]
    changes = changes_by_layer(overrides, names, candidates)

    plan, left_out = {}, []
    for module in [*candidates, *(each for each, obstacle in obstacles.items() if obstacle)]:
        name, settings = names[module][0], overridden(defaults, changes[module])
        if eligibility.is_embedding(module):
            settings = replace(settings, activations=None)
        if not (
            settings.weights or settings.activations if module in obstacles else settings.tables
        ):
            continue
        if obstacle := obstacles.get(module):
            left_out.append(f"{name!r} ({obstacle})")
        else:
            plan[name] = settings
    if left_out:
        warnings.warn(f"These layers stay in float: {', '.join(left_out)}", stacklevel=3)
    if not candidates:
        raise ValueError("model has no layer that can be quantized; see torch_qdq.register_layer")
    return plan


def _quantize_layer(layer: Any, settings: Settings) -> None:
    cls, weight = layer.__class__, eligibility.weight_of(layer)
    if nn.utils.parametrize.is_parametrized(layer):
        # torch's class for this one layer has to stay outermost, to be removed later.
        layer.__class__ = type(cls.__name__, (quantized_class(cls.__base__),), dict(vars(cls)))
    else:
        layer.__class__ = quantized_class(cls)
    axis = quantizers.channel_axis_of_activations(weight)
    groups = layer.groups if layer.layer_type.is_transposed_convolution else 1
    with weight.device:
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
        devices[name] = next((each.device for each in module.parameters()), above)
    return devices


def _close_fast_paths(model: nn.Module) -> None:
    """In inference, torch's encoder reads its layers' weights directly unless it finds a hook."""
    for layer in model_tree.modules_of(model, nn.TransformerEncoderLayer).values():
        layer.register_forward_pre_hook(_do_nothing)
    for encoder in model_tree.modules_of(model, nn.TransformerEncoder).values():
        encoder.use_nested_tensor = False


def _do_nothing(*args: Any) -> None:
    pass
