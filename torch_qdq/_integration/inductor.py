"""Lets Inductor fuse an op with its elementwise neighbours, where the bits stay the same.

A small *grid op* still checks the parameters and derives each group's grid, so an op's Inductor
form restates only the `apply` step of its formula. Any other call keeps our kernel. That includes
half types, whose roundings Inductor skips between fused ops, and CUDA, where Triton fuses
multiplies and adds.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_qdq import _compat
from torch_qdq._compat import OpOverload
from torch_qdq._groups import has_axis
from torch_qdq._integration.definition import OpDefinition, library_of

Buffer = Any  # A tensor in Inductor's graph.
Element = Any  # One value of it.


class Fusion:
    """What an op's Inductor form is written with. `ops` are Inductor's own, on elements."""

    def __init__(self, inductor: Any) -> None:
        self._inductor = inductor
        self.ops = inductor.ops
        self.roundings: dict[str, Callable[[Element], Element]] = {
            "HALF_TO_EVEN": lambda v: self.ops.round(v),
            "HALF_UP": lambda v: self.ops.floor(v + self.constant(0.5)),
        }

    def constant(self, value: float) -> Element:
        return self.ops.constant(value, torch.float32)

    def clamp(self, v: Element, lo: Element, hi: Element) -> Element:
        v = self.ops.where(self.ops.lt(hi, v), hi, v)
        return self.ops.where(self.ops.lt(v, lo), lo, v)

    def count_groups(
        self, input: Buffer, parameters: Sequence[Buffer], options: dict[str, Any]
    ) -> Any:
        """How many groups there are, or None if the call is one for our kernel."""
        given = [each for each in parameters if each is not None]
        axis, shape, config = options.get("axis"), input.get_size(), self._inductor.config
        if not (
            all(each.get_device().type == "cpu" for each in (input, *given))
            and config.cpu_backend == "cpp"
            and config.cpp.enable_floating_point_contract_flag == "off"
            and not config.cpp.enable_unsafe_math_opt_flag
            and options.get("block_size") is None
            and options.get("round_mode", "HALF_TO_EVEN") in self.roundings
            and (axis is None or has_axis(len(shape), axis))
            and input.get_numel() != 0
            and self._has_elementwise_neighbour()
        ):
            return None
        groups = 1 if axis is None else shape[axis]
        is_groups = self._inductor.state.graph.sizevars.statically_known_list_equals
        fits = all(not each.get_size() or is_groups(each.get_size(), [groups]) for each in given)
        return groups if fits else None

    def kernel(self, op: OpOverload) -> Callable[..., Any]:
        """Calls `op` as it is."""
        return self._inductor.fallback_handler(op, add_to_fallback_set=False)

    def elementwise(
        self, apply: Callable[..., Element], input: Buffer, grid: Sequence[Buffer], axis: int | None
    ) -> Buffer:
        """`apply(element, *fields of its group's grid)` for each element, as float32."""
        inductor, size = self._inductor, input.get_size()
        shape = [1] * len(size)
        if axis is not None:
            shape[axis] = size[axis]
        fields = (inductor.expand(inductor.view(field, shape), size) for field in grid)
        return inductor.make_pointwise(apply, override_return_dtype=torch.float32)(input, *fields)

    def _has_elementwise_neighbour(self) -> bool:
        node = self._inductor.state.graph.current_node
        return any(
            torch.Tag.pointwise in getattr(neighbour.target, "tags", ())
            for neighbour in (node.args[0], *node.users)
        )


def register(definition: OpDefinition) -> None:
    # AOTInductor would write a default dtype as an int, and not load it, so we spell it out.
    has_dtype = any(isinstance(each, torch.dtype) for each in definition.defaults.values())
    if (definition.inductor or has_dtype) and (inductor := _compat.inductor()):
        inductor.lowerings[definition.op] = partial(_lower, definition, Fusion(inductor))


def _lower(definition: OpDefinition, fusion: Fusion, /, *args: Any, **options: Any) -> Buffer:
    args = *args, *definition.positional_defaults[len(args) :]
    options = definition.option_defaults | options
    fused = definition.inductor and definition.inductor(fusion, *args, **options)
    return fusion.kernel(definition.op)(*args, **options) if fused is None else fused


def register_grid_op(op: OpOverload, fields: int) -> None:
    """For `op(first parameter, second parameter, groups, ...)`, which returns float32 vectors."""

    def fake(first: Tensor, second: Tensor | None, groups: int, *args: Any) -> list[Tensor]:
        return [first.new_empty(groups, dtype=torch.float32) for _ in range(fields)]

    torch.library.register_fake(op, fake, lib=library_of(op.namespace))
