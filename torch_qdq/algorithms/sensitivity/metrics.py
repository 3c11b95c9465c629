"""How far a quantized model's output is from the float model's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_qdq._checks import check_choice
from torch_qdq.run.outputs import named_fields, named_outputs
from torch_qdq.run.padding import Padding

Metric = Callable[[Any, Any], Tensor | float]

_PIECE = 1 << 18


def _logits(output: Any) -> Tensor | None:
    fields = named_fields(output)
    logits = getattr(output, "logits", None) if fields is None else fields.get("logits")
    return logits if isinstance(logits, Tensor) else None


def _compared(output: Any) -> list[Tensor]:
    """The logits if the output names them, or else its floats, less any scalar loss."""
    logits = _logits(output)
    found = named_outputs(output if logits is None else logits).values()
    floats = [each for each in found if each.is_floating_point()]
    if not floats:
        raise TypeError(
            f"The model's output, a {type(output).__name__}, holds no floats to compare. "
            "Pass metric=lambda float_output, quantized_output: ..."
        )
    return [each for each in floats if each.dim() > 0] or floats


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
    tensor, *others = _compared(output)
    may_be_logits = not others and (named_fields(output) is None or _logits(output) is not None)
    return "kl" if may_be_logits and 1 <= tensor.dim() <= 3 and tensor.size(-1) > 1 else "mse"


def measure(
    metric: str | Metric, expected: Any, actual: Any, padding: Padding
) -> tuple[float, int]:
    """A sum, and how many terms it has."""
    if not isinstance(metric, str):
        _erase_errors_at_padding(expected, actual, padding)
        value = metric(expected, actual)
        try:
            return float(value), 1
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"metric must return one number, but returned {value!r}") from None
    total: Any = 0
    count = 0
    pairs = list(zip(_compared(expected), _compared(actual), strict=True))
    for a, b in pairs[:1] if metric == "kl" else pairs:
        real = padding.real_positions(a)
        if real is None and metric == "mse" and a.dim() == 2:  # One value for each token.
            real = padding.real_positions(a.unsqueeze(-1))
        if real is not None:
            a, b = a[real], b[real]
        for rows in zip(_in_pieces(a), _in_pieces(b), strict=True):
            # The damage of one layer can be under float32's rounding of the logits.
            terms = _BUILT_IN[metric](*(each.double() for each in rows))
            total, count = total + terms.sum(), count + terms.numel()
    return float(total), count


def _in_pieces(tensor: Tensor) -> Sequence[Tensor]:
    """Whole rows that fit the cache, as the logits of a language model are large."""
    rows = torch.atleast_2d(tensor).flatten(0, -2)
    return rows.split(max(_PIECE // max(rows.size(1), 1), 1))


def _erase_errors_at_padding(expected: Any, actual: Any, padding: Padding) -> None:
    """A user's metric gets the outputs in their own shape, so padding cannot be left out."""
    exact = named_outputs(expected)
    for name, tensor in named_outputs(actual).items():
        real = padding.real_positions(tensor)
        if real is not None and name in exact and exact[name].shape == tensor.shape:
            tensor[~real] = exact[name][~real]
