"""Products with weights that stay packed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_qdq._compat import may_record_tangents, transform_levels, vmap_levels
from torch_qdq._integration import Derivative, OpDefinition, register
from torch_qdq._integration.definition import Gradients
from torch_qdq.ops.affine import fake_quantize_dynamic
from torch_qdq.ops.affine.fake_quantize import call_backward
from torch_qdq.ops.arguments import (
    Data,
    Integers,
    Reals,
    as_data,
    as_integers,
    as_optional_reals,
    as_reals,
    check_tensor,
)

_OPS = torch.ops.torch_qdq
_CODE_OPTIONS = "quant_min", "quant_max", "round_mode", "reciprocal"
_TENSOR_OPTIONS = "codebook", "input_scale", "input_zero_point"


def pack_codes(codes: Data, num_bits: int) -> Tensor:
    """Packs codes along their last axis, into a tensor of the same dtype.

    Codes of up to 4 bits take half a byte each, the low half first, and wider ones a byte.

    Args:
        codes: int8 or uint8, within the range of `num_bits`.
        num_bits: 1 to 8.
    """
    return _call_pack(codes, num_bits)


def unpack_codes(packed: Data, num_bits: int, length: int | None = None) -> Tensor:
    """The inverse of `pack_codes`. `length` is that of the last axis, and matters if it is odd."""
    return _call_unpack(packed, num_bits, length)


def packed_linear(
    input: Tensor,
    packed: Tensor,
    scale: Reals,
    zero_point: Integers | None = None,
    bias: Tensor | None = None,
    *,
    num_bits: int,
    block_size: int | None = None,
    codebook: Reals | None = None,
    input_range: str | None = None,
    input_scale: Reals | None = None,
    input_zero_point: Integers | None = None,
    input_block_size: int | None = None,
    quant_min: int = -128,
    quant_max: int = 127,
    round_mode: str = "HALF_TO_EVEN",
    reciprocal: bool = False,
    symmetric: bool = False,
) -> Tensor:
    """`linear(input, (codes - zero_point) * scale, bias)`, with no float copy of the weight.

    It is differentiable in `input` and `bias`.

    Args:
        input: Floats, of the shape `[..., inputs]`.
        packed: `pack_codes` of the weight's codes, which have the shape `[outputs, inputs]`.
        scale: One value, one for each output, or with `block_size` a matrix of
            `[outputs, ceil(inputs / block_size)]`. It is taken as float32, and may be negative.
        zero_point: One value or as many as `scale` may have, within the dtype of `packed`.
        bias: A value for each output.
        num_bits: As for `pack_codes`.
        block_size: The number of neighbouring weights of a row that share a scale.
        codebook: The value for each bit pattern of a code, which takes the place of
            `codes - zero_point`. It has 16 entries, or 256 if `num_bits` is over 4.
        input_range: None leaves the input in float. "static", "per_tensor" or "per_token"
            quantizes it, and the products are then added up as integers.
        input_scale: For "static", one value.
        input_zero_point: For "static", one value.
        input_block_size: For "per_token", gives each block of a token its own range.
        quant_min: This and the rest are for the input, as in `fake_quantize_dynamic`.
    """
    return call_linear(
        input,
        packed,
        scale,
        zero_point,
        bias,
        num_bits,
        block_size,
        codebook,
        input_range,
        input_scale,
        input_zero_point,
        input_block_size,
        quant_min,
        quant_max,
        round_mode,
        reciprocal,
        symmetric,
    )


def _with_width(input: Tensor, width: int, dtype: torch.dtype | None = None) -> Tensor:
    return input.new_empty(*input.shape[:-1], width, dtype=dtype)


def _fake_pack(codes: Tensor, num_bits: int) -> Tensor:
    return _with_width(codes, (codes.size(-1) + 1) // 2 if num_bits <= 4 else codes.size(-1))


def _fake_unpack(packed: Tensor, num_bits: int, length: int | None = None) -> Tensor:
    whole = packed.size(-1) * (2 if num_bits <= 4 else 1)
    return _with_width(packed, whole if length is None else length)


def _save(ctx: Any, output: Tensor, input: Tensor, *weights_and_bias: Any) -> Gradients:
    *weights, bias = weights_and_bias
    learned = [name for name, each in ctx.options.items() if getattr(each, "requires_grad", False)]
    if learned := learned + ["scale"] * ctx.needs_input_grad[2]:
        raise ValueError(
            f"{learned[0]} requires a gradient, but packed_linear has one only for input and bias"
        )
    # Autograd does not see keyword arguments: not their tangents, nor changes unless saved.
    keywords = {name: ctx.options[name] for name in _TENSOR_OPTIONS}
    if transform_levels and may_record_tangents():
        with transform_levels.recording_tangents(True):
            for name, each in keywords.items():
                if each is not None and forward_ad.unpack_dual(each).tangent is not None:
                    raise NotImplementedError(f"{name} has no forward-mode derivative")
    ctx.length, ctx.bias_dtype = input.size(-1), None if bias is None else bias.dtype
    return None if ctx.options["input_range"] is None else input, *weights, *keywords.values()


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    saved, options = ctx.saved_tensors, ctx.options
    input, *weights = saved[: -len(_TENSOR_OPTIONS)]
    grad_input = grad_bias = None
    if ctx.needs_input_grad[0]:
        layout = options["codebook"], ctx.length, options["num_bits"], options["block_size"]
        grad_input = _call_transposed(grad, *weights, *layout)
        if input is not None:
            grad_input = _straight_through(grad_input, input, options)
    if ctx.needs_input_grad[4]:
        grad_bias = grad.sum_to_size(grad.size(-1)).to(ctx.bias_dtype)
    return grad_input, None, None, None, grad_bias


def _straight_through(grad: Tensor, input: Tensor, options: dict[str, Any]) -> Tensor:
    """As the op that would quantize the input by itself passes a gradient on."""
    codes = {name: options[name] for name in _CODE_OPTIONS}
    grid, axis, block_size = (options["input_scale"], options["input_zero_point"]), None, None
    if options["input_range"] == "per_token":
        axis, block_size = -1, options["input_block_size"] or 2**40
    if options["input_range"] != "static":
        groups = {"axis": axis, "block_size": block_size, "symmetric": options["symmetric"]}
        grid = fake_quantize_dynamic(input.detach(), **groups, **codes)[1:]
    lowest, highest, *rounding = codes.values()
    return call_backward(grad, input, *grid, lowest, highest, axis, block_size, *rounding, False)[0]


def _backward_of_transposed(ctx: Any, grad: Tensor) -> Gradients:
    *weights, codebook = ctx.saved_tensors
    return (packed_linear(grad, *weights, codebook=codebook, **ctx.options),)


def _batched(definition: OpDefinition, /, *args: Any, **options: Any) -> Any:
    """Under vmap, more rows for the same weights are one call. Anything else is a loop."""
    op, interpreter = definition.op, vmap_levels.current()
    given, level = definition.by_name(args, options), interpreter.level()
    unwrapped = {n: vmap_levels.unwrap(t, level) for n, t in given.items() if isinstance(t, Tensor)}
    with vmap_levels.excluding(vmap_levels.KeySet(vmap_levels.key)):
        batched = {n: t.movedim(dim, 0) for n, (t, dim) in unwrapped.items() if dim is not None}
        if not batched:
            return op(**given)
        if (
            list(batched) == [next(iter(given))]
            and args[0].dim() > 0
            and op is not _OPS._dequantize_packed.default
            and given.get("input_range") != "per_tensor"
        ):
            output = op(**given | batched)
        else:
            samples = (
                {n: t[i] for n, t in batched.items()} for i in range(interpreter.batch_size())
            )
            output = torch.stack([op(**given | sample) for sample in samples])
    return vmap_levels.wrap(output, 0, level)


def _register(op: Any, **members: Any) -> Any:
    definition = OpDefinition(op.default, is_elementwise=False, **members)
    if vmap_levels:
        definition.library.impl(op.default, partial(_batched, definition), vmap_levels.key.name)
    return register(definition)


_call_pack = _register(_OPS.pack_codes, converters={"codes": as_data}, fake=_fake_pack)
_call_unpack = _register(_OPS.unpack_codes, converters={"packed": as_data}, fake=_fake_unpack)
call_linear = _register(
    _OPS.packed_linear,
    converters={
        "input": check_tensor,
        "packed": check_tensor,
        "scale": as_reals,
        "zero_point": as_integers,
        "bias": lambda name, bias: bias if bias is None else check_tensor(name, bias),
        "codebook": as_optional_reals,
        "input_scale": as_optional_reals,
        "input_zero_point": as_integers,
    },
    fake=lambda input, packed, *args, **options: _with_width(input, packed.size(0)),
    derivative=Derivative(_backward, save=_save),
)
_call_transposed = _register(
    _OPS._packed_linear_backward,
    fake=lambda grad, *args, **options: _with_width(grad, args[-1]),
    derivative=Derivative(_backward_of_transposed, save=lambda ctx, output, *args: args[1:-1]),
)
# (packed, scale, zero_point, codebook, length, num_bits, block_size, dtype)
call_dequantize = _register(
    _OPS._dequantize_packed,
    fake=lambda packed, *args, dtype, **options: _with_width(packed, args[-1], dtype),
)
# (input codes, weight codes, their zero points, the input's), for exact sums on the CPU
call_sums = _register(
    _OPS._packed_sums,
    fake=lambda input, packed, *args: _with_width(input, packed.size(0), torch.int32),
)
