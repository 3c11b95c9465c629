"""A call of any op, with its arguments sorted by the part that they play."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from torch_qdq._groups import check_grouping, group_shape
from torch_qdq._integration.definition import Arguments, OpDefinition, Outputs


@dataclass(frozen=True)
class OpCall:
    definition: OpDefinition
    arguments: Arguments

    @property
    def input(self) -> Tensor:
        return self.arguments["input"]

    @property
    def is_lone_block(self) -> bool:
        """An op that always works in blocks takes a 0-d input as one, though it has no axis."""
        return self.definition.implied_block_size is not None and self.input.dim() == 0

    @property
    def axis(self) -> int | None:
        default = self.definition.defaults.get("axis")
        return None if self.is_lone_block else self.arguments.get("axis", default)

    @property
    def block_size(self) -> int | None:
        implied = self.definition.implied_block_size
        if implied is None or self.is_lone_block:
            return self.arguments.get("block_size")
        return implied(self.definition.defaults | self.arguments)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.arguments.items() if isinstance(each, Tensor)}

    @property
    def data(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.tensors.items() if name in self.definition.data}

    @property
    def parameters(self) -> dict[str, Tensor]:
        """Those that the op reads."""
        names = set(self.definition.parameters) - set(self.ignored)
        return {name: each for name, each in self.tensors.items() if name in names}

    @property
    def ignored(self) -> tuple[str, ...]:
        return self.definition.range_parameters if self.observes_range else ()

    @property
    def observes_range(self) -> bool:
        return self.definition.observes_range(self.arguments)

    @property
    def outputs(self) -> Outputs:
        outputs = self.definition.outputs
        return outputs(self.arguments) if callable(outputs) else outputs

    def group_shape(self) -> tuple[int, ...]:
        return group_shape(self.input.shape, self.axis, self.block_size)

    def check_shapes(self) -> None:
        """For code that rearranges the tensors, after which the op would not see a mistake."""
        check_grouping(self.input.dim(), self.axis, self.block_size)
        shapes = {name: [tuple(self.input.shape)] for name in self.data}
        shapes |= {name: [self.group_shape() or (1,), ()] for name in self.parameters}
        for name, allowed in shapes.items():
            if (found := tuple(self.arguments[name].shape)) not in allowed:
                raise ValueError(
                    f"{name} must have shape {list(allowed[0])}, but got {list(found)}"
                )

    def changed(self, **changes: Any) -> "OpCall":
        return replace(self, arguments=self.arguments | changes)

    def run(self) -> tuple[Tensor, ...]:
        result = self.definition.op(**self.arguments)
        return result if isinstance(result, tuple) else (result,)
