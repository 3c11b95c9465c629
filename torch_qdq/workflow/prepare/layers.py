"""`prepare`, which quantizes a model layer by layer, without tracing it."""

import collections
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from torch_qdq._checks import check_choice, check_flags, check_type
from torch_qdq.nn import QuantizedLayer, Table
from torch_qdq.nn.layer import quantized_class
from torch_qdq.targets import TARGETS
from torch_qdq.workflow import eligibility, model_tree
from torch_qdq.workflow.patterns import NameIndex
from torch_qdq.workflow.prepare.overrides import Change, Overrides, checked_change, overridden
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
    weights: int | WeightSpec | None = 8,
    activations: int | ActivationSpec | None = 8,
    learn_ranges: bool = False,
    overrides: Overrides | None = None,
    inplace: bool = False,
    outputs: bool = False,
    tables: bool = False,
) -> M:
    """Returns the model with its Linear, convolution and registered layers quantized.

    A layer becomes a subclass of its own class, and keeps its attributes and parameters. Call
    `calibrate` before running the model.

    Args:
        model: A float model. It is not traced or run.
        target: "onnxruntime", "litert" or "litert-reference", whose rounding and codes to use.
        weights: A bit width, a `WeightSpec`, or None for float.
        activations: For each layer's input: a bit width, an `ActivationSpec`, or None for float.
        learn_ranges: Gives each range a parameter for the optimizer.
        overrides: Maps names or patterns such as "blocks.*.mlp" to None for float, a bit width,
            or a dict of these options. A name covers all that its module holds. Later ones win.
            A bare width changes only widths, so under `weights=None` the weights stay in float.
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
                layer = settings.table(module).train(module.training)
            for alias in filter(None, names[module]):
                model.set_submodule(alias, layer)
            model = layer if module is model else model
        else:
            _quantize_layer(module, settings)
        for tensor, quantizer in model_tree.quantizers_of(layer).items():
            quantizer.label = f"The {tensor} quantizer of layer {name!r}"
    _close_fast_paths(model)
    return model


def _check_model(model: nn.Module) -> None:
    if model_tree.unwrapped(model) is not model:
        raise ValueError(f"model is a {type(model).__name__}; call prepare before wrapping it")
    if prepared := model_tree.modules_of(model, QuantizedLayer):
        raise ValueError(f"model is prepared already: layer {next(iter(prepared))!r} is quantized")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"model has a lazy parameter, {name!r}; run the model once first")


def _plan(model: nn.Module, defaults: Settings, overrides: Overrides) -> dict[str, Settings]:
    """The settings of each module that is to change. Every error comes before any change."""
    check_type("overrides", overrides, Mapping)
    names, obstacles = model_tree.names_by_module(model), eligibility.obstacles(model)
    in_tables = {table.fn for table in model_tree.modules_of(model, Table).values()}
    activations = [each for each in names if eligibility.is_table_activation(each)]
    candidates = [each for each, obstacle in obstacles.items() if obstacle is None]
    candidates += [each for each in activations if each not in in_tables]
    changes = _changes_by_module(overrides, names, candidates)

    plan, left_out = {}, []
    for module in [*candidates, *(each for each, obstacle in obstacles.items() if obstacle)]:
        name, settings = names[module][0], overridden(defaults, changes[module])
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


def _changes_by_module(
    overrides: Overrides, names: dict[nn.Module, list[str]], candidates: list[nn.Module]
) -> dict[nn.Module, list[Change]]:
    """In the overrides' order. A shared module has several names, and any of them may match."""
    modules = {name: module for module, aliases in names.items() for name in aliases}
    everything = NameIndex(modules)
    # Anything can be left in float, but only these can be given other settings.
    quantizable = NameIndex(name for module in candidates for name in names[module])
    changes = collections.defaultdict(list)
    for pattern, value in overrides.items():
        (everything if value is None else quantizable).checked("overrides", pattern)
        change = checked_change(pattern, value)
        for module in {modules[name] for name in everything.matching(pattern)}:
            changes[module].append(change)
    return changes


def _quantize_layer(layer: Any, settings: Settings) -> None:
    cls, weight = layer.__class__, eligibility.weight_of(layer)
    if nn.utils.parametrize.is_parametrized(layer):
        # torch's class for this one layer has to stay outermost, to be removed later.
        layer.__class__ = type(cls.__name__, (quantized_class(cls.__base__),), dict(vars(cls)))
    else:
        layer.__class__ = quantized_class(cls)
    has_tokens = weight.dim() == 2
    with weight.device:
        quantizers = {
            "input": settings.activation_quantizer(has_tokens=has_tokens),
            "weight": settings.weight_quantizer(layer, weight),
            "output": settings.activation_quantizer(has_tokens=has_tokens)
            if settings.outputs
            else None,
        }
    for tensor, quantizer in quantizers.items():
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
