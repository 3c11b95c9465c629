"""The steps of an integer model that are the same in every runtime."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from torch_qdq._compat import is_traced
from torch_qdq.integer.chains import Link
from torch_qdq.integer.freeze import StoredBias, floats_of
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.lookup import Form, tabulated
from torch_qdq.nn import QuantizedTensor
from torch_qdq.ops.table import table
from torch_qdq.packed.lazy import lazy_weight
from torch_qdq.packed.matrix import PackedMatrix
from torch_qdq.packed.weight import RowLayout


class Step(nn.Module):
    """Takes codes on the grids `inputs`, and returns codes on `output`, or floats if it is None.

    A fused clamp is an `output` with fewer codes.
    """

    def __init__(self, inputs: Sequence[Grid], output: Grid | None) -> None:
        super().__init__()
        self.inputs, self.output = list(inputs), output

    def forward(self, *args: Any, **options: Any) -> Any:
        result, grid = self.compute(*args, **options), self.output
        if grid is None or grid.fills_its_dtype:
            return result
        return result.clamp(grid.lowest, grid.highest)

    compute: Callable[..., Any]

    def get_extra_state(self) -> Tensor:
        """The grids. As buffers on a GPU, each would have to be waited for."""
        rows = [
            [grid.scale, grid.zero_point, grid.lowest, grid.highest, torch.iinfo(grid.dtype).max]
            for grid in self._grids()
        ]
        return torch.tensor(rows, dtype=torch.float64, device="cpu").view(-1, 5)

    def set_extra_state(self, state: Tensor) -> None:
        grids = [
            replace(grid, scale=scale, zero_point=int(zero), lowest=int(low), highest=int(high))
            for grid, (scale, zero, low, high, _) in zip(self._grids(), state.tolist(), strict=True)
        ]
        self.inputs, self.output = grids[: len(self.inputs)], self.output and grids[-1]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        ours, errors = self.get_extra_state(), args[-1]
        theirs = state_dict.get(f"{prefix}_extra_state", ours)
        if theirs[:, -1].tolist() == ours[:, -1].tolist():
            super()._load_from_state_dict(state_dict, prefix, *args)
        else:
            errors.append(
                f"{prefix[:-1]} has codes of another type in the state dict. Convert a model that "
                "was prepared with the same target and widths."
            )

    def _grids(self) -> list[Grid]:
        return list(filter(None, [*self.inputs, self.output]))

    def extra_repr(self) -> str:
        grid = self.output
        if grid is None:
            return ""
        codes = f"{grid.lowest}..{grid.highest}"
        return f"scale={grid.scale:.4g}, zero_point={grid.zero_point}, codes={codes}"


def ordered_topk(input: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    """Of equal values the first comes first, as in the runtimes. Values on a grid often are."""
    if has_torch_function_unary(input):
        return handle_torch_function(ordered_topk, [input], input, k, dim, largest)
    values, indices = input.sort(stable=True, dim=dim, descending=largest)
    return (
        (values.narrow(dim, 0, k), indices.narrow(dim, 0, k)) if input.dim() else (values, indices)
    )


class Quantize(Step):
    output: Grid

    def forward(self, values: Tensor) -> Tensor:
        return self.output.codes_of(values)


class Dequantize(Step):
    def compute(self, codes: Tensor) -> Tensor:
        return self.inputs[0].values_of(codes)


class Constant(Step):
    codes: Tensor

    def __init__(self, values: Tensor, output: Grid) -> None:
        super().__init__([], output)
        self.register_buffer("codes", output.codes_of(values))

    def forward(self) -> Tensor:
        return self.codes


class Clamp(Step):
    def compute(self, codes: Tensor) -> Tensor:
        return codes


class Pad(Step):
    def compute(self, codes: Tensor, pad: list[int]) -> Tensor:
        return F.pad(codes, pad, value=self.inputs[0].zero_point)


class Lookup(Step):
    """A function of one element, with an entry for each code.

    If the function is one op, `op` has its name and its plain options. With `factors`, each
    channel has entries of its own.
    """

    entries: Tensor
    factors: Tensor | None
    form: Form | None = None

    def __init__(
        self,
        input: Grid,
        output: Grid,
        function: Callable[[Tensor], Tensor],
        op: tuple[str, dict[str, Any]] | None,
        form: Form | None = None,
        factors: Tensor | None = None,
    ) -> None:
        super().__init__([input], output)
        self.op, self.form = op, form
        self.register_buffer("entries", tabulated(function, form, factors, input, output)[0])
        self.register_buffer("factors", factors)

    def compute(self, codes: Tensor) -> Tensor:
        if self.factors is not None:
            count, width = self.entries.shape
            starts = torch.arange(count, device=codes.device).view_as(self.factors) * width
            return self.entries.take(codes.long().bitwise_and_(width - 1).add_(starts))
        if codes.itemsize == self.entries.itemsize == 1:
            return table(codes, self.entries)
        return self.entries.take(codes.long())

    def chain(self) -> list[Link]:
        """Empty unless it gives the entries, which a state dict may have brought."""
        if self.form is None or self.output is None:
            return []
        links, entries = self.form.chain(self.factors, self.inputs[0], self.output)
        return links if links and entries.equal(self.entries) else []

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if (entries := state_dict.get(f"{prefix}entries")) is not None:
            factors, device = state_dict.get(f"{prefix}factors"), self.entries.device
            channels = () if factors is None else (len(factors),)
            if entries.shape == (*channels, self.entries.size(-1)):
                self.entries = self.entries.new_empty(entries.shape)
                self.factors = None if factors is None else torch.empty_like(factors, device=device)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.use(self.form)

    def use(self, form: Form | None) -> None:
        """Entries that its chain gave on another CPU become those of `form`."""
        self.form = form
        if form is not None and self.output is not None and not self.entries.is_meta:
            self.entries = form.adopted(self.entries, self.factors, self.inputs[0], self.output)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "factors"):  # Format 0.2
            self.register_buffer("factors", None)


class WeightedStep(Step):
    """Has a weight as buffers, so that it is in the state. A symmetric one has no `zero_point`."""

    weight: Tensor
    scale: Tensor
    zero_point: Tensor | None

    def hold(self, weight: QuantizedTensor, shape: Sequence[int]) -> None:
        """`shape` is that of the scales and zero points, which it repeats if there is only one."""
        self.num_bits = weight.num_bits
        self.register_buffer("weight", weight.codes)
        zero_point = None if weight.symmetric else weight.zero_point
        for name, each in ("scale", weight.scale), ("zero_point", zero_point):
            repeated = None if each is None else each.flatten().expand(math.prod(shape))
            self.register_buffer(
                name, None if repeated is None else repeated.reshape(shape).clone()
            )


class Parameters(WeightedStep):
    """The floats of a quantized weight and its bias, for an op that runs in float.

    Attributes:
        is_for_linear: Whether only linear ops read the weight, so that it can stay in codes.
    """

    bias: Tensor | None
    is_for_linear = False

    def __init__(self, weight: QuantizedTensor, bias: StoredBias) -> None:
        super().__init__([], None)
        self.hold(weight, weight.scale.shape)
        self.register_buffer("bias", floats_of(bias))
        self.grouping = {name: getattr(weight, name) for name in ("axis", "block_size", "groups")}

    def compute(self) -> tuple[Tensor, Tensor | None]:
        axis, block_size, _ = self.grouping.values()
        has_rows = axis in ((None, 0) if block_size is None else (1, -1))
        is_packable = has_rows and self.weight.dim() == 2 and self.weight.itemsize == 1
        if not (self.is_for_linear and is_packable) or is_traced():
            return self.floats()
        matrix = PackedMatrix(
            self.weight, self.scale, self.zero_point, None, self.weight.size(1), 8, block_size
        )
        layout = RowLayout(tuple(self.weight.shape), (1,), 1, 8, block_size)
        return lazy_weight(matrix, layout, torch.float32), self.bias

    def floats(self) -> tuple[Tensor, Tensor | None]:
        zero_point = self.zero_point
        if zero_point is None:
            zero_point = torch.zeros_like(self.scale, dtype=self.weight.dtype)
        weight = QuantizedTensor(self.weight, self.scale, zero_point, **self.grouping)
        return weight.dequantize(), self.bias


class Embedding(WeightedStep):
    """Only the rows that are looked up become floats."""

    def __init__(self, weight: QuantizedTensor) -> None:
        super().__init__([], None)
        self.hold(weight, [len(weight.codes), 1])

    def compute(self, indices: Tensor) -> Tensor:
        steps = F.embedding(indices, self.weight)
        if self.zero_point is not None:
            steps = steps.int() - F.embedding(indices, self.zero_point)
        return steps * F.embedding(indices, self.scale)
