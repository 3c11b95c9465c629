"""The caches and kernels that transformers generates with, as far as an export needs them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from torch_qdq.integrations.versions import require

Past = dict[str, Tensor]  # By "0.key", "0.value" and so on, each [batch, heads, tokens, channels].

_PLAIN_LAYERS = "DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"
_PLAIN_ATTENTION = None, "eager", "sdpa"


def is_cache(value: object) -> bool:
    return any(
        each.__module__.startswith("transformers") and each.__name__.endswith("Cache")
        for each in type(value).__mro__
    )


def check_cache(name: str, cache: Any, model: nn.Module) -> None:
    """An empty cache may not show what the model will put into it, but the config does."""
    require("transformers", "Exporting a model with its cache")
    from transformers import DynamicCache, PreTrainedConfig

    def refuse(reason: str) -> None:
        raise TypeError(
            f"example_args has the cache {name!r}, which must be a DynamicCache of a decoder's "
            f"keys and values, but {reason}. To export with no cache, leave it out"
        )

    if type(cache) is not DynamicCache:
        refuse(f"its class is {type(cache).__name__}")
    layers = list(cache.layers)
    if isinstance(config := getattr(model, "config", None), PreTrainedConfig):
        if config.is_encoder_decoder:
            refuse("the model has an encoder")
        layers += DynamicCache(config=config).layers
    if others := {type(each).__name__ for each in layers}.difference(_PLAIN_LAYERS):
        refuse(f"the model keeps a {min(others)} in it")


def tensors_in(cache: Any) -> Past:
    """With zeros for the tokens that a sliding window has dropped, which its mask hides."""
    past = {}
    for index, layer in enumerate(cache.layers):
        if layer.keys is not None and layer.keys.dim() == 4:
            dropped = layer.get_seq_length() - layer.keys.size(2) if _slides(layer) else 0
            for part, each in ("key", layer.keys), ("value", layer.values):
                past[f"{index}.{part}"] = (
                    functional.pad(each, (0, 0, dropped, 0)) if dropped else each
                )
    return past


def _slides(layer: Any) -> bool:
    return getattr(layer, "is_sliding", False)


def cache_of(past: Mapping[str, Tensor]) -> Any:
    """It drops no token, so that all layers have one length, which is also the next position."""
    from transformers import DynamicCache

    cache = DynamicCache()
    for index in dict.fromkeys(name.partition(".")[0] for name in past):
        cache.update(past[f"{index}.key"], past[f"{index}.value"], int(index))
    return cache


def use_plain_kernels(model: nn.Module) -> None:
    """Flash attention runs on no CPU, and ONNX has no grouped product for the experts."""
    parts: list[Any] = [
        each for each in model.modules() if hasattr(each, "set_attn_implementation")
    ]
    for part in parts:
        if getattr(part.config, "_attn_implementation", None) not in _PLAIN_ATTENTION:
            part.set_attn_implementation("eager")
        has_experts = any(name.endswith("experts") for name, _ in part.named_modules())
        if has_experts and hasattr(part, "set_experts_implementation"):
            part.set_experts_implementation("batched_mm")
