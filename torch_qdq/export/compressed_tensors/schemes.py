"""From the settings of the layers to the `quantization_config` of config.json."""

import collections
import re
from typing import Any

import compressed_tensors
import torch
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from torch import nn

from torch_qdq.export.checkpoint import Checkpoint
from torch_qdq.integrations import transformers
from torch_qdq.integrations.stored_names import StoredNames
from torch_qdq.nn.settings import ActivationSpec, Settings, WeightSpec

_FP8 = WeightSpec(format="e4m3")
_OF_FORMAT: dict[str | None, dict[str, Any]] = {
    "nvfp4": {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
    "mxfp4": {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8},
}


def scheme_of(settings: Settings) -> QuantizationScheme:
    """Without its targets."""
    assert settings.weights is not None
    inputs = settings.activations and _of_inputs(settings.activations)
    scheme = QuantizationScheme(
        targets=[], weights=_of_weights(settings.weights), input_activations=inputs
    )
    scheme.format = infer_module_format(nn.Linear, scheme)
    return scheme


def quantization_config(checkpoint: Checkpoint, stored: StoredNames) -> dict[str, Any]:
    targets: dict[str, list[str]] = collections.defaultdict(list)
    for name, place in checkpoint.places.items():
        assert place.prepared_with is not None
        names_of = _names_of_layer if place.is_whole_layer else _patterns_of_experts
        targets[scheme_of(place.prepared_with).model_dump_json()] += names_of(name, stored)
    schemes = [QuantizationScheme.model_validate_json(each) for each in targets]
    for scheme, names in zip(schemes, targets.values(), strict=True):
        scheme.targets = ["Linear"] if len(schemes) == 1 else list(dict.fromkeys(names))
    formats = {each.format for each in schemes}

    layers, experts = _left_in_float(checkpoint, stored)
    if experts:
        # transformers reads all experts by some scheme, and only FP8's lets floats through.
        schemes.append(QuantizationScheme(targets=experts, weights=_of_weights(_FP8)))
        schemes[-1].format = infer_module_format(nn.Linear, schemes[-1])
    config = QuantizationConfig(
        config_groups={f"group_{index}": each for index, each in enumerate(schemes)},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=layers + experts,
    )
    return config.model_dump(mode="json") | {"version": compressed_tensors.__version__}


def _left_in_float(checkpoint: Checkpoint, stored: StoredNames) -> tuple[list[str], list[str]]:
    """The linear layers, which to vLLM include all routers, and the experts."""
    routers, layers, experts = transformers.routers(checkpoint.model), [], []
    for name in checkpoint.names:
        path, _, attribute = name.rpartition(".")
        if name not in checkpoint.places:
            module = checkpoint.model.get_submodule(path)
            if attribute == "weight" and (isinstance(module, nn.Linear) or path in routers):
                layers += _names_of_layer(name, stored)
            elif transformers.is_stack_of_experts(module, getattr(module, attribute)):
                experts += _patterns_of_experts(name, stored)
    return list(dict.fromkeys(layers)), list(dict.fromkeys(experts))


def _names_of_layer(weight: str, stored: StoredNames) -> list[str]:
    """transformers looks a layer up by the model's name for it, and vLLM by the file's."""
    return [each.removesuffix(".weight") for each in (weight, stored.renamed(weight) or weight)]


def _patterns_of_experts(stack: str, stored: StoredNames) -> list[str]:
    holders = stack.rpartition(".")[0], *(e.rsplit(".", 2)[0] for e in stored.linears_in(stack))
    return [rf"re:{re.escape(each)}\.\d+\..*" for each in dict.fromkeys(holders)]


def _of_weights(spec: WeightSpec) -> QuantizationArgs:
    strategy = "group" if spec.block_size else "channel" if spec.per_channel else "tensor"
    return _arguments(spec, strategy=strategy, group_size=spec.block_size, symmetric=spec.symmetric)


def _of_inputs(spec: ActivationSpec) -> QuantizationArgs:
    return _arguments(
        spec,
        strategy="token" if spec.per_token else "tensor",
        dynamic="local" if spec.format == "nvfp4" else not spec.is_static,
        symmetric=spec.symmetric or spec.format is not None,
    )


def _arguments(spec: WeightSpec | ActivationSpec, **options: Any) -> QuantizationArgs:
    options |= {"type": "float" if spec.format else "int"} | _OF_FORMAT.get(spec.format, {})
    return QuantizationArgs(num_bits=spec.num_bits, **options)
