"""A call of any op, with its arguments sorted by the part that they play."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_qdq.ops.library import ops

_DATA = "input", "grad", "reference"  # With a value for each element.
_PARAMETERS = "input_min", "input_max", "min_range", "max_range", "scale", "zero_point"

# What each output has a value for: each "element", each "group", or each value of "scale".
OUTPUTS: dict[torch._ops.OpOverload, tuple[str, ...]] = {
    ops.quantize_and_dequantize.default: ("element",),
    ops.quantize_and_dequantize.tensor_bits: ("element",),
    ops.quantize.default: ("element", "group", "group"),
    ops.dequantize.default: ("element",),
    ops.quantize_affine.default: ("element",),
    ops.dequantize_affine.default: ("element",),
    ops.fake_quantize_affine.default: ("element",),
    ops.table.default: ("element",),
    ops.numeric_verify.default: ("element",),
    ops._quantize_and_dequantize_backward.default: ("element",),
    ops._fake_quantize_affine_backward.default: ("element", "scale"),
    ops._dequantize_affine_backward.default: ("scale",),
}


def by_name(op: torch._ops.OpOverload, args: Any, options: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | options


@dataclass(frozen=True)
class Call:
    op: torch._ops.OpOverload
    arguments: dict[str, Any]

    @property
    def input(self) -> Tensor:
        return self.arguments["input"]

    @property
    def axis(self) -> int | None:
        return self.arguments.get("axis")

    @property
    def block_size(self) -> int | None:
        return self.arguments.get("block_size")

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.arguments.items() if isinstance(each, Tensor)}

    @property
    def data(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.tensors.items() if name in _DATA}

    @property
    def parameters(self) -> dict[str, Tensor]:
        """Those that the op reads."""
        if self.observes_range:
            return {}
        return {name: each for name, each in self.tensors.items() if name in _PARAMETERS}

    @property
    def observes_range(self) -> bool:
        if self.op._opname != "quantize_and_dequantize":
            return False
        given = self.arguments.get("range_given")
        return given is False or (given is None and not self.tensors.keys() & _PARAMETERS)

    @property
    def outputs(self) -> tuple[str, ...]:
        """As in `OUTPUTS`, with "nothing" for a gradient that was not asked for."""
        is_unused = self.arguments.get("scale_needs_grad") is False
        return ("element", "nothing") if is_unused else OUTPUTS[self.op]

    def group_shape(self) -> tuple[int, ...]:
        if self.axis is None:
            return ()
        if self.block_size is None:
            return (self.input.size(self.axis),)
        shape = list(self.input.shape)
        shape[self.axis] = -(-shape[self.axis] // self.block_size)
        return tuple(shape)

    def check_shapes(self) -> None:
        """For code that rearranges the tensors, after which the op would not see a mistake."""
        rank = self.input.dim()
        if self.axis is not None and not -rank <= self.axis < rank:
            raise ValueError(f"axis {self.axis} is out of range for an input of {rank} dimensions")
        if self.block_size is not None and (self.block_size < 1 or self.axis is None):
            raise ValueError(
                f"block_size must be positive and have an axis, but got {self.block_size}"
            )
        shapes = {name: [tuple(self.input.shape)] for name in self.data}
        shapes |= {name: [self.group_shape() or (1,), ()] for name in self.parameters}
        for name, allowed in shapes.items():
            if (found := tuple(self.arguments[name].shape)) not in allowed:
                raise ValueError(
                    f"{name} must have shape {list(allowed[0])}, but got {list(found)}"
                )

    def changed(self, **changes: Any) -> "Call":
        return replace(self, arguments=self.arguments | changes)

    def run(self) -> tuple[Tensor, ...]:
        result = self.op(**self.arguments)
        return result if isinstance(result, tuple) else (result,)
