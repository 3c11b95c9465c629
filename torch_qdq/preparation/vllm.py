"""What a compressed-tensors folder can hold, and what vLLM does with it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from torch_qdq.integrations import fused_layers, offloading, transformers
from torch_qdq.integrations.stored_names import unstackable_weights
from torch_qdq.nn import model_tree, vllm_inputs, vllm_weights
from torch_qdq.nn.layer import weight_of
from torch_qdq.nn.layer_types import registered_base
from torch_qdq.nn.place import Place
from torch_qdq.nn.settings import Settings, own_block_size
from torch_qdq.preparation import vllm_schemes
from torch_qdq.preparation.own_weights import OwnWeight
from torch_qdq.preparation.rules import Rules

_IN_FLOAT = "leave it in float with overrides"
_FOR_EXPERTS = (
    "give them symmetric integer weights with activations=None, 'e4m3' for both, or 'mxfp4', or "
    "leave them in float with overrides={'*.experts': None}"
)


class VllmRules(Rules):
    def __init__(self, model: nn.Module, *, embeddings: bool, all_weights: bool) -> None:
        has_experts = bool(transformers.routers(model))
        super().__init__(model, embeddings=embeddings, all_weights=all_weights or has_experts)
        self._ends = transformers.embedding_and_head(model)

    def options_of(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return vllm_schemes.marked(given)

    def defaults_of(self, candidate: Any, defaults: Settings) -> Settings:
        if isinstance(candidate, OwnWeight):
            is_taken = _is_stack_of_experts(candidate)
        elif isinstance(candidate, nn.Linear):
            is_taken = candidate not in self._ends
        else:  # Convolutions stay in float. What else has been asked for is refused by name.
            is_taken = not registered_base(type(candidate)) or weight_of(candidate).dim() == 2
        return defaults if is_taken else replace(defaults, weights=None, activations=None)

    def fitted(self, wanted: dict[Any, Settings], names: Mapping[Any, str]) -> dict[Any, Settings]:
        # One group for the whole model gives one scheme, which more loaders take.
        grouped = [each for each in wanted if vllm_schemes.needs_a_group(wanted[each].weights)]
        lengths = [_row_length(each) for each in grouped if _has_rows(each)]
        sizes = [size for size in vllm_schemes.GROUPS if not any(n % size for n in lengths)]
        group = max(sizes, default=min(vllm_schemes.GROUPS))
        wanted = {each: vllm_schemes.usual(settings, group) for each, settings in wanted.items()}

        tied = model_tree.with_tied_weights(self.model)
        for each, settings in wanted.items():
            if obstacle := _obstacle(each, settings, each in tied):
                raise _refusal(names[each], *obstacle)
        _check_experts(self.model, {k: v for k, v in wanted.items() if _is_own(k)}, names)
        for _, layers in fused_layers.fused_layers(self.model):
            if len({wanted.get(each) for each in layers.values()}) > 1:
                raise ValueError(
                    f"{', '.join(map(repr, layers))} have different settings, but vLLM runs them "
                    "as one layer; give them the same in overrides"
                )
        return wanted

    def finish(self, prepared: nn.Module) -> None:
        fused = fused_layers.fused_layers(prepared)
        shared = {layer for _, layers in fused for layer in layers.values()}
        for name, place in model_tree.modules_of(prepared, Place).items():
            if place.prepared_with is not None:
                holder = prepared.get_submodule(name.rpartition(".")[0]) if place.alias else place
                weight = holder.get_parameter(place.alias) if place.alias else weight_of(place)
                with offloading.execution_device(holder) or weight.device:
                    _use_our_quantizers(place, weight.dtype, place in shared)
        for _, layers in fused:
            _share_static_input(*layers.values())
        for parent in {parent for parent, _ in fused if fused_layers.sharing_layers(parent)}:
            fused_layers.follow_float_checkpoints(parent)
        fused_layers.fit_shared_ranges(prepared)


def _refusal(name: str, what: str, advice: str) -> ValueError:
    return ValueError(f"{name!r} has {what}, which the target 'vllm' cannot hold; {advice}")


def _obstacle(candidate: Any, settings: Settings, is_tied: bool) -> tuple[str, str] | None:
    if not (_has_rows(candidate) or settings.tables):
        return "a quantized weight outside an nn.Linear or a stack of experts", _IN_FLOAT
    if obstacle := vllm_schemes.obstacle(settings):
        return obstacle
    if is_tied:
        return "a quantized weight that is tied to another", _IN_FLOAT
    assert settings.weights is not None
    block = settings.weights.block_size or own_block_size(settings.weights.format) or 1
    if (length := _row_length(candidate)) % block:
        advice = f"choose a block that divides them, or {_IN_FLOAT}"
        return f"rows of {length} in blocks of {block}", advice
    return None


def _check_experts(
    model: nn.Module, experts: dict[Any, Settings], names: Mapping[Any, str]
) -> None:
    unstackable = unstackable_weights(model, [each.tensor for each in experts])
    for each, settings in experts.items():
        if each.tensor in unstackable:
            what = "experts that its checkpoints do not store as linear layers"
            raise _refusal(names[each], what, _IN_FLOAT)
        if obstacle := vllm_schemes.obstacle_for_experts(settings):
            raise _refusal(names[each], obstacle, _FOR_EXPERTS)
    stacks = [
        OwnWeight(module, path)
        for module in model.modules()
        for path, _ in module.named_parameters(recurse=False)
    ]
    if len({experts.get(each) for each in stacks if _is_stack_of_experts(each)}) > 1:
        raise ValueError(
            f"{names[next(iter(experts))]!r} has other settings than some other experts, but "
            "transformers loads them all by one scheme; give them the same in overrides"
        )


def _is_own(candidate: Any) -> bool:
    return isinstance(candidate, OwnWeight)


def _is_stack_of_experts(weight: OwnWeight) -> bool:
    return transformers.is_stack_of_experts(weight.module, weight.tensor)


def _has_rows(candidate: Any) -> bool:
    return (
        _is_stack_of_experts(candidate) if _is_own(candidate) else isinstance(candidate, nn.Linear)
    )


def _row_length(candidate: Any) -> int:
    return (candidate.tensor if _is_own(candidate) else weight_of(candidate)).size(-1)


def _use_our_quantizers(place: Any, dtype: torch.dtype, is_fused: bool) -> None:
    settings = place.prepared_with
    ours = {"input": _input_quantizer(settings), "weight": _weight_quantizer(settings, is_fused)}
    for role, old in place.quantizers().items():
        place.add_quantizer(role, new := ours[role] or old)
        new.label = old.label
        if own_block_size(settings.weights.format) is None:
            new.scale_dtype, new.follows_dtype = dtype, True


def _input_quantizer(settings: Settings) -> Any:
    if (spec := settings.activations) is None:
        return None
    if spec.format is not None and own_block_size(spec.format):
        return vllm_inputs.VllmMicroscaledInputs(spec.format)
    # The file has no place for a gain on a dynamic range.
    learns = settings.learn_ranges and spec.is_static
    options: Any = {"per_token": spec.per_token, "learn_range": learns}
    if spec.format:
        return vllm_inputs.VllmFloatInputs(spec.format, **options)
    return vllm_inputs.VllmIntegerInputs(symmetric=spec.symmetric, **options)


def _weight_quantizer(settings: Settings, is_fused: bool) -> Any:
    """None where the usual one serves."""
    spec = settings.weights
    assert spec is not None
    if spec.format == "nvfp4" and not is_fused:
        return vllm_weights.Nvfp4Weights("nvfp4", per_call=True)
    if spec.format == "nvfp4":
        return vllm_weights.SharedNvfp4Weights("nvfp4")
    if spec.per_channel or not is_fused:
        return None
    if spec.format:
        return vllm_weights.SharedFloatWeights(spec.format)
    return vllm_weights.SharedIntegerWeights(symmetric=True, narrow_range=not spec.full_range)


def _share_static_input(first: Any, *others: Any) -> None:
    """With one quantizer, neither calibration nor training can take their ranges apart."""
    quantizer = getattr(first, "input_quantizer", None)
    if quantizer is not None and not quantizer.per_call:
        for layer in others:
            del layer.input_quantizer
            layer.add_quantizer("input", quantizer, is_owner=False)
