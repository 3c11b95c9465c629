"""The names under which earlier formats pickled our classes and functions.

A module that reads an earlier state has its own `__setstate__`, with `nn/migration.py`.
"""

import pkgutil
import sys
from functools import partial
from types import ModuleType

import torch

from torch_qdq.graph import QuantizedGraph
from torch_qdq.integrations.lora import QuantizedLora
from torch_qdq.nn import QuantizedLayer
from torch_qdq.nn.mixins import new_mixed
from torch_qdq.readers.modules import WeightReader

_new_layer, _new_model, _new_reader, _new_lora = (
    partial(new_mixed, [each])
    for each in (QuantizedLayer, QuantizedGraph, WeightReader, QuantizedLora)
)
_REPORT = "algorithms.sensitivity.report", "LayerReport Report SkippedLayer TensorError"
_SPECS = "nn.settings", "ActivationSpec WeightSpec"
_NO_FAST_PATH = "preparation.layers", "_do_nothing"

# By the module that a pickle names: where its members are now. "old=new" is one that was renamed.
_HOMES = {
    # Format 0.1
    "nn.layer": [("_stored", "_new_layer")],
    "workflow.prepare": [_NO_FAST_PATH],
    "workflow.results": [_REPORT],
    "workflow.settings": [_SPECS],
    "workflow.verify": [
        ("export.comparison", "Differences"),
        ("export.onnx.check", "Verification"),
    ],
    # Format 0.2
    "graph.model": [("_stored", "_new_model")],
    "graph.ops": [("nn.place", "QuantizedOp=Place WeightedOp=Place")],
    "pretrained.saving": [("integrations.pretrained.saving", "_with_saving=with_saving")],
    "readers.modules": [("_stored", "_new_reader"), ("nn.place", "QuantizedWeight=Place")],
    "workflow.lora": [("_stored", "_new_lora")],
    "workflow.prepare.layers": [_NO_FAST_PATH],
    "workflow.prepare.settings": [_SPECS],
    "workflow.sensitivity.report": [_REPORT],
}


def register_old_names() -> None:
    for old_path, homes in _HOMES.items():
        module = _module_at(f"torch_qdq.{old_path}")
        for home, names in homes:
            for entry in names.split():
                old, _, new = entry.partition("=")
                member = pkgutil.resolve_name(f"torch_qdq.{home}:{new or old}")
                setattr(module, old, member)
                # Plain data. torch.load goes by a class's path, so users cannot allow the old one.
                if isinstance(member, type) and not issubclass(member, torch.nn.Module):
                    torch.serialization.add_safe_globals(
                        [member, (member, f"{module.__name__}.{old}")]
                    )


def _module_at(path: str) -> ModuleType:
    """An empty one if there is none any more."""
    if path not in sys.modules:
        _module_at(path.rpartition(".")[0])
        sys.modules[path] = ModuleType(path, __doc__)
    return sys.modules[path]
