"""Floats to the nearest entries of a table, times a scale, with the gradients of QAT."""

from typing import Any

import torch
from torch import Tensor

from torch_qdq import _groups
from torch_qdq._float64 import back_to, for_float64
from torch_qdq._integration import Derivative, OnnxForm, OpDefinition, Per, register
from torch_qdq._integration.definition import Arguments, Outputs, library_of
from torch_qdq._integration.onnx.values import Value
from torch_qdq.ops.arguments import Reals, as_reals, check_tensor
from torch_qdq.ops.derivatives import Gradients, Tangent, derivative_of_backward
from torch_qdq.ops.onnx_steps import spread, working_type

_OPS = torch.ops.torch_qdq
_BACKWARD = _OPS._fake_quantize_codebook_backward.default
_MOST_ENTRIES = 256


def fake_quantize_codebook(
    input: Tensor,
    codebook: Reals,
    scale: Reals,
    *,
    axis: int | None = None,
    block_size: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Rounds `input / scale` to the nearest entry of `codebook`, and multiplies by `scale` again.

    A tie goes to the greater entry, infinities saturate, and NaN stays NaN. The gradient of
    `input` passes up to half the outermost gap beyond the table's ends. That of `scale` is the one
    of learned step size quantization, and that of `codebook` is exact.

    Args:
        input: float16, bfloat16, float32 or float64. The result has the same dtype.
        codebook: 1 to 256 finite entries, in any order. They need not differ.
        scale: Finite. It may be negative. 0 gives zeros, and passes the gradient of `input`.
        axis: Gives each index along this axis its own scale. None is per tensor.
        block_size: Gives each block of this many elements along `axis` its own scale.
        out: Where to write the result, which may be `input` itself.
    """
    return _call(input, codebook, scale, axis, block_size, out=out)


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    needs_grad = ctx.needs_input_grad
    arguments = grad, *ctx.saved_tensors, *ctx.options.values()
    grad_input = grad_scale = None
    if needs_grad[0] or needs_grad[2]:
        grad_input, grad_scale = _call_backward(*arguments, needs_grad[2])
    return (
        grad_input if needs_grad[0] else None,
        _call_gradient(*arguments) if needs_grad[1] else None,
        grad_scale if needs_grad[2] else None,
    )


def _choices(input: Tensor, codebook: Tensor, scale: Tensor, *grouping: Any) -> tuple[Tensor, ...]:
    """The place in `codebook` of each element's entry, and the output's slope in that entry."""
    dtype = working_type(input.dtype)
    x, codebook, scale = (
        each.detach().to(input.device, dtype) for each in (input, codebook, scale)
    )
    entries, places = codebook.sort(stable=True)
    scale = _groups.spread(scale, x, *grouping)
    ratio = (x / scale).flatten()
    index = torch.searchsorted(entries[:-1] / 2 + entries[1:] / 2, ratio, right=True)
    return places[index].view(x.shape), scale.where(~x.isnan(), 0)


def _codebook_gradient(
    grad: Tensor, input: Tensor, codebook: Tensor, scale: Tensor, *grouping: Any
) -> Tensor:
    _BACKWARD(grad, input, codebook, scale, *grouping, False)  # Checks the arguments.
    places, slopes = _choices(input, codebook, scale, *grouping)
    terms = (grad * slopes).masked_fill_(input.isnan(), 0).flatten().double()
    sums = terms.new_zeros(codebook.shape).index_add_(0, places.flatten(), terms)
    return sums.to(codebook)


def _tangent(
    grouping: Any, saved: Any, of_input: Tangent, of_codebook: Tangent, of_scale: Tangent
) -> Tensor:
    input, codebook, scale = saved
    tangent = torch.zeros_like(input)
    if of_input is not None:
        tangent, _ = _BACKWARD(of_input, *saved, *grouping, False)
    if of_codebook is not None:
        places, slopes = _choices(input, codebook, scale, *grouping)
        of_entries = back_to(input.device, slopes.dtype, of_codebook)[places]
        tangent = tangent + (slopes * of_entries).to(input.dtype)
    if of_scale is not None:
        x, codebook = for_float64(input), for_float64(codebook)
        scale, of_scale = (_groups.per_element(t, x, *grouping) for t in (scale, of_scale))
        # With a group for each element, the scale's gradient is the slope.
        x = x.flatten()
        _, slopes = _BACKWARD(torch.ones_like(x), x, codebook, scale.double(), 0, None, True)
        tangent = tangent + back_to(
            input.device, input.dtype, (slopes * of_scale).view(input.shape)
        )
    return tangent


def _double_backward(ctx: Any, saved: Any, of_input: Tangent, of_scale: Tangent) -> Tensor:
    *grouping, scale_needs_grad = ctx.other_arguments
    return _tangent(grouping, saved, of_input, None, of_scale if scale_needs_grad else None)


def _double_backward_of_codebook(ctx: Any, saved: Any, of_codebook: Tensor) -> Tensor:
    return _tangent(ctx.other_arguments, saved, None, of_codebook, None)


def _fake_backward(
    grad: Tensor, input: Tensor, codebook: Tensor, scale: Tensor, *args: Any
) -> tuple[Tensor, Tensor]:
    scale_needs_grad = args[-1]
    return torch.empty_like(input), scale.new_empty(scale.shape if scale_needs_grad else 0)


def _outputs_of_backward(arguments: Arguments) -> Outputs:
    return Per.ELEMENT, "scale" if arguments["scale_needs_grad"] else Per.NOTHING


def _sorted_in_onnx(codebook: Value, places: Value) -> Value:
    """By counting the entries that go before each, as TopK has two outputs and a `Value` one."""
    column, place = (each.reshape([-1, 1], (*each.shape, 1)) for each in (codebook, places))
    is_before = (codebook < column).node("Or", codebook.equals(column) & (places < place))
    ranks = is_before.cast(places.dtype).node("ReduceSum", 1, shape=places.shape, keepdims=0)
    return codebook.node("ScatterElements", ranks, codebook)


def _in_onnx(
    input: Value, codebook: Value, scale: Value, *, axis: int | None, block_size: int | None
) -> Value:
    x = input.cast(working_type(input.dtype))
    scale = spread(scale.cast(x.dtype), x, axis, block_size)
    ratio = x / scale
    zero, one = (x.constant(each, torch.int64) for each in (0, 1))
    count = codebook.sizes().take(zero)
    places = zero.node("Range", count, one, shape=codebook.shape)
    entries = _sorted_in_onnx(codebook.cast(x.dtype), places)
    midpoints = entries.take(places - 1) / 2 + entries / 2  # Each is below its entry.

    (most,) = codebook.shape
    if type(most) is not int or most == 2:  # A raw op's translation has 2 for a dynamic size.
        most = _MOST_ENTRIES
    index, last = zero.node("Expand", x.sizes(), shape=x.shape), count - 1
    for bit in reversed(range((most - 1).bit_length())):
        further = (index + 2**bit).node("Min", last)
        index = (midpoints.take(further) <= ratio).where(further, index)
    return x.is_nan().where(x, entries.take(index) * scale).cast(input.dtype)


_call = register(
    OpDefinition(
        _OPS.fake_quantize_codebook.default,
        converters={"input": check_tensor, "codebook": as_reals, "scale": as_reals},
        parameters=("scale",),
        derivative=Derivative(_backward, lambda ctx, *args: _tangent(ctx.options.values(), *args)),
        onnx=OnnxForm(_in_onnx),
    )
)
_call_backward = register(
    OpDefinition(
        _BACKWARD,
        data=("grad", "input"),
        parameters=("scale",),
        outputs=_outputs_of_backward,
        fake=_fake_backward,
        derivative=derivative_of_backward(_BACKWARD, _double_backward),
    )
)

# Plain torch, but an op so that it has the others' rules for vmap and DTensor.
library_of("torch_qdq").define(
    "_codebook_gradient(Tensor grad, Tensor input, Tensor codebook, Tensor scale, int? axis, "
    "int? block_size) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_GRADIENT = _OPS._codebook_gradient.default
for _key in "CompositeExplicitAutograd", "CompositeImplicitAutogradNestedTensor":
    library_of("torch_qdq").impl(_GRADIENT, _codebook_gradient, _key)
_call_gradient = register(
    OpDefinition(
        _GRADIENT,
        data=("grad", "input"),
        parameters=("scale",),
        outputs=("codebook",),
        fake=lambda grad, input, codebook, *args: codebook.new_empty(codebook.shape),
        derivative=derivative_of_backward(_GRADIENT, _double_backward_of_codebook),
    )
)
