"""Gradients that a module borrows from another formula than that of its value."""

import torch
from torch import Tensor

from torch_qdq._compat import is_func_transform_active, may_record_tangents


def is_recording(tensor: Tensor | None = None) -> bool:
    """Whether a derivative may be wanted, of `tensor` or of anything.

    Under vmap a tensor hides that it requires a gradient. torch.jit.trace checks its graph against
    one that it traces without gradients, so the two must not differ.
    """
    if torch.is_grad_enabled() and (
        tensor is None or tensor.requires_grad or is_func_transform_active()
    ):
        return True
    return may_record_tangents() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def with_gradient_of(surrogate: Tensor, value: Tensor) -> Tensor:
    """`value`, bit for bit, with the gradient of `surrogate` added to its own."""
    if not is_recording(surrogate):
        return value
    # Subtracting keeps the sign of a zero, which adding would not.
    return value - (surrogate.detach() - surrogate).nan_to_num(0).to(value.dtype)
