"""Turns what the Python functions accept into what the ops take."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

_Arrays: TypeAlias = Tensor | Sequence[Any] | np.ndarray[Any, Any] | np.number[Any]
Reals: TypeAlias = _Arrays | float
Integers: TypeAlias = _Arrays | int


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(value).__name__}")


def check_is_dtype(dtype: object) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, but got {dtype!r}")


def as_reals(name: str, value: Reals) -> Tensor:
    """Numbers become float64, so that the op's conversion is the only rounding."""
    if isinstance(value, Tensor):
        return value
    if type(value) in (float, int, torch.SymFloat, torch.SymInt):
        return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")  # type: ignore[arg-type]
    return _from_array(name, value, takes_floats=True)


def as_integers(name: str, value: Integers | None) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if type(value) in (int, torch.SymInt):
        if not -(2**63) <= value < 2**63:  # type: ignore[operator]
            raise ValueError(f"{name} must fit in 64 bits, but got {value}")
        return torch.scalar_tensor(value, dtype=torch.int64, device="cpu")  # type: ignore[arg-type]
    return _from_array(name, value, takes_floats=False)


def _from_array(name: str, value: object, *, takes_floats: bool) -> Tensor:
    expected = "real numbers" if takes_floats else "integers"
    problem = f"{name} must be a tensor, a number, or a list or array of {expected}, but got"
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{problem} {value!r}") from error
    if torch.compiler.is_dynamo_compiling():  # There an array is a tensor, which the op checks.
        return torch.from_numpy(array)
    # The size matters because NumPy makes an empty list float64.
    if array.size > 0 and array.dtype.kind not in ("fiu" if takes_floats else "iu"):
        raise TypeError(f"{problem} {value!r}")
    # The copy is writable, in native byte order and has positive strides, as torch needs.
    return torch.from_numpy(array.astype(np.float64 if takes_floats else np.int64, order="C"))
