"""The quick way to the dispatcher that csrc/direct_call.h describes."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_qdq import _compat
from torch_qdq._extension import native
from torch_qdq._integration.definition import SCALAR_TYPES, OpDefinition


def direct_caller(op: _compat.OpOverload | None, definition: OpDefinition) -> Callable[..., Any]:
    """Takes all arguments in the schema's order, and may return NotImplemented."""
    if op is None or not _is_set_up():
        return lambda *args: NotImplemented
    schema = _compat.schema_of(op)
    names = enumerate(definition.defaults)
    numbers = sum(1 << position for position, name in names if name in definition.parameters)
    return native.direct_caller(schema.name, schema.overload_name, numbers)


@functools.cache
def _is_set_up() -> bool:
    address = _compat.address_of_tensor_wrapper()
    if address is None:
        return False
    dtypes = tuple(map(SCALAR_TYPES.get, range(max(SCALAR_TYPES) + 1)))
    fits = native.set_up_direct_calls(address, torch.Tensor, torch.nn.Parameter, dtypes)
    if not fits:
        _compat.warn_of_loss("small calls are slower", "its tensors have another layout")
    return fits
