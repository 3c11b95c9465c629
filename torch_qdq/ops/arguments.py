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
    return _from_array(name, value, torch.float64)


def as_integers(name: str, value: Integers | None) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if type(value) in (int, torch.SymInt):
        if not -(2**63) <= value < 2**63:  # type: ignore[operator]
            raise ValueError(f"{name} must fit in 64 bits, but got {value}")
        return torch.scalar_tensor(value, dtype=torch.int64, device="cpu")  # type: ignore[arg-type]
    return _from_array(name, value, torch.int64)


def _from_array(name: str, value: object, dtype: torch.dtype) -> Tensor:
    kind = "real numbers" if dtype.is_floating_point else "integers"
    try:
        # A fresh array has neither the negative strides nor the read-only flag that torch refuses.
        tensor = torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a tensor, a number, or a list or array of {kind}, but got {value!r}"
        ) from error
    # NumPy makes an empty list float64.
    if tensor.dtype == torch.bool or (tensor.numel() > 0 and _is_too_wide(tensor, dtype)):
        raise TypeError(f"{name} must hold {kind}, but got {tensor.dtype}")
    return tensor.to(dtype)


def _is_too_wide(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.is_complex() or (tensor.is_floating_point() and not dtype.is_floating_point)
