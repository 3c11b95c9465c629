"""`fake_quantize_affine` as a module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_qdq._checks import check_choice, check_flags, check_integer
from torch_qdq._groups import finite_range, spread
from torch_qdq.nn.quantizer import Quantizer, code_range
from torch_qdq.ops.affine import (
    fake_quantize_affine,
    fake_quantize_dynamic,
    quantize_affine,
)
from torch_qdq.ops.affine.dynamic import KernelFactors, fake_quantize_refined
from torch_qdq.ops.arguments import Integers, Reals, as_integers, check_tensor

ScaleAndZero = tuple[Tensor, Tensor | None]  # The zero point is None on a symmetric grid.


class FakeQuantize(Quantizer):
    """Rounds its input to an affine grid, `(code - zero_point) * scale`.

    Args:
        num_bits: 2 to 16.
        signed: Whether the codes are signed.
        symmetric: Keeps the zero point at 0.
        narrow_range: Leaves out the lowest signed code.
        axis: Gives each index along this axis its own range. None is per tensor.
        block_size: Gives each block along `axis` its own range. Needs `per_call`.
        range_shape: With an axis, the number of channels, or the shape of the blocks' scales.
            `per_call` needs it only to learn a gain for each group and not one for all.
        per_call: Takes the range from each input, and needs no calibration.
        per_token: Takes a range from each vector along the input's last axis, on each call.
        learn_range: Lets the optimizer widen or narrow the range.
        round_mode: As for `quantize_affine`.
        reciprocal: As for `quantize_affine`.
        scale_dtype: Rounds each scale to this float type, for a format that stores it so.
    """

    scale: Tensor
    zero_point: Tensor
    quant_min: int
    quant_max: int
    groups = 1  # More for the weight of a grouped transposed convolution.

    def __init__(
        self,
        num_bits: int = 8,
        *,
        signed: bool = True,
        symmetric: bool = False,
        narrow_range: bool = False,
        axis: int | None = None,
        block_size: int | None = None,
        range_shape: int | Sequence[int] | None = None,
        per_call: bool = False,
        per_token: bool = False,
        learn_range: bool = False,
        round_mode: str = "HALF_TO_EVEN",
        reciprocal: bool = False,
        scale_dtype: torch.dtype | None = None,
    ) -> None:
        num_bits = check_integer("num_bits", num_bits, 2, 16)
        check_flags(signed=signed, narrow_range=narrow_range, reciprocal=reciprocal)
        check_choice("round_mode", round_mode, ["HALF_TO_EVEN", "HALF_AWAY_FROM_ZERO", "HALF_UP"])
        super().__init__(
            codes=code_range(num_bits, signed, narrow_range),
            symmetric=symmetric,
            axis=axis,
            block_size=block_size,
            range_shape=range_shape,
            per_call=per_call,
            per_token=per_token,
            learn_range=learn_range,
            scale_dtype=scale_dtype,
        )
        self.num_bits = num_bits
        self.round_mode = round_mode
        self.reciprocal = reciprocal
        if not self.per_call:
            self.register_buffer("scale", self._new_range())
            self.register_buffer("zero_point", self._new_range().int())

    @property
    def code_dtype(self) -> torch.dtype:
        """The narrowest dtype that holds the codes."""
        if self.quant_min < 0:
            return torch.int8 if self.num_bits <= 8 else torch.int16
        return torch.uint8 if self.num_bits <= 8 else torch.uint16

    @property
    def is_fused(self) -> bool:
        """Whether one kernel finds the range and applies it. Not if a user has replaced a step."""
        return (
            self.per_call
            and not self.rounds_scales
            and type(self).grid is FakeQuantize.grid
            and "grid" not in self.__dict__
            and self._has_our_fit()
        )

    def forward(self, input: Tensor, grid: ScaleAndZero | None = None) -> Tensor:
        """`grid` replaces the result of `self.grid(input)`."""
        if not self.enabled:
            return input
        if grid is None and self.is_fused:
            return self.fitted(input)[0]
        try:
            return fake_quantize_affine(input, *(grid or self.grid(input)), **self._options(input))
        except ValueError as error:
            raise self.located(error) from None

    def fitted(
        self, input: Tensor, min_scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For a per-call range, `fake_quantize_dynamic` with this module's options and gain."""
        if not self.per_call:
            raise ValueError(f"{self.label} has per_call=False, so it fits no grid to its input")
        return self._fit(input, self._gain_of_fit(), min_scale)

    def quantize(self, input: Tensor, grid: ScaleAndZero | None = None) -> Tensor:
        """The codes behind the result of `forward`.

        For a prepared layer's weight, whose bias may widen the grid, use `integer_parameters`.
        """
        grid, options = grid or self.grid(input), self._options(input)
        try:
            return quantize_affine(input, *grid, self.code_dtype, **options)
        except ValueError as error:
            raise self.located(error) from None

    def grid(self, input: Tensor | None = None) -> ScaleAndZero:
        """The scale and zero point in use. The latter is None if symmetric.

        Only a quantizer with per-call ranges needs the input.
        """
        if self.per_call:
            check_tensor("input", input)
            assert input is not None
            scale, zero_point = self._observed_grid(input.detach())
        else:
            self._check_ready()
            scale, zero_point = self.scale, self.zero_point
        return self.storable(self._with_gain(scale)), None if self.symmetric else zero_point

    @torch.no_grad()
    def set_grid(self, scale: Reals, zero_point: Integers = 0) -> "FakeQuantize":
        """Stores a known grid, such as a deployed model's, in place of calibrating.

        Returns self. If the range is learned, `freeze()` keeps it on this grid.
        """
        scales = self._checked("scale", scale).float()
        zero_points = self._checked("zero_point", as_integers("zero_point", zero_point))  # type: ignore[arg-type]
        codes = (0, 0) if self.symmetric else (self.quant_min, self.quant_max)
        # The op knows which values are valid.
        nothing = torch.empty(len(scales), 0, device="cpu")
        quantize_affine(nothing, scales.cpu(), zero_points.cpu(), torch.int32, axis=0)
        if not codes[0] <= zero_points.long().min() <= zero_points.long().max() <= codes[1]:
            raise ValueError(f"zero_point must be in {codes[0]}..{codes[1]}, but got {zero_point}")
        self.scale.copy_(scales)
        self.zero_point.copy_(zero_points)
        self._mark_calibrated()
        return self

    def step_sizes(self, input: Tensor, grid: ScaleAndZero | None = None) -> Tensor:
        return spread((grid or self.grid(input))[0], input, **self.grouping(input))

    def _gain_of_fit(self) -> Tensor | None:
        if self.log_gain is None:
            return None
        # Only a 0-d one serves every group.
        return self._gain()[0] if self.range_shape == (1,) else self._gain()

    def _fit_refined(
        self,
        weight: Tensor,
        offsets: Tensor | None,
        gains: Tensor | None,
        factors: KernelFactors,
        min_scale: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        gain, options = self._gain_of_fit(), self._options(weight)
        if gains is not None:
            gain = gains[0] if self.axis is None else gains
        try:
            return fake_quantize_refined(
                weight, offsets, factors, gain, min_scale, symmetric=self.symmetric, **options
            )
        except ValueError as error:
            raise self.located(error) from None

    def _has_our_fit(self) -> bool:
        return type(self).fit_grid is Quantizer.fit_grid and "fit_grid" not in self.__dict__

    def _observed_grid(self, input: Tensor) -> ScaleAndZero:
        is_balanced = (
            self.symmetric and self.quant_min == -self.quant_max
        )  # fit_grid is not for these.
        if is_balanced or self._has_our_fit():
            _, scale, zero_point = self._fit(input, None, None)
            return torch.atleast_1d(scale), torch.atleast_1d(zero_point)
        return self.fit_grid(*finite_range(input, **self.grouping(input)))

    def _fit(
        self, input: Tensor, gain: Tensor | None, min_scale: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        options = self._options(input)
        try:
            return fake_quantize_dynamic(
                input, gain, min_scale, symmetric=self.symmetric, **options
            )
        except ValueError as error:
            raise self.located(error) from None

    def _options(self, input: Tensor) -> dict[str, Any]:
        check_tensor("input", input)
        return {
            "quant_min": self.quant_min,
            "quant_max": self.quant_max,
            "round_mode": self.round_mode,
            "reciprocal": self.reciprocal,
            **self.grouping(input),
        }

    def _store_range(self, low: Tensor, high: Tensor) -> None:
        scale, zero_point = self.fit_grid(low.clamp(max=0), high.clamp(min=0))
        self.scale.copy_(scale)
        if zero_point is not None:
            self.zero_point.copy_(zero_point)
