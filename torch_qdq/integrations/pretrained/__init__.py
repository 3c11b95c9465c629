"""Saves and loads a prepared model through transformers' `save_pretrained` and `from_pretrained`.

Only `quantizer.py` imports transformers at its top, and it waits until something else has.
"""

import importlib

from torch_qdq._integration.deferred import when_imported


def register_with_transformers() -> None:
    """Call it once `prepare` can be imported, as it acts at once if transformers came first."""
    when_imported("transformers.quantizers.auto", _import_quantizer)


def _import_quantizer() -> None:
    importlib.import_module("torch_qdq.integrations.pretrained.quantizer")
