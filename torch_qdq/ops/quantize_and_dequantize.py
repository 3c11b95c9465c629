"""TensorFlow's QuantizeAndDequantizeV2 and V3."""

from torch import Tensor

from torch_qdq.ops.arguments import Reals, as_reals, check_tensor
from torch_qdq.ops.caller import caller_of
from torch_qdq.ops.library import ops

_with_int_bits = caller_of(ops.quantize_and_dequantize.default)
_with_tensor_bits = caller_of(ops.quantize_and_dequantize.tensor_bits)


def quantize_and_dequantize(
    input: Tensor,
    input_min: Reals | None = None,
    input_max: Reals | None = None,
    *,
    signed_input: bool = True,
    num_bits: int | Tensor = 8,
    range_given: bool | None = None,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int | None = None,
    block_size: int | None = None,
) -> Tensor:
    """Rounds `input` to a grid of `num_bits` that has a point at zero and covers a range.

    The gradient passes where `input_min <= input <= input_max`, or everywhere if the range is
    observed. The bounds get a gradient of zero.

    Args:
        input: float16, bfloat16, float32 or float64. The result has the same dtype.
        input_min: With `input_max`, the range to clamp to. If neither is passed, each group
            uses the range of its own finite values.
        input_max: See `input_min`.
        signed_input: Whether the grid has negative codes.
        num_bits: 1 to 61, or 62 if unsigned. May be a 0-d integer tensor.
        range_given: False ignores the bounds. None means "if bounds were passed".
        round_mode: "HALF_TO_EVEN" or "HALF_UP".
        narrow_range: Leaves out the lowest signed code, for a grid of -127..127.
        axis: Gives each index along this axis its own range. None is per tensor.
        block_size: Gives each block of this many elements along `axis` its own range.
    """
    check_tensor("input", input)
    # isinstance is slow to say no to a Tensor.
    is_tensor = type(num_bits) is not int and isinstance(num_bits, Tensor)
    op = _with_tensor_bits if is_tensor else _with_int_bits
    return op(
        input,
        None if input_min is None else as_reals("input_min", input_min),
        None if input_max is None else as_reals("input_max", input_max),
        signed_input=signed_input,
        num_bits=num_bits,
        range_given=range_given,
        round_mode=round_mode,
        narrow_range=narrow_range,
        axis=axis,
        block_size=block_size,
    )
