"""What a GGUF file can hold, and what llama.cpp does with it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from torch_qdq.integrations import transformers
from torch_qdq.nn import model_tree
from torch_qdq.nn.ggml_inputs import GgmlInputQuantizer
from torch_qdq.nn.layer import weight_of
from torch_qdq.nn.layer_types import layer_type_of, registered_base
from torch_qdq.nn.settings import GGML_BLOCK, GGML_FORMATS, ActivationSpec, Settings, WeightSpec
from torch_qdq.preparation import eligibility
from torch_qdq.preparation.own_weights import OwnWeight
from torch_qdq.preparation.rules import Rules

_FORMATS = *GGML_FORMATS, "mxfp4"
_FORMAT_OF_WIDTH = {8: "q8_0", 4: "q4_0"}
_INPUTS = ActivationSpec(8, block_size=GGML_BLOCK)


class GgufRules(Rules):
    varied = ("weights",)

    def __init__(self, model: nn.Module, *, embeddings: bool, all_weights: bool) -> None:
        has_experts = bool(transformers.routers(model))
        super().__init__(model, embeddings=True, all_weights=all_weights or has_experts)
        self._ends = transformers.embedding_and_head(model)

    def defaults_of(self, candidate: Any, defaults: Settings) -> Settings:
        is_layer = not isinstance(candidate, OwnWeight) and registered_base(type(candidate))
        is_embedding = is_layer and eligibility.is_embedding(candidate)
        if candidate in self._ends or (is_embedding and not self._ends):
            return replace(defaults, weights=defaults.weights and WeightSpec(format="q8_0"))
        if isinstance(candidate, OwnWeight):  # Experts, and not their biases.
            is_taken = candidate.tensor.dim() == 3
        else:  # As with llama-quantize, convolutions and the embeddings of positions stay in float.
            is_taken = not is_layer or (not is_embedding and weight_of(candidate).dim() == 2)
        return defaults if is_taken else replace(defaults, weights=None, activations=None)

    def fitted(self, wanted: dict[Any, Settings], names: Mapping[Any, str]) -> dict[Any, Settings]:
        return {each: _fitted(each, names[each], settings) for each, settings in wanted.items()}

    def finish(self, prepared: nn.Module) -> None:
        for place in model_tree.places_of(prepared).values():
            if place.prepared_with and (old := place.input_quantizer):
                place.add_quantizer("input", new := GgmlInputQuantizer())
                new.label = old.label


def _fitted(candidate: Any, name: str, settings: Settings) -> Settings:
    def refusal(what: str, advice: str) -> ValueError:
        return ValueError(f"{name!r} has {what}, which the target 'gguf' cannot hold; {advice}")

    spec, inputs = settings.weights, settings.activations
    if settings.outputs or settings.tables:
        raise refusal("outputs=True or tables=True", "llama.cpp keeps those in float")
    if spec is None:
        raise refusal("quantized activations beside float weights", "pass activations=None")
    if inputs and replace(inputs, symmetric=False) not in (ActivationSpec(8), _INPUTS):
        raise refusal(f"activations={inputs}", "pass None, or 8 for blocks of 32")
    format = spec.format or _FORMAT_OF_WIDTH.get(spec.num_bits)
    if format not in _FORMATS or not spec.per_channel or spec.block_size not in (None, GGML_BLOCK):
        raise refusal(f"weights={spec}", f"pass one of {', '.join(map(repr, _FORMATS))}")
    if not any(length % GGML_BLOCK == 0 for length in _possible_row_lengths(candidate)):
        raise refusal(
            f"no rows that divide into blocks of {GGML_BLOCK}", "leave it in float with overrides"
        )
    weights = WeightSpec(format=format, scale_rounding=spec.scale_rounding)
    return replace(settings, weights=weights, activations=inputs and _INPUTS)


def _possible_row_lengths(candidate: Any) -> tuple[int, ...]:
    """Only a run shows along which axis a module multiplies by its own weight."""
    if isinstance(candidate, OwnWeight):
        return tuple(candidate.tensor.shape[-2:])
    shape = weight_of(candidate).shape
    return (shape[1 - layer_type_of(type(candidate)).channel_axis % 2],) if len(shape) == 2 else ()
