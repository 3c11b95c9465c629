"""`fake_quantize_float` and `fake_quantize_microscaled` as modules."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torch_qdq._checks import check_choice, check_flags, check_integer
from torch_qdq._groups import finite_range, spread
from torch_qdq.nn.fake_quantize import FakeQuantize, ScaleAndZero
from torch_qdq.nn.gradients import with_gradient_of
from torch_qdq.nn.quantized_tensor import QuantizedTensor
from torch_qdq.nn.quantizer import Quantizer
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
from torch_qdq.ops.small_floats.scales import SCALE_ROUNDINGS

_NVFP4_TOP = 6 * 448  # The largest element times the largest scale of a block.


def _element_format(format: str) -> str:
    blocks = MICROSCALED_FORMATS.get(format)
    return format if blocks is None else blocks.elements


def elements_of(format: str) -> FloatFormat:
    return FLOAT_FORMATS[_element_format(format)]


class SmallFloatQuantizer(Quantizer):
    """The base of `FakeQuantizeFloat` and `FakeQuantizeMicroscaled`."""

    scale: Tensor

    def __init__(self, format: str, top: float, **options: Any) -> None:
        super().__init__(codes=(-top, top), symmetric=True, **options)
        self.format = format
        self.num_bits = elements_of(format).bits
        if not self.per_call:
            self.register_buffer("scale", self._new_range())

    def stored(self, input: Tensor) -> QuantizedTensor:
        """The float8 codes and the scales behind the result of `forward`."""
        raise ValueError(f"{self.label} has the format {self.format!r}, and only FP8 has codes")

    def step_sizes(self, input: Tensor) -> Tensor:
        elements, scale = elements_of(self.format), self.element_scales(input)
        sizes = (input.float() / scale).abs().clamp(2.0**elements.min_exponent, elements.top)
        return scale * 2.0 ** (sizes.frexp().exponent - 1 - elements.mantissa_bits)

    def element_scales(self, input: Tensor) -> Tensor:
        """In a shape that broadcasts to `input`."""
        return spread(self.scales(input), input, **self.grouping(input))

    def scales(self, input: Tensor) -> Tensor:
        """One for each group."""
        raise NotImplementedError

    @property
    def element_format(self) -> str:
        return _element_format(self.format)

    def _store_range(self, low: Tensor, high: Tensor) -> None:
        self.scale.copy_(self.fit_grid(low.clamp(max=0), high.clamp(min=0))[0])

    def _describe_codes(self) -> str:
        return self.format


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
        )

    def forward(self, input: Tensor) -> Tensor:
        if not self.enabled:
            return input
        check_tensor("input", input)
        try:
            if self.per_call and self.log_gain is None:
                return fake_quantize_float(input, format=self.format, **self.grouping(input))
            scale, _ = self.grid(input)
            output = fake_quantize_float(
                input, scale.detach(), format=self.format, **self.grouping(input)
            )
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
        if self.log_gain is None:
            return scale, None
        limits = torch.finfo(torch.float32)
        return self._with_gain(scale).clamp(limits.tiny, limits.max), None

    def fit_grid(self, low: Tensor, high: Tensor) -> ScaleAndZero:
        return observed_scale(torch.maximum(-low, high).float(), self.format), None

    def stored(self, input: Tensor) -> QuantizedTensor:
        if self.format not in FLOAT8_DTYPES:
            return super().stored(input)
        scale, grouping = self.grid(input)[0].detach(), self.grouping(input)
        ratio = input.detach().float() / spread(scale, input, **grouping)
        codes = fake_quantize_float(ratio, 1.0, format=self.format).to(FLOAT8_DTYPES[self.format])
        return QuantizedTensor(
            codes, scale, codes.new_zeros(scale.shape), symmetric=True, **grouping
        )

    def scales(self, input: Tensor) -> Tensor:
        return self.grid(input)[0]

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

    def forward(self, input: Tensor) -> Tensor:
        if not self.enabled:
            return input
        check_tensor("input", input)
        try:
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
        """NVFP4's second scale, and None for the MX formats."""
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

    def scales(self, input: Tensor) -> Tensor:
        low, high = finite_range(input, **self.grouping(input))
        reach, tensor_scale = torch.maximum(-low, high), self.tensor_scale(input)
        return block_scale(reach, self.format, tensor_scale, self.scale_rounding)

    def _describe_codes(self) -> str:
        rounding = f", scale_rounding={self.scale_rounding}" * (self.scale_rounding != "FLOOR")
        return f"{self.format}, axis={self.block_axis}{rounding}"


AnyFakeQuantize: TypeAlias = FakeQuantize | FakeQuantizeFloat | FakeQuantizeMicroscaled


def check_scale_rounding(scale_rounding: str, format: str | None) -> None:
    check_choice("scale_rounding", scale_rounding, SCALE_ROUNDINGS)
    if scale_rounding != "FLOOR" and (format not in MICROSCALED_FORMATS or format == "nvfp4"):
        raise ValueError(f"scale_rounding is for the MX formats, but format is {format!r}")
