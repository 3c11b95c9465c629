"""Saves and loads a prepared model through transformers' `save_pretrained` and `from_pretrained`.

Only `quantizer.py` imports transformers at its top, and it waits until something else has.
"""

from collections.abc import Callable
from typing import Any

from torch_qdq._integration.deferred import when_imported
from torch_qdq.integrations import versions
from torch_qdq.integrations.pretrained.description import METHOD

_LOADING = "Loading a model that torch_qdq has quantized"


class _Refusal:
    """Stands for our config in a transformers that is too old, which might load floats instead."""

    @staticmethod
    def from_dict(*args: Any, **kwargs: Any) -> None:
        versions.require("transformers", _LOADING)


def register_with_transformers(prepare: Callable[..., Any]) -> None:
    """`prepare` stands above this folder, which therefore cannot import it."""

    def register() -> None:
        if versions.shortfall("transformers", _LOADING):
            from transformers.quantizers import auto

            tables: Any = auto.AUTO_QUANTIZATION_CONFIG_MAPPING, auto.AUTO_QUANTIZER_MAPPING
            for table in tables:
                table[METHOD] = _Refusal
            return
        from torch_qdq.integrations.pretrained.quantizer import QdqQuantizer

        QdqQuantizer.prepare = staticmethod(prepare)

    when_imported("transformers.quantizers.auto", register)
