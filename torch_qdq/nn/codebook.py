"""`fake_quantize_codebook` as a module."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_qdq._checks import check_choice
from torch_qdq._groups import finite_range, spread
from torch_qdq.nn.fake_quantize import ScaleAndZero
from torch_qdq.nn.nonuniform import NonUniformQuantizer
from torch_qdq.ops.arguments import Reals, as_reals, check_tensor
from torch_qdq.ops.codebook import fake_quantize_codebook

CODEBOOKS: dict[str, tuple[float, ...]] = {
    "q4_0": tuple(range(-8, 8)),
    "iq4_nl": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}


class FakeQuantizeCodebook(NonUniformQuantizer):
    """Rounds its input to a table's entry times a scale, which each call finds.

    The scale puts each group's value of the greatest magnitude on the entry of the greatest
    magnitude, and so may be negative.

    Args:
        codebook: "q4_0", "iq4_nl", or 2 to 256 different values.

    The other arguments are those of `FakeQuantize`.
    """

    has_signed_scales = True

    def __init__(
        self,
        codebook: str | Reals,
        *,
        axis: int | None = None,
        block_size: int | None = None,
        range_shape: int | Sequence[int] | None = None,
        learn_range: bool = False,
        scale_dtype: torch.dtype | None = None,
    ) -> None:
        entries = _checked_entries(codebook)
        super().__init__(
            codebook if isinstance(codebook, str) else "codebook",
            (len(entries) - 1).bit_length(),
            codes=(min(entries), max(entries)),
            axis=axis,
            block_size=block_size,
            range_shape=range_shape,
            per_call=True,
            learn_range=learn_range,
            scale_dtype=scale_dtype,
        )
        self._entries = entries
        self._widest_gap = max(high - low for low, high in itertools.pairwise(sorted(entries)))

    @property
    def entries(self) -> tuple[float, ...]:
        return self._entries

    @property
    def widest_gap(self) -> float:
        return self._widest_gap

    def forward(self, input: Tensor, grid: ScaleAndZero | None = None) -> Tensor:
        """`grid` replaces the result of `self.grid(input)`."""
        if not self.enabled:
            return input
        scale, _ = grid or self.grid(input)
        try:
            return fake_quantize_codebook(input, self._table(), scale, **self.grouping(input))
        except ValueError as error:
            raise self.located(error) from None

    def grid(self, input: Tensor | None = None) -> ScaleAndZero:
        check_tensor("input", input)
        assert input is not None
        low, high = finite_range(input, **self.grouping(input))
        furthest = high.new_full((), max(self.quant_min, self.quant_max, key=abs))
        return self.storable(self._with_gain(high.where(high > -low, low) / furthest)), None

    def nearest(self, ratios: Tensor) -> Tensor:
        return fake_quantize_codebook(ratios, self._table(), 1.0)

    def step_sizes(self, input: Tensor, grid: ScaleAndZero | None = None) -> Tensor:
        scale = spread((grid or self.grid(input))[0], input, **self.grouping(input))
        ordered = self._table().to(input.device).sort().values
        gaps = torch.searchsorted(ordered[1:-1], (input.float() / scale).contiguous())
        return (scale.abs() * ordered.diff()[gaps]).clamp(min=torch.finfo(torch.float32).tiny)

    def _table(self) -> Tensor:
        return torch.tensor(self._entries, dtype=torch.float32, device="cpu")


def _checked_entries(codebook: str | Reals) -> tuple[float, ...]:
    if isinstance(codebook, str):
        check_choice("codebook", codebook, CODEBOOKS)
        return CODEBOOKS[codebook]
    values = as_reals("codebook", codebook).detach().float()
    is_table = values.dim() == 1 and 2 <= len(values.unique()) == len(values) <= 256
    if not (is_table and values.isfinite().all()):
        raise ValueError(f"codebook must have 2 to 256 different finite values, but got {codebook}")
    return tuple(values.tolist())
