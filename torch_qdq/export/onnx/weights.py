"""Stores weights in as few bytes as their bits allow, and in a type that does not saturate."""

import math
from dataclasses import dataclass, replace

import torch
from onnxscript import ir
from torch import Tensor
from torch.nn import functional

from torch_qdq._integration.onnx.values import Value
from torch_qdq.export.onnx.builder import Builder
from torch_qdq.export.onnx.placeholders import Bias
from torch_qdq.nn import QuantizedTensor
from torch_qdq.ops.onnx_steps import spread

# Without VNNI, x86 adds pairs of uint8 times int8 in 16 bits. Twice 255 times this still fits.
_MOST_SAFE_CODE = 64
_BLOCKS = 16, 32, 64, 128, 256  # Those that MatMulNBits takes.
_BLOCK_FOR_A_ROW = 128


@dataclass(frozen=True)
class Blocks:
    """A weight as MatMulNBits takes it: `[outputs, blocks, bytes]`, about the middle code."""

    data: ir.Value
    zero_point: Tensor  # Unsigned, as the data is, and in the shape of the weight's scale.
    bits: int
    size: int


def as_rows(weight: QuantizedTensor, output_axis: int) -> QuantizedTensor | None:
    """A signed matrix of at most 8 bits, with a row for each output. None for any other."""
    if weight.codes.dim() != 2 or weight.codes.dtype != torch.int8:
        return None
    along = output_axis if weight.block_size is None else 1 - output_axis
    if weight.axis is not None and weight.axis % 2 != along:
        return None
    tensors = weight.codes, weight.scale, weight.zero_point
    codes, scale, zero_point = (each.t() if output_axis else each for each in tensors)
    axis = None if weight.axis is None else int(weight.block_size is not None)
    return replace(weight, codes=codes, scale=scale, zero_point=zero_point, axis=axis)


def in_blocks_of(rows: QuantizedTensor, size: int) -> QuantizedTensor | None:
    """The same values. None if MatMulNBits has no such blocks, or if one would span two grids."""
    inputs = rows.codes.size(1)
    own = rows.block_size or inputs
    if size not in _BLOCKS or (own < inputs and own % size):
        return None
    blocks = torch.arange(0, inputs, size) // own
    scale, zero_point = (_by_block(each, rows)[:, blocks] for each in (rows.scale, rows.zero_point))
    return replace(rows, scale=scale, zero_point=zero_point, axis=1, block_size=size)


def shared_zero_point(zero_point: Tensor) -> Tensor | None:
    """The one that all groups have, or None if they differ."""
    distinct = zero_point.unique()
    return distinct[0] if len(distinct) == 1 else None


