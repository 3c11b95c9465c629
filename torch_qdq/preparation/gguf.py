"""What a GGUF file can hold, and what llama.cpp does with it."""

import re
import warnings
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
from torch_qdq.preparation.candidates import module_of
from torch_qdq.preparation.own_weights import OwnWeight
from torch_qdq.preparation.rules import Rules

_FORMATS = *GGML_FORMATS, "mxfp4"
_FORMAT_OF_WIDTH = {8: "q8_0", 4: "q4_0"}
# Types of model for which llama.cpp reads no head, and takes the embedding.
_ALWAYS_TIED = "gemma", "gemma2", "cohere"
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
_INPUTS = ActivationSpec(8, block_size=GGML_BLOCK)


class GgufRules(Rules):
    varied = ("weights",)

    def __init__(self, model: nn.Module, *, embeddings: bool, all_weights: bool) -> None:
        has_experts = bool(transformers.routers(model))
        super().__init__(model, embeddings=True, all_weights=all_weights or has_experts)
        self._ends = transformers.embedding_and_head(model)
        tied = self._ends & model_tree.with_tied_weights(model)
        self._tied = {name: each for name, each in model.named_modules() if each in tied}
        self._elsewhere = transformers.beside_the_language_model(model)

    def defaults_of(self, candidate: Any, defaults: Settings) -> Settings:
        in_float = replace(defaults, weights=None, activations=None)
        if module_of(candidate) in self._elsewhere:  # llama.cpp has another file for those.
            return in_float
        is_layer = not isinstance(candidate, OwnWeight) and registered_base(type(candidate))
        is_embedding = is_layer and eligibility.is_embedding(candidate)
        if candidate in self._ends or (is_embedding and not self._ends):
            # Two ranges that are learned apart would leave the file with two tensors.
            learns = defaults.learn_ranges and candidate not in self._tied.values()
            weights = defaults.weights and WeightSpec(format="q8_0")
            return replace(defaults, weights=weights, learn_ranges=learns)
        if isinstance(candidate, OwnWeight):  # Experts, and not their biases.
            is_taken = candidate.tensor.dim() == 3
        else:  # As with llama-quantize, convolutions and the embeddings of positions stay in float.
            is_taken = not is_layer or (not is_embedding and weight_of(candidate).dim() == 2)
        return defaults if is_taken else in_float

    def fitted(self, wanted: dict[Any, Settings], names: Mapping[Any, str]) -> dict[Any, Settings]:
        fitted = {each: _fitted(each, names[each], settings) for each, settings in wanted.items()}
        self._check_experts(fitted)
        self._check_tie(fitted)
        return fitted

    def finish(self, prepared: nn.Module) -> None:
        for place in model_tree.places_of(prepared).values():
            if place.prepared_with and (old := place.input_quantizer):
                place.add_quantizer("input", new := GgmlInputQuantizer())
                new.label = old.label

    def _check_experts(self, fitted: Mapping[Any, Settings]) -> None:
        """For experts that are layers of their own."""
        firsts: dict[str, tuple[str, str | None]] = {}
        for name, module in self.model.named_modules():
            spec = fitted[module].weights if module in fitted else None
            format = spec.format if spec else None
            first, other = firsts.setdefault(_EXPERT_NUMBER.sub("*", name), (name, format))
            if format != other:
                raise ValueError(
                    f"{name!r} and {first!r} have different formats, but the target 'gguf' holds "
                    "all experts in one tensor; give them the same override"
                )

    def _check_tie(self, fitted: Mapping[Any, Settings]) -> None:
        both = [fitted.get(each) for each in self._tied.values()]
        if any(each and each.learn_ranges for each in both):
            problem, advice = "learn their ranges apart", "leave learn_ranges off for them"
        elif len({each and each.weights for each in both}) > 1:
            problem, advice = "get different grids", "give them the same override"
        else:
            return
        problem = f"{' and '.join(map(repr, self._tied))} are tied but {problem}"
        if transformers.model_type_of(self.model) in _ALWAYS_TIED:
            raise ValueError(f"{problem}, and llama.cpp has one tensor for both; {advice}")
        warnings.warn(f"{problem}, so a GGUF file needs both tensors; {advice}", stacklevel=5)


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
    """Unless it says, only a run shows along which axis a module multiplies by its own weight."""
    if isinstance(candidate, OwnWeight):
        shape, axis = candidate.tensor.shape, transformers.summed_axis_of_experts(candidate.module)
        return tuple(shape[-2:]) if axis is None or len(shape) != 3 else (shape[axis],)
    shape = weight_of(candidate).shape
    return (shape[1 - layer_type_of(type(candidate)).channel_axis % 2],) if len(shape) == 2 else ()
