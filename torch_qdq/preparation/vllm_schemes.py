"""The schemes of compressed-tensors that vLLM runs, and those that bare widths stand for."""

from dataclasses import replace
from numbers import Integral
from typing import Any

from torch_qdq.nn.settings import ActivationSpec, Settings, WeightSpec, checked_options

GROUPS = 128, 64, 32


class _BareWeights(WeightSpec):
    """A width or a format alone. An override keeps the class, and `usual` fills in the rest."""


class _BareInputs(ActivationSpec):
    pass


def marked(options: Any) -> dict[str, Any]:
    """Tells bare widths and formats from the specs that they are otherwise equal to."""
    result = dict(options)
    for name, bare in ("weights", _BareWeights), ("activations", _BareInputs):
        if isinstance(value := result.get(name), Integral | str):
            try:
                result[name] = bare(**vars(checked_options({name: value})[name]))
            except (TypeError, ValueError):  # The caller says where it is.
                continue
    return result


def needs_a_group(spec: WeightSpec | None) -> bool:
    return isinstance(spec, _BareWeights) and (spec.num_bits, spec.format) == (4, None)


def usual(settings: Settings, group: int) -> Settings:
    weights, inputs = settings.weights, settings.activations
    if isinstance(weights, _BareWeights):
        block_size = group if needs_a_group(weights) else None
        weights = replace(WeightSpec(**vars(weights)), block_size=block_size)
    if weights and weights.symmetric and weights.format is None:
        weights = replace(weights, full_range=True)
    if isinstance(inputs, _BareInputs):
        inputs = ActivationSpec(**vars(inputs))
        if inputs.format in (None, "e4m3") and not inputs.block_size:
            inputs = replace(inputs, per_token=True, symmetric=inputs.format is None)
    return replace(settings, weights=weights, activations=inputs)


def obstacle(settings: Settings) -> tuple[str, str] | None:
    """What makes them none of the schemes, and what to do."""
    weights, inputs = settings.weights, settings.activations
    if settings.outputs or settings.tables:
        return "outputs=True or tables=True", "vLLM keeps those in float"
    if weights is None:
        return "quantized activations beside float weights", "pass activations=None"
    kind = weights.format or weights.num_bits
    if kind not in (4, 8, "e4m3", "nvfp4", "mxfp4"):
        return f"weights of {kind!r}", "pass 4, 8, 'e4m3', 'nvfp4' or 'mxfp4'"
    if inputs and (kind == 4 or (inputs.format or inputs.num_bits) != kind):
        what = f"activations of {inputs.format or inputs.num_bits!r} beside weights of {kind!r}"
        return what, "pass activations=None" + f" or {kind!r}" * (kind != 4)
    if kind == "e4m3" and weights.block_size:
        return "FP8 weights in blocks", "leave out block_size"
    if kind == 8 and inputs and (weights.block_size or not weights.symmetric):
        return "quantized activations beside weights with blocks or zero points", "pass weights=8"
    if kind in (4, 8) and not (inputs or weights.per_channel):
        return "one scale for a whole weight, beside float activations", "leave out per_channel"
    if inputs and (inputs.block_size or inputs.scale_rounding != "FLOOR"):
        return "activations with a block_size or a scale_rounding", f"pass activations={kind!r}"
    if inputs and inputs.dynamic and not inputs.per_token and kind != "mxfp4":
        return "one dynamic range for a whole input", f"pass activations={kind!r}"
    return None


def obstacle_for_experts(settings: Settings) -> str | None:
    """transformers stacks them as it loads them, and reads only their codes and scales."""
    weights, inputs = settings.weights, settings.activations
    assert weights is not None
    if weights.format == "nvfp4" or not weights.symmetric:
        return "experts in NVFP4 or with zero points"
    if inputs and (inputs.is_static or inputs.format is None):
        return "experts with integer or static activations"
    if weights.format == "e4m3" and not inputs:  # vLLM has no such kernel.
        return "experts in FP8 with float activations"
    return None if weights.per_channel else "one scale for all experts"
