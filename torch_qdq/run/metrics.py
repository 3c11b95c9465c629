"""How far a quantized model's output is from the float model's."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_qdq._checks import check_choice
from torch_qdq._float64 import in_float64
from torch_qdq.graph.structure import items_of
from torch_qdq.run.outputs import named_outputs
from torch_qdq.run.padding import Padding

Metric = Callable[[Any, Any], Tensor | float]
_PIECE = 1 << 18
_BY_PRODUCTS = re.compile("hidden|attentions|state|past_key|cache|mems|router")


@dataclass(frozen=True)
class Damage:
    """The sum of the metric's terms for each sample, and how many terms there are."""

    rows: Tensor
    count: int

    @staticmethod
    def of(parts: Sequence["Damage"]) -> "Damage":
        return Damage(torch.cat([each.rows for each in parts]), sum(each.count for each in parts))

    def summed(self) -> "Damage":
        return Damage(self.rows.sum(0, keepdim=True), self.count)

    @property
    def mean(self) -> float:
        return float(self.rows.sum()) / self.count if self.count else math.nan


def check_metric(metric: str | Metric | None) -> None:
    if metric is not None and not callable(metric):
        check_choice("metric", metric, _BUILT_IN)


def default_metric(output: Any) -> str:
    """KL is blind to values that are no logits, and only their name tells."""
    logits = _logits(output)
    if logits is None or not logits.is_floating_point() or len(compared(output)) > 1:
        return "mse"
    return "kl" if logits.dim() <= 3 and logits.shape[-1:] > (1,) else "mse"


def compared(output: Any) -> dict[str, Tensor]:
    """Its floats, less any scalar loss, and less what transformers returns on the way to logits."""
    found, logits = named_outputs(output), _logits(output)
    if logits is not None:
        found = {"logits": logits} | {k: v for k, v in found.items() if not _BY_PRODUCTS.search(k)}
    floats = {name: each for name, each in found.items() if each.is_floating_point()}
    if not floats:
        raise TypeError(
            f"The model's output, a {type(output).__name__}, holds no floats to compare. "
            "Pass metric=lambda float_output, quantized_output: ..."
        )
    return {name: each for name, each in floats.items() if each.dim() > 0} or floats


def measure(metric: str | Metric, expected: Any, actual: Any, padding: Padding) -> Damage:
    if not isinstance(metric, str):
        # It gets the outputs in their own shape, so padding cannot be left out.
        exact = named_outputs(expected)
        for name, tensor in named_outputs(actual).items():
            if (padded := padding_of(padding, name, tensor)) is not None:
                tensor[padded] = exact[name][padded]
        value = metric(expected, actual)
        try:
            return Damage(torch.tensor([float(value)], dtype=torch.float64, device="cpu"), 1)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"metric must return one number, but returned {value!r}") from None
    parts = []
    pairs = list(zip(compared(expected).items(), compared(actual).values(), strict=True))
    for (name, a), b in pairs[:1] if metric == "kl" else pairs:
        padded, shape = padding_of(padding, name, a), torch.atleast_2d(a).shape
        samples = torch.arange(shape[0], device=a.device).repeat_interleave(shape[1:-1].numel())
        if padded is not None and a.dim() > 1 and padded.stride(-1) == 0:  # Whole rows.
            real = ~padded[..., 0]
            a, b, samples = a[real], b[real], samples[real.flatten()]
        elif padded is not None and metric == "mse":
            samples = samples.repeat_interleave(shape[-1])[~padded.flatten()]
            a, b = a[~padded, None], b[~padded, None]
        sums, count = torch.zeros(shape[0], dtype=torch.float64, device="cpu"), 0
        pieces = _in_pieces(a)
        owners = samples.cpu().split([len(each) for each in pieces])
        for ours, theirs, at in zip(pieces, _in_pieces(b), owners, strict=True):
            # The damage of one layer can be under float32's rounding of the logits.
            terms = _BUILT_IN[metric](in_float64(ours), in_float64(theirs))
            sums.index_add_(0, at, terms.sum(1).cpu())
            count += terms.numel()
        parts.append(Damage(sums, count))
    return Damage.of(parts)


def padding_of(padding: Padding, name: str, tensor: Tensor) -> Tensor | None:
    padded = padding.outputs.get(name)
    return padded if padded is not None and padded.shape == tensor.shape else None


def _logits(output: Any) -> Tensor | None:
    logits = (items_of(output) or {}).get("logits", getattr(output, "logits", None))
    return logits if isinstance(logits, Tensor) else None


def _kl_terms(expected: Tensor, actual: Tensor) -> Tensor:
    expected, actual = expected.log_softmax(-1), actual.log_softmax(-1)
    terms = torch.where(expected == -torch.inf, 0, expected.exp() * (expected - actual))
    return terms.sum(-1, keepdim=True)


def _squared_errors(expected: Tensor, actual: Tensor) -> Tensor:
    return torch.where(expected == actual, 0, expected - actual).square()


_BUILT_IN = {"kl": _kl_terms, "mse": _squared_errors}


def _in_pieces(tensor: Tensor) -> Sequence[Tensor]:
    """Whole rows that fit the cache, as the logits of a language model are large."""
    rows = torch.atleast_2d(tensor).flatten(0, -2)
    return rows.split(max(_PIECE // max(rows.size(1), 1), 1))
