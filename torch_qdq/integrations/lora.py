"""A LoRA layer of peft that computes with the weight that merging will give."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_qdq.integrations import offloading
from torch_qdq.nn.mixins import Mixin


class QuantizedLora(Mixin):
    """`prepare` gives the layer a subclass of this and of its own class.

    Its `base_layer` is a `QuantizedLayer`, which is all that is left after `merge_and_unload`.
    """

    name_prefix = "Quantized"
    sums_as_prepared: dict[str, float] | None = None

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.pop("adapter_names", None) is not None:
            error = ValueError("adapter_names cannot be merged; choose with set_adapter instead")
            raise self._located(error)
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        return self.base_layer(x, *args, **kwargs, merge_adapters=self.merge_adapters)

    def merge_adapters(self: Any, weight: Tensor, bias: Any) -> tuple[Tensor, Tensor | None]:
        """With the roundings of peft's own `merge`."""
        if self.disable_adapters or self.merged:
            return weight, bias
        is_embedding = self.base_layer.layer_type.is_embedding
        for adapter in self.active_adapters:
            if adapter not in self.scaling:
                continue
            if variant := variant_of(self, adapter):
                raise self._located(ValueError(f"adapter {adapter!r} is {variant}, not plain LoRA"))
            with torch.autocast(weight.device.type, enabled=False), self._loaded(adapter):
                delta = self.get_delta_weight(adapter)
                if self.lora_bias[adapter]:
                    bias = (bias + self.lora_B[adapter].bias * self.scaling[adapter]).to(bias.dtype)
            weight = (weight + (delta.to(weight.dtype) if is_embedding else delta)).to(weight.dtype)
        return weight, bias

    @contextlib.contextmanager
    def _loaded(self: Any, adapter: str) -> Iterator[None]:
        """The adapter's matrices are read and not called, so their own hooks do not run."""
        if adapter in self.lora_A and self.lora_A[adapter].weight.is_meta:
            with offloading.loaded(self.lora_A[adapter]), offloading.loaded(self.lora_B[adapter]):
                yield
        else:
            yield

    def sums(self: Any) -> dict[str, float]:
        """Of the sizes in each adapter's second matrix, which training changes."""
        matrices = {name: each.weight for name, each in self.lora_B.items()} | dict(
            self.lora_embedding_B
        )
        return {
            k: float(v.detach().float().abs().sum()) for k, v in matrices.items() if not v.is_meta
        }

    def _located(self: Any, error: ValueError) -> ValueError:
        return next(iter(self.base_layer.quantizers().values())).located(error)


def variant_of(layer: Any, adapter: str) -> str | None:
    """Such as DoRA, whose result is no product with the merged weight."""
    return type(layer.lora_variant[adapter]).__name__ if adapter in layer.lora_variant else None
