"""How far a quantized model's output is from the float model's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_qdq.nn.checks import check_choice

Metric = Callable[[Any, Any], Tensor | float]


def main_tensor(output: Any) -> Tensor:
    """The logits if the output names them, or else its first floats that are not a scalar loss."""
    logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    )
    found = _float_tensors(output if logits is None else logits)
    if not found:
        raise TypeError(
            f"The model's output, a {type(output).__name__}, holds no floats to compare. "
            "Pass metric=lambda float_output, quantized_output: ..."
        )
    return next((each for each in found if each.dim() > 0), found[0])


def _float_tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, tuple | list):
        return [tensor for each in output for tensor in _float_tensors(each)]
    return [output] if isinstance(output, Tensor) and output.is_floating_point() else []


def _kl_terms(expected: Tensor, actual: Tensor) -> Tensor:
    expected, actual = expected.log_softmax(-1), actual.log_softmax(-1)
    return torch.where(expected == -torch.inf, 0, expected.exp() * (expected - actual)).sum(-1)


def _squared_errors(expected: Tensor, actual: Tensor) -> Tensor:
    return torch.where(expected == actual, 0, expected - actual).square()


_BUILT_IN = {"kl": _kl_terms, "mse": _squared_errors}


def check_metric(metric: str | Metric | None) -> None:
    if metric is not None and not callable(metric):
        check_choice("metric", metric, _BUILT_IN)


def default_metric(output: Any) -> str:
    """KL needs classes along the last axis, which one value or an image does not have."""
    tensor = main_tensor(output)
    return "kl" if 1 <= tensor.dim() <= 3 and tensor.size(-1) > 1 else "mse"


def measure(metric: str | Metric, expected: Any, actual: Any) -> tuple[float, int]:
    """A sum, and how many terms it has."""
    if not isinstance(metric, str):
        value = metric(expected, actual)
        try:
            return float(value), 1
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"metric must return one number, but returned {value!r}") from None
    # The damage of one layer can be under float32's rounding of the logits.
    terms = _BUILT_IN[metric](main_tensor(expected).double(), main_tensor(actual).double())
    return float(terms.sum()), terms.numel()
