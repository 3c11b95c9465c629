"""What an op returns, without data: for torch.compile, torch.export and meta tensors.

Arguments are checked in one place, the real kernel, so a bad one raises when the graph runs.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_qdq._compat import mark_side_effect
from torch_qdq._integration.definition import OpDefinition
from torch_qdq._integration.onnx.translate import check_exportable


def register(definition: OpDefinition) -> None:
    torch.library.register_fake(definition.op, partial(_run, definition), lib=definition.library)
    if definition.has_side_effect:
        mark_side_effect(definition.op)


def _run(definition: OpDefinition, /, *args: Any, **options: Any) -> Any:
    # One meta argument brings a call here, and a real input would get uninitialised memory back.
    given = definition.by_name(args, options)
    first = next(iter(definition.defaults))
    for name, value in given.items():
        if isinstance(value, Tensor) and value.is_meta and not given[first].is_meta:
            raise ValueError(
                f"{name} is on the meta device, but {first} is on {given[first].device}"
            )
    # After a refusal the exporter tries other ways to trace, which would hide the reason.
    if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
        check_exportable(definition, given)
    return definition.fake(*args, **options)