class Weights:
    """`dtype` is that of all 8-bit codes, or None for int8 wherever it cannot saturate."""

    def __init__(self, builder: Builder, dtype: torch.dtype | None) -> None:
        self.may_saturate = False
        self._add, self._dtype = builder, dtype

    def codes(
        self, weight: QuantizedTensor, *, is_summed_in_pairs: bool = True
    ) -> tuple[ir.Value, Tensor]:
        """Returns them, and the zero points that go with the type that they were given."""
        codes, zero_point = weight.codes, weight.zero_point.to(weight.codes.dtype)
        if codes.dtype == torch.int8:
            # The kernels multiply the codes as they are, and take the zero points off the sums.
            is_safe = not is_summed_in_pairs or _largest(codes) <= _MOST_SAFE_CODE
            if self._dtype == torch.uint8 or (self._dtype is None and not is_safe):
                offset = 8 if weight.num_bits <= 4 else 128
                codes, zero_point = (
                    each.view(torch.uint8) + offset for each in (codes, zero_point)
                )
            else:
                self.may_saturate |= not is_safe
        return self._compact(weight, "codes", codes), zero_point

    def _compact(self, weight: QuantizedTensor, part: str, codes: Tensor) -> ir.Value:
        name = f"{weight.name}_{part}"
        if weight.num_bits > 4:
            return self._add.stored(name, codes)
        # The integer kernels take bytes. The runtime widens these once, as it loads them.
        nibbles = ir.DataType.INT4 if codes.dtype == torch.int8 else ir.DataType.UINT4
        return self._add.cast(self._add.stored(name, codes, nibbles), codes.dtype)

    def scale(self, weight: QuantizedTensor) -> ir.Value:
        scale = weight.scale.reshape(()) if weight.axis is None else weight.scale
        return self._add.stored(f"{weight.name}_scale", scale)

    def dequantized(self, weight: QuantizedTensor, *, is_summed_in_pairs: bool = True) -> ir.Value:
        """Even FP8 gets a zero point, or older runtimes move it across a Transpose as bytes."""
        codes, zero_point = self.codes(weight, is_summed_in_pairs=is_summed_in_pairs)
        zero_point = zero_point.reshape(()) if weight.axis is None else zero_point
        grid = self.scale(weight), self._add.stored(f"{weight.name}_zero_point", zero_point)
        grouping = {} if weight.axis is None else {"axis": weight.axis % weight.codes.dim()}
        grouping |= {"block_size": weight.block_size} if weight.block_size else {}
        return self._add.op("DequantizeLinear", codes, *grid, **grouping)

    def widened(self, weight: QuantizedTensor) -> ir.Value:
        """The same floats by arithmetic, which the runtime does once, as it loads the file.

        If it saw DequantizeLinear before a MatMul, it would round the other operand to 8 bits.
        """
        add, (codes, zero_point) = self._add, self.codes(weight, is_summed_in_pairs=False)
        steps = Value(add, codes, zero_point.dtype, weight.codes.shape).cast(torch.float32)

        def spread_over(parameter: ir.Value) -> Value:
            value = Value(add, parameter, torch.float32, weight.scale.shape)
            return spread(value, steps, weight.axis, weight.block_size)

        if (shared := shared_zero_point(zero_point)) is None:
            stored = self._compact(weight, "zero_point", zero_point)
            steps -= spread_over(add.cast(stored, torch.float32))
        elif shared:
            steps -= float(shared)
        return (steps * spread_over(add.stored(f"{weight.name}_scale", weight.scale))).handle

    def bias(self, bias: Bias) -> ir.Value:
        if isinstance(bias.values, Tensor):
            return self._add.stored(bias.name, bias.values)
        codes = self._add.stored(f"{bias.name}_codes", bias.values.codes)
        scale = self._add.stored(f"{bias.name}_scale", bias.values.scale.squeeze(0))
        return self._add.op("DequantizeLinear", codes, scale, axis=0)

    def blocks(self, rows: QuantizedTensor) -> Blocks | None:
        """None if MatMulNBits has no such blocks, or if it would only be slower than floats."""
        inputs, bits = rows.codes.size(1), 4 if rows.num_bits <= 4 else 8
        size = math.gcd(rows.block_size or math.gcd(inputs, _BLOCK_FOR_A_ROW), _BLOCKS[-1])
        if rows.block_size is None or rows.block_size >= inputs:
            size = max(size, _BLOCKS[0])
        if size not in _BLOCKS or (rows.block_size is None and bits == 8):
            return None
        return self.packed(rows, size, bits)

    def packed(self, rows: QuantizedTensor, size: int, bits: int) -> Blocks:
        codes = functional.pad(rows.codes, (0, -rows.codes.size(1) % size))
        data, zero_point = (
            each.view(torch.uint8) + (1 << bits - 1) for each in (codes, rows.zero_point)
        )
        data = data.unflatten(1, (-1, size))
        data = _two_to_a_byte(data) if bits == 4 else data
        return Blocks(self._add.stored(f"{rows.name}_codes", data), zero_point, bits, size)

    def packed_zero_points(self, rows: QuantizedTensor, blocks: Blocks) -> ir.Value:
        """As MatMulNBits takes them. The runtime works them out once, as it loads the file."""
        add, matrix = self._add, self.zero_point_matrix(rows, blocks.zero_point)
        if blocks.bits == 8:
            return self.at_inputs(matrix, rows, blocks.size)
        low, high = (self._at(matrix, rows, start, 2 * blocks.size) for start in (0, blocks.size))
        high = add.op("BitShift", high, torch.tensor(4).byte(), direction="LEFT")
        return add.op("BitwiseOr", low, high)

    def stored_zero_points(self, rows: QuantizedTensor, blocks: Blocks) -> ir.Value:
        """Packed in the file already, for a weight whose own blocks are `blocks`."""
        packed = _two_to_a_byte(blocks.zero_point) if blocks.bits == 4 else blocks.zero_point
        return self._add.stored(f"{rows.name}_zero_point", packed)

    def at_inputs(self, matrix: ir.Value, rows: QuantizedTensor, step: int) -> ir.Value:
        """From rows with a value for each block, the value of every `step`th input."""
        return matrix if step == rows.block_size else self._at(matrix, rows, 0, step)

    def _at(self, matrix: ir.Value, rows: QuantizedTensor, start: int, step: int) -> ir.Value:
        """As many values as from a `start` of 0. Those past the row's end are its last."""
        add, inputs = self._add, rows.codes.size(1)
        places = add.op("Range", *torch.tensor([start, start + inputs, step]))
        places = add.op("Min", places, torch.tensor(inputs - 1)) if start else places
        blocks = add.op("Div", places, torch.tensor(rows.block_size or inputs))
        return add.op("Gather", matrix, blocks, axis=-1)

    def scale_matrix(self, rows: QuantizedTensor) -> ir.Value:
        return self._add.stored(f"{rows.name}_scale", _by_block(rows.scale, rows))

    def zero_point_matrix(self, rows: QuantizedTensor, zero_point: Tensor) -> ir.Value:
        return self._compact(rows, "zero_point", _by_block(zero_point, rows))


def _two_to_a_byte(values: Tensor) -> Tensor:
    even = functional.pad(values, (0, values.size(-1) % 2))
    return even[..., 0::2] | even[..., 1::2] << 4


def _by_block(parameter: Tensor, rows: QuantizedTensor) -> Tensor:
    """`[outputs, blocks]`, also if a row is one block."""
    matrix = parameter if rows.block_size else parameter.reshape(-1, 1)
    return matrix.expand(len(rows.codes), -1)


def _largest(codes: Tensor) -> int:
    return max(-int(codes.min()), int(codes.max())) if codes.numel() else 0
