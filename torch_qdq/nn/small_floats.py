"""`fake_quantize_float` and `fake_quantize_microscaled` as modules."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torch_qdq._checks import check_choice, check_flags, check_integer
from torch_qdq._groups import finite_range, spread
from torch_qdq.nn.codebook import FakeQuantizeCodebook
from torch_qdq.nn.fake_quantize import FakeQuantize, ScaleAndZero
from torch_qdq.nn.gradients import with_gradient_of
from torch_qdq.nn.nonuniform import NonUniformQuantizer
from torch_qdq.ops.affine import fake_quantize_dynamic
from torch_qdq.ops.arguments import check_tensor
from torch_qdq.ops.small_floats import (
    FLOAT_FORMATS,
    MICROSCALED_FORMATS,
    FloatFormat,
    block_scale,
    fake_quantize_float,
    fake_quantize_microscaled,
    observed_scale,
)
from torch_qdq.ops.small_floats.onnx import FLOAT8_DTYPES
from torch_qdq.ops.small_floats.scales import SCALE_ROUNDINGS, nearest_block_scale

_NVFP4_TOP = 6 * 448  # The largest element times the largest scale of a block.


def _element_format(format: str) -> str:
    blocks = MICROSCALED_FORMATS.get(format)
    return format if blocks is None else blocks.elements


def elements_of(format: str) -> FloatFormat:
    return FLOAT_FORMATS[_element_format(format)]


@functools.cache
def bit_patterns(format: str) -> tuple[float, ...]:
    """The value of each. Those that would be infinite or NaN are never used."""
    elements = elements_of(format)
    steps, sizes = 2**elements.mantissa_bits, []
    for pattern in range(2 ** (elements.bits - 1)):
        exponent, mantissa = divmod(pattern, steps)
        fraction, power = mantissa / steps + (exponent > 0), max(exponent, 1) - 1
        sizes.append(min(math.ldexp(fraction, power + elements.min_exponent), elements.top))
    return *sizes, *(-each for each in sizes)


class SmallFloatQuantizer(NonUniformQuantizer):
    """The base of `FakeQuantizeFloat` and `FakeQuantizeMicroscaled`."""

    scale: Tensor

    def __init__(self, format: str, top: float, **options: Any) -> None:
        super().__init__(format, elements_of(format).bits, codes=(-top, top), **options)
        if not self.per_call:
            self.register_buffer("scale", self._new_range())

    @property
    def entries(self) -> tuple[float, ...]:
        return bit_patterns(self.format)

    @property
    def widest_gap(self) -> float:
        elements = elements_of(self.format)
        return 2.0 ** (math.floor(math.log2(elements.top)) - elements.mantissa_bits)

    def nearest(self, ratios: Tensor) -> Tensor:
        return fake_quantize_float(ratios, 1.0, format=_element_format(self.format))

    def step_sizes(self, input: Tensor, grid: ScaleAndZero | None = None) -> Tensor:
        elements = elements_of(self.format)
        scale = spread((grid or self.grid(input))[0], input, **self.grouping(input))
        sizes = (input.float() / scale).abs().clamp(2.0**elements.min_exponent, elements.top)
        return scale * 2.0 ** (sizes.frexp().exponent - 1 - elements.mantissa_bits)

    def _on_grid(self, input: Tensor, scale: Tensor) -> Tensor:
        format = _element_format(self.format)
        return fake_quantize_float(input, scale.detach(), format=format, **self.grouping(input))

    def _codes_of(self, chosen: Tensor) -> tuple[Tensor, Tensor | None]:
        if dtype := FLOAT8_DTYPES.get(_element_format(self.format)):
            return chosen.to(dtype), None
        codebook = torch.tensor(self.entries, dtype=torch.float32, device=chosen.device)
        half = len(codebook) // 2
        sizes = torch.searchsorted(codebook[:half], chosen.abs().contiguous(), out_int32=True)
        return (sizes + half * chosen.signbit()).byte(), codebook

    def _store_range(self, low: Tensor, high: Tensor) -> None:
        self.scale.copy_(self.fit_grid(low.clamp(max=0), high.clamp(min=0))[0])


class FakeQuantizeFloat(SmallFloatQuantizer):
    """Rounds its input to a small float times a scale.

    Args:
        format: "e4m3", "e5m2", "e2m3", "e3m2" or "e2m1".

    The other arguments are those of `FakeQuantize`.
    """

    def __init__(
        self,
        format: str = "e4m3",
        *,
        axis: int | None = None,
        block_size: int | None = None,
        range_shape: int | Sequence[int] | None = None,
        per_call: bool = False,
        per_token: bool = False,
        learn_range: bool = False,
        scale_dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("format", format, FLOAT_FORMATS)
        super().__init__(
            format,
            FLOAT_FORMATS[format].top,
            axis=axis,
            block_size=block_size,
            range_shape=range_shape,
            per_call=per_call,
            per_token=per_token,
            learn_range=learn_range,
            scale_dtype=scale_dtype,
        )

    def forward(self, input: Tensor, grid: ScaleAndZero | None = None) -> Tensor:
        """`grid` replaces the result of `self.grid(input)`."""
        if not self.enabled:
            return input
        check_tensor("input", input)
        try:
            if self.per_call and not (grid or self.rounds_scales) and self.log_gain is None:
                return fake_quantize_float(input, format=self.format, **self.grouping(input))
            scale, _ = grid or self.grid(input)
            output = self._on_grid(input, scale)
        except ValueError as error:
            raise self.located(error) from None
        return output if self.log_gain is None else self._with_scale_gradient(scale, input, output)

    def grid(self, input: Tensor | None = None) -> ScaleAndZero:
        """The scale in use, and None for a zero point. Only per-call ranges need the input."""
        if self.per_call:
            check_tensor("input", input)
            assert input is not None
            scale, _ = self.fit_grid(*finite_range(input, **self.grouping(input)))
        else:
            self._check_ready()
            scale = self.scale
        if self.log_gain is not None:
            limits = torch.finfo(torch.float32)
            scale = self._with_gain(scale).clamp(limits.tiny, limits.max)
        return self.storable(scale), None

    def fit_grid(self, low: Tensor, high: Tensor) -> ScaleAndZero:
        return observed_scale(torch.maximum(-low, high).float(), self.format), None

    def _with_scale_gradient(self, scale: Tensor, input: Tensor, output: Tensor) -> Tensor:
        """Gives the scale the gradient of learned step size quantization, which the op has not."""
        scale = spread(scale, input, **self.grouping(input))
        ratio, rounded = (each.detach().float() / scale.detach() for each in (input, output))
        slope = rounded - ratio.where(ratio.abs() <= self.quant_max, 0)
        return with_gradient_of(slope.nan_to_num(0) * scale, output)


class FakeQuantizeMicroscaled(SmallFloatQuantizer):
    """Rounds its input to an MX format or to NVFP4. Each call finds the scales of the blocks.

    Args:
        format: "mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4" or "nvfp4".
        axis: The one that the blocks run along.
        scale_rounding: As for `fake_quantize_microscaled`.
        per_call: Takes NVFP4's tensor scale from each input, and not from `calibrate`. The MX
            formats have no such scale.
    """

    def __init__(
        self,
        format: str = "mxfp4",
        *,
        axis: int = -1,
        scale_rounding: str = "FLOOR",
        per_call: bool = False,
    ) -> None:
        check_choice("format", format, MICROSCALED_FORMATS)
        check_scale_rounding(scale_rounding, format)
        check_flags(per_call=per_call)
        super().__init__(
            format,
            _NVFP4_TOP if format == "nvfp4" else elements_of(format).top,
            axis=None,  # That of the stored range, which is the whole tensor's.
            block_size=None,
            range_shape=None,
            per_call=per_call or format != "nvfp4",
            learn_range=False,
        )
        self.block_axis = check_integer("axis", axis, -64, 63)
        self.scale_rounding = scale_rounding

    def forward(self, input: Tensor, grid: ScaleAndZero | None = None) -> Tensor:
        """`grid` replaces the result of `self.grid(input)`."""
        if not self.enabled:
            return input
        check_tensor("input", input)
        try:
            if grid is not None:  # The gradient passes everywhere, as that of the op below does.
                return with_gradient_of(input, self._on_grid(input.detach(), grid[0]))
            return fake_quantize_microscaled(
                input,
                self.tensor_scale(input),
                format=self.format,
                axis=self.block_axis,
                scale_rounding=self.scale_rounding,
            )
        except ValueError as error:
            raise self.located(error) from None

    def tensor_scale(self, input: Tensor) -> Tensor | None:
        if self.format != "nvfp4":
            return None
        if self.per_call:
            # One pass, where torch's ops take three to leave out what is not finite.
            codes: Any = {"quant_min": -_NVFP4_TOP, "quant_max": _NVFP4_TOP}
            return fake_quantize_dynamic(input.detach(), symmetric=True, **codes)[1]
        self._check_ready()
        return self.scale[0]

    def grouping(self, input: Tensor) -> dict[str, Any]:
        return {"axis": self.block_axis, "block_size": MICROSCALED_FORMATS[self.format].block_size}

    def grid(self, input: Tensor | None = None) -> ScaleAndZero:
        """The scale of each block, times NVFP4's tensor scale, and None for a zero point."""
        check_tensor("input", input)
        assert input is not None
        low, high = finite_range(input, **self.grouping(input))
        reach, tensor_scale = torch.maximum(-low, high), self.tensor_scale(input)
        return block_scale(reach, self.format, tensor_scale, self.scale_rounding), None

    def storable(self, scale: Tensor, tensor_scale: Tensor | None = None) -> Tensor:
        return nearest_block_scale(scale, self.format, tensor_scale)

    def _describe_codes(self) -> str:
        rounding = f", scale_rounding={self.scale_rounding}" * (self.scale_rounding != "FLOOR")
        return f"{self.format}, axis={self.block_axis}{rounding}"


AnyFakeQuantize: TypeAlias = (
    FakeQuantize | FakeQuantizeFloat | FakeQuantizeMicroscaled | FakeQuantizeCodebook
)


def check_scale_rounding(scale_rounding: str, format: str | None) -> None:
    check_choice("scale_rounding", scale_rounding, SCALE_ROUNDINGS)
    if scale_rounding != "FLOOR" and (format not in MICROSCALED_FORMATS or format == "nvfp4"):
        raise ValueError(f"scale_rounding is for the MX formats, but format is {format!r}")
