"""Tells transformers what `"quant_method": "torch_qdq"` means. Importing this registers it."""

from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_qdq.integrations.pretrained import keys
from torch_qdq.integrations.pretrained.description import METHOD, POINTER
from torch_qdq.integrations.pretrained.loading import (
    description_beside,
    quantize_as_described,
    with_tied_heads,
    withhold_packed_weights,
)
from torch_qdq.integrations.pretrained.parsing import parse


@register_quantization_config(METHOD)
class QdqConfig(QuantizationConfigMixin):
    """Has the description's fields as its attributes."""

    def __init__(self, /, **fields: Any) -> None:
        vars(self).update(fields)


@register_quantizer(METHOD)
class QdqQuantizer(HfQuantizer):
    """Lets transformers load the float model, and then prepares it."""

    prepare: Any

    def __init__(self, quantization_config: QdqConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        if not self.pre_quantized:
            raise ValueError(
                "quantization_config is only for loading a saved model; quantize a float one with "
                "torch_qdq.prepare"
            )
        stored = quantization_config.to_dict()
        self.description = None if stored == POINTER else parse(stored)

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        self.files = kwargs.get("checkpoint_files") or []
        self.ignored_keys = model._keys_to_ignore_on_load_unexpected
        patterns = [*(self.ignored_keys or ()), keys.PATTERN]
        self.description, self.withheld = self.description or description_beside(self.files), None
        if self.description and self.description.is_packed:
            self.description = with_tied_heads(model, self.description, self.files)
            self.withheld = withhold_packed_weights(model, self.description)
            patterns += self.withheld.key_patterns()
        # Early releases of version 5 add a list to it, and later ones a set.
        kind = set if isinstance(self.ignored_keys, set) else list
        model._keys_to_ignore_on_load_unexpected = kind(patterns)

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        # With these, transformers would take the weights for packed ones: Trainer would refuse
        # to train them, and save_pretrained would drop the state dict that FSDP has gathered.
        del model.hf_quantizer, model.config.quantization_config
        model._keys_to_ignore_on_load_unexpected = self.ignored_keys
        if self.description:
            quantize_as_described(model, self.description, self.files, self.prepare, self.withheld)
        return model

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True
