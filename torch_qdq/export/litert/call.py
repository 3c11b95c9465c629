"""One call of an op or an integer kernel, as the functions that write it see it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_qdq.export.litert.builder import Builder
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.kernels import KernelStep


@dataclass(frozen=True)
class OpToWrite:
    """An argument that depends on the model's inputs is an `Operand`. Others are as in torch.

    Attributes:
        op: Such as "aten.add".
        args: In the order of the op's schema. A kernel has only its codes here.
        options: The arguments by name.
        result: What it returns for the example.
        applied_to: Runs it on another first argument.
    """

    op: str
    args: list[Any]
    options: dict[str, Any]
    result: Any
    applied_to: Callable[[Tensor], Any]
    kernel: KernelStep | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.result.shape)

    @property
    def grid(self) -> Grid | None:
        return None if self.kernel is None else self.kernel.output

    def per_axis(self, name: str, count: int, default: Any = None) -> list[int]:
        values = list(self.options.get(name) or default)
        return values * (count // len(values))


Writer = Callable[[Builder, OpToWrite], Any]  # Returns NotImplemented to have the op decomposed.


def writers(table: dict[tuple[str, ...], Writer]) -> dict[str, Writer]:
    return {op: writer for ops, writer in table.items() for op in ops}
