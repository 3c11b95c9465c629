"""Where version 0.1 kept the names that pickles and imports may still ask for."""

import importlib
import pkgutil
import sys
from types import ModuleType

import torch

_WORKFLOW = "torch_qdq.workflow"
_NEW_HOMES = {
    "calibrate": {"calibrate": "workflow.calibration.calibrate"},
    "export": {"export_onnx": "export.onnx.writer"},
    "fold": {"fold_batch_norm": "workflow.prepare.batch_norm"},
    "prepare": {"_do_nothing": "workflow.prepare.layers"},
    "report": {"report": "workflow.sensitivity.measure"},
    "results": dict.fromkeys(
        ["LayerReport", "Report", "SkippedLayer", "TensorError"], "workflow.sensitivity.report"
    ),
    "settings": dict.fromkeys(["ActivationSpec", "WeightSpec"], "workflow.prepare.settings"),
    "verify": {"Differences": "export.comparison", "Verification": "export.onnx.check"},
}


def keep_old_paths() -> None:
    for old_name, homes in _NEW_HOMES.items():
        path = f"{_WORKFLOW}.{old_name}"
        module = sys.modules.setdefault(path, ModuleType(path, __doc__))
        setattr(importlib.import_module(_WORKFLOW), old_name, module)
        for name, home in homes.items():
            moved = pkgutil.resolve_name(f"torch_qdq.{home}:{name}")
            setattr(module, name, moved)
            # Plain data. torch.load goes by a class's path, so users could not allow the old one.
            if isinstance(moved, type):
                torch.serialization.add_safe_globals([moved, (moved, f"{path}.{name}")])
