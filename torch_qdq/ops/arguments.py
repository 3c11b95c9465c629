"""Turns what the Python functions accept into what the ops take."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_qdq._compat import count_dispatch_modes, is_exporting, is_func_transform_active

_Arrays: TypeAlias = Tensor | Sequence[Any] | np.ndarray[Any, Any] | np.number[Any]
Data: TypeAlias = Tensor | np.ndarray[Any, Any]
Reals: TypeAlias = _Arrays | float
Integers: TypeAlias = _Arrays | int

_INTEGER_TYPES = (int, torch.SymInt)
_REAL_TYPES = (float, torch.SymFloat, *_INTEGER_TYPES)


def check_tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(value).__name__}")
    return value


def as_data(name: str, value: Data) -> Tensor:
    """An array, as a runtime returns it, keeps its dtype."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "fiu":
        found = (
            f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        )
        raise TypeError(f"{name} must be a tensor or a NumPy array of numbers, but got {found}")
    return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))


def as_dtype(name: str, value: object) -> torch.dtype:
    if not isinstance(value, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype, but got {value!r}")
    return value


def as_reals(name: str, value: Reals) -> Tensor:
    """Numbers become float64, so that the op's conversion is the only rounding."""
    if type(value) in _REAL_TYPES:
        return _from_number(value, torch.float64)
    if isinstance(value, Tensor):
        return value
    return _from_array(name, value, takes_floats=True)


def as_optional_reals(name: str, value: Reals | None) -> Tensor | None:
    return None if value is None else as_reals(name, value)


def as_integers(name: str, value: Integers | None) -> Tensor | None:
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} must fit in int64, but got {value}")
    if type(value) in _INTEGER_TYPES:
        return _from_number(value, torch.int64)
    if value is None or isinstance(value, Tensor):
        return value
    return _from_array(name, value, takes_floats=False)


def _from_number(value: Any, dtype: torch.dtype) -> Tensor:
    if is_dynamo_compiling():  # Unlike a constructor, a product is not recompiled for each value.
        return torch.ones((), dtype=dtype, device="cpu") * value
    if count_dispatch_modes() or is_func_transform_active():
        # Tracers need their own. The ONNX exporter would round a scalar_tensor to float32.
        make = torch.tensor if type(value) is float else torch.scalar_tensor
        return make(value, dtype=dtype, device="cpu")
    return _shared_scalar(value, math.copysign(1, value), dtype)


# Making a tensor costs as much as a small op, and a model passes the same numbers on each step.
# The sign is in the key because -0.0 equals 0.0.
@functools.lru_cache(maxsize=1024)
def _shared_scalar(value: float, sign: float, dtype: torch.dtype) -> Tensor:
    number = float(value) if dtype.is_floating_point else value
    with torch.inference_mode(False):  # A later call may save it for backward.
        return torch.scalar_tensor(number, dtype=dtype, device="cpu")


def _from_array(name: str, value: object, *, takes_floats: bool) -> Tensor:
    if is_dynamo_compiling():
        return _from_traced_array(name, value)
    expected = "real numbers" if takes_floats else "integers"
    problem = f"{name} must be a tensor, a number, or a list or array of {expected}, but got"
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{problem} {value!r}") from error
    # The size matters because NumPy makes an empty list float64.
    if array.size > 0 and array.dtype.kind not in ("fiu" if takes_floats else "iu"):
        raise TypeError(f"{problem} {value!r}")
    if not takes_floats and array.dtype == np.uint64 and (array >= 2**63).any():
        raise ValueError(f"{name} must fit in int64, but got {array.max()}")
    # The copy is writable, in native byte order and has positive strides, as torch needs.
    return torch.from_numpy(array.astype(np.float64 if takes_floats else np.int64, order="C"))


def _from_traced_array(name: str, value: object) -> Tensor:
    """torch.compile holds an array as a tensor, whose dtype the op checks."""
    if isinstance(value, np.ndarray) and is_exporting():
        # torch would export a placeholder with no data.
        raise TypeError(f"{name} must be a tensor, a number or a list for a strict export")
    tensor = torch.from_numpy(np.asarray(value))
    return tensor.long() if tensor.dtype == torch.uint32 else tensor
