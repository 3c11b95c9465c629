"""Puts quantizers into a model."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from torch_qdq._checks import check_choice, check_flags, check_type
from torch_qdq.nn import QuantizedLayer, Table
from torch_qdq.nn.layer import quantized_class
from torch_qdq.workflow import survey
from torch_qdq.workflow.overrides import Overrides, check_patterns, checked_overrides, settings_for
from torch_qdq.workflow.settings import (
    TARGETS,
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
    weights: int | WeightSpec | None = 8,
    activations: int | ActivationSpec | None = 8,
    learn_ranges: bool = False,
    overrides: Overrides | None = None,
    inplace: bool = False,
    outputs: bool = False,
    tables: bool = False,
) -> M:
    """Returns the model with its Linear, convolution and registered layers quantized.

    Layers keep their class, attributes and parameters. Call `calibrate` before running it.

    Args:
        model: A float model. It is not traced or run.
        target: "onnxruntime", "litert" or "litert-reference", whose rounding and codes to use.
        weights: A bit width, a `WeightSpec`, or None for float.
        activations: For each layer's input: a bit width, an `ActivationSpec`, or None for float.
        learn_ranges: Gives each range a parameter for the optimizer.
        overrides: Maps names or patterns such as "blocks.*.mlp" to None for float, a bit width,
            or a dict of these options. A name covers all that its module holds. Later ones win.
        inplace: Changes `model` and not a copy.
        outputs: Quantizes each layer's output as well, which integer kernels need.
        tables: Turns Sigmoid, Tanh, GELU, SiLU and ELU modules into `Table`s.
    """
    _check_model(model)
    check_choice("target", target, TARGETS)
    check_flags(inplace=inplace)
    options = {"weights": weights, "activations": activations, "learn_ranges": learn_ranges}
    options |= {"outputs": outputs, "tables": tables}
    defaults = Settings(TARGETS[target], **checked_options(options))
    plan = _plan(model, defaults, {} if overrides is None else overrides)

    result: Any = model if inplace else survey.copy_of(model)
    modules = dict(result.named_modules())
    for name, settings in plan.items():
        module = layer = modules[name]
        if survey.is_table_activation(module):
            layer = settings.table(module).train(module.training)
            layer.to(_device_near(result, name))
            result = survey.replace_module(result, module, layer)
        else:
            _quantize_layer(module, settings)
        for tensor, quantizer in survey.quantizers_of(layer).items():
            quantizer.label = f"The {tensor} quantizer of layer {name!r}"
    _close_fast_paths(result)
    return result


def _check_model(model: nn.Module) -> None:
    if survey.unwrapped(model) is not model:
        raise ValueError(f"model is a {type(model).__name__}; call prepare before wrapping it")
    if prepared := survey.modules_of(model, QuantizedLayer):
        raise ValueError(f"model is prepared already: layer {next(iter(prepared))!r} is quantized")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"model has a lazy parameter, {name!r}; run the model once first")


def _plan(model: nn.Module, defaults: Settings, overrides: Overrides) -> dict[str, Settings]:
    """The settings of each module that is to change. Every error comes before any change."""
    check_type("overrides", overrides, Mapping)
    names, obstacles = survey.names_by_module(model), survey.obstacles(model)
    in_tables = {table.fn for table in survey.modules_of(model, Table).values()}
    activations = [each for each in names if survey.is_table_activation(each)]
    candidates = [each for each, obstacle in obstacles.items() if obstacle is None]
    candidates += [each for each in activations if each not in in_tables]
    # Anything can be left in float, but only these can be given other settings.
    candidate_names = [name for module in candidates for name in names[module]]
    every_name = [name for aliases in names.values() for name in aliases]
    for pattern, value in overrides.items():
        check_patterns("overrides", [pattern], every_name if value is None else candidate_names)
    changes = checked_overrides(overrides, defaults)

    plan, left_out = {}, []
    for module in [*candidates, *(each for each, obstacle in obstacles.items() if obstacle)]:
        name, settings = names[module][0], settings_for(names[module], defaults, changes)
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
    cls, weight = layer.__class__, survey.weight_of(layer)
    if nn.utils.parametrize.is_parametrized(layer):
        # torch's class for this one layer has to stay outermost, to be removed later.
        layer.__class__ = type(cls.__name__, (quantized_class(cls.__base__),), dict(vars(cls)))
    else:
        layer.__class__ = quantized_class(cls)
    has_tokens = weight.dim() == 2
    quantizers = {
        "input": settings.activation_quantizer(has_tokens=has_tokens),
        "weight": settings.weight_quantizer(weight, layer.layer_type.channel_axis),
        "output": settings.activation_quantizer(has_tokens=has_tokens)
        if settings.outputs
        else None,
    }
    for tensor, quantizer in quantizers.items():
        if quantizer is not None:
            quantizer.to(weight.device).train(layer.training)
        setattr(layer, f"{tensor}_quantizer", quantizer)


def _device_near(model: nn.Module, name: str) -> Any:
    """That of the closest module above `name` with a parameter, or None."""
    while name:
        name = name.rpartition(".")[0]
        for parameter in model.get_submodule(name).parameters():
            return parameter.device
    return None


def _close_fast_paths(model: nn.Module) -> None:
    """In inference, torch's encoder reads its layers' weights directly unless it finds a hook."""
    for layer in survey.modules_of(model, nn.TransformerEncoderLayer).values():
        layer.register_forward_pre_hook(_do_nothing)
    for encoder in survey.modules_of(model, nn.TransformerEncoder).values():
        encoder.use_nested_tensor = False


def _do_nothing(*args: Any) -> None:
    pass
