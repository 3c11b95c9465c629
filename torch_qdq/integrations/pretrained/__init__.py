"""Saves and loads a prepared model through transformers' `save_pretrained` and `from_pretrained`.

Only `quantizer.py` imports transformers at its top, and it waits until something else has.
"""

from collections.abc import Callable
from typing import Any

from torch_qdq._integration.deferred import when_imported


def register_with_transformers(prepare: Callable[..., Any]) -> None:
    """`prepare` stands above this folder, which therefore cannot import it."""

    def register() -> None:
        from torch_qdq.integrations.pretrained.quantizer import QdqQuantizer

        QdqQuantizer.prepare = staticmethod(prepare)

    when_imported("transformers.quantizers.auto", register)
