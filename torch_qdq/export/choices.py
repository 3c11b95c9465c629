"""The calls that pick values by their rank. Of equal values, each library picks another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_qdq.readers.mode import name_of
from torch_qdq.run.dataflow import TorchCall

# The arguments that follow the input, and the default of `dim`.
_OF_INDICES = {"argmax": ("dim", None), "argmin": ("dim", None), "argsort": ("dim", -1)}
_OF_PAIRS = {
    **dict.fromkeys(["max", "min"], ("dim", None)),
    "sort": ("dim", -1),
    **dict.fromkeys(["topk", "ordered_topk"], ("k dim largest sorted", -1)),
}


@dataclass(frozen=True)
class Choice:
    name: str
    values: Tensor
    indices: Tensor
    dim: int | None
    is_sorted: bool

    def picked(self, indices: Tensor) -> Tensor:
        if self.dim is None:
            return self.values.take(indices)
        along = indices if indices.dim() == self.values.dim() else indices.unsqueeze(self.dim)
        return self.values.gather(self.dim, along).view(indices.shape)

    def is_possible(self, indices: Tensor) -> bool:
        """Whether they are in range, and pick nothing twice."""
        size = self.values.numel() if self.dim is None else self.values.size(self.dim)
        has_rows = self.dim is not None and indices.dim() == self.values.dim()
        is_distinct = not has_rows or indices.sort(self.dim).values.diff(dim=self.dim).all()  # type: ignore[arg-type]
        return bool(is_distinct and ((indices >= 0) & (indices < size)).all())

    def ranked(self, indices: Tensor) -> Tensor:
        picked = self.picked(indices)
        return picked if self.is_sorted else picked.sort(self.dim).values  # type: ignore[arg-type]


class Choosing(TorchFunctionMode):
    """Shows each choice to `visit`, which may return other indices to go on with."""

    def __init__(self, visit: Callable[[Choice], Tensor | None]) -> None:
        super().__init__()
        self._visit = visit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), name_of(func).strip("_")
        call = TorchCall(name, args, kwargs or {}, result)
        if not is_choice(name, call.input, result):
            return result
        is_pair = name in _OF_PAIRS
        names, dim = (_OF_PAIRS if is_pair else _OF_INDICES)[name]
        given = call.arguments("input", *names.split())
        dim, own = given.get("dim", given.get("axis", dim)), result[1] if is_pair else result
        choice = Choice(name, given["input"], own, dim, given.get("sorted", True))
        indices = self._visit(choice)
        if indices is None:
            return result
        return type(result)((choice.picked(indices), indices)) if is_pair else indices


def is_choice(name: str, input: Any, result: Any) -> bool:
    """Equal integers are exactly so, and only `topk` has no rule for those."""
    if name not in (_OF_PAIRS if isinstance(result, tuple) else _OF_INDICES):
        return False
    return input.dim() > 0 and (input.is_floating_point() or "topk" in name)


def next_like(choice: Choice, others: Iterator[Tensor]) -> Tensor | None:
    """The indices of the same call in another run, unless that took another path."""
    indices = next(others, None)
    return indices.long() if indices is not None and indices.shape == choice.indices.shape else None
