"""The tensors that the ops take for one packed matrix."""

from typing import Any, NamedTuple

from torch import Tensor, dtype

from torch_qdq.nn.fake_quantize import FakeQuantize
from torch_qdq.ops.affine import dequantize_affine
from torch_qdq.ops.packed import call_dequantize, call_linear


class InputOptions(NamedTuple):
    """Those of `packed_linear`, in its order."""

    input_range: str | None = None
    input_scale: Tensor | None = None
    input_zero_point: Tensor | None = None
    input_block_size: int | None = None
    quant_min: int = -128
    quant_max: int = 127
    round_mode: str = "HALF_TO_EVEN"
    reciprocal: bool = False
    symmetric: bool = False


FLOAT_INPUT = InputOptions()


class PackedMatrix(NamedTuple):
    """Codes of more than 8 bits are int16, and can only be dequantized."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    codebook: Tensor | None
    length: int
    num_bits: int
    block_size: int | None

    def rows(self, index: slice | Tensor) -> "PackedMatrix":
        def of(tensor: Any) -> Any:
            if tensor is None or tensor.dim() == 0:
                return tensor
            return tensor[index] if isinstance(index, slice) else tensor.index_select(0, index)

        return PackedMatrix(of(self.codes), of(self.scale), of(self.zero_point), *self[3:])

    def dequantize(self, dtype: dtype) -> Tensor:
        if self.num_bits <= 8:
            return call_dequantize(*self, dtype)
        axis = self.scale.dim() - 1 if self.scale.dim() else None
        return dequantize_affine(*self[:3], axis=axis, block_size=self.block_size, dtype=dtype)

    def linear(
        self, input: Tensor, bias: Tensor | None, options: InputOptions = FLOAT_INPUT
    ) -> Tensor:
        codes, scale, zero_point, codebook, length, num_bits, block_size = self
        if input.dim() == 0 or input.size(-1) != length:  # The op cannot tell an odd length.
            raise ValueError(
                f"input must have {length} features, but has the shape {list(input.shape)}"
            )
        return call_linear(
            input, codes, scale, zero_point, bias, num_bits, block_size, codebook, *options
        )


def options_for(quantizer: Any) -> InputOptions | None:
    """With which the op does the work of an input's quantizer. None if it cannot."""
    if quantizer is None or not quantizer.enabled:
        return FLOAT_INPUT
    # Not by its type, as torch.export wraps modules in subclasses.
    if type(quantizer).forward is not FakeQuantize.forward:
        return None
    has_blocks = quantizer.axis == -1 and quantizer.block_size is not None
    if not (quantizer.per_token or has_blocks or quantizer.axis is None):
        return None
    codes = quantizer.quant_min, quantizer.quant_max, quantizer.round_mode, quantizer.reciprocal
    if not quantizer.per_call:
        scale, zero_point = quantizer.grid()
        return InputOptions("static", scale.detach(), zero_point, None, *codes)
    if not quantizer.is_fused or quantizer.log_gain is not None:
        return None
    input_range = "per_tensor" if quantizer.axis is None else "per_token"
    return InputOptions(input_range, None, None, quantizer.block_size, *codes, quantizer.symmetric)
