"""Random calls, against TensorFlow's CPU kernels."""

import numpy as np
import pytest
import torch
from cases import draws, each_seed, leaving_out, torch_dtype

import torch_qdq as qdq
from support import INF, NAN

pytestmark = [pytest.mark.peers, each_seed]
each_mode = pytest.mark.parametrize("mode", ["MIN_COMBINED", "MIN_FIRST", "SCALED"])
each_code = pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "int32"])


def their_axis(axis):
    return -1 if axis is None else axis


@leaving_out(
    "observed_non_finite",
    "unsigned_nothing_positive",
    "signed_one_bit",
    "negative_zero_among_zeros",
)
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_quantize_and_dequantize(tf, seed, given, dtype):
    for draw in draws(seed):
        axis, signed = draw.axis(), draw.one_of(True, False)
        lo, hi = (draw.positive(draw.group_shape(axis)).astype(dtype) for _ in range(2))
        x = draw.floats(hi.max() / 127, [NAN, INF, -INF] * given).astype(dtype)
        if not given:
            x = x + 0.0 if signed else np.abs(x) + draw.size / 9
        options = {
            "signed_input": signed,
            "num_bits": draw.one_of(8, 8, 2, 4, 16, 40),
            "range_given": given,
            "narrow_range": draw.one_of(True, False),
        }
        arguments = {"input": x, "input_min": -lo, "input_max": hi, "axis": their_axis(axis)}
        if given and axis is not None:  # Only V3 takes this, and it has no round_mode.
            theirs = tf.raw_ops.QuantizeAndDequantizeV3(**arguments, **options)
        else:
            options["round_mode"] = draw.one_of("HALF_TO_EVEN", "HALF_UP")
            theirs = tf.raw_ops.QuantizeAndDequantizeV4(**arguments, **options)
        ours = qdq.quantize_and_dequantize(torch.tensor(x), -lo, hi, axis=axis, **options)
        draw.check(ours, theirs)


def test_gradient(tf, seed):
    for draw in draws(seed):
        axis = draw.axis()
        lo, hi = -draw.positive(draw.group_shape(axis)), draw.positive(draw.group_shape(axis))
        x, grad = draw.floats(specials=[lo.min(), hi.max()]), draw.floats()
        theirs = tf.raw_ops.QuantizeAndDequantizeV4Grad(
            gradients=grad, input=x, input_min=lo, input_max=hi, axis=their_axis(axis)
        )
        leaf = torch.tensor(x, requires_grad=True)
        qdq.quantize_and_dequantize(leaf, lo, hi, axis=axis).backward(torch.tensor(grad))
        draw.check(leaf.grad, theirs[0])


@leaving_out("nan_to_integer", "top_of_int32", "per_axis_min_first")
@each_mode
@each_code
def test_quantize(tf, seed, mode, dtype):
    for draw in draws(seed):
        axis = None if mode == "MIN_FIRST" else draw.axis()
        lo, hi = -draw.positive(draw.group_shape(axis)), draw.positive(draw.group_shape(axis))
        x = draw.floats(hi.max() / 127, [INF, -INF])
        if dtype == "int32" and mode != "MIN_FIRST":
            x = np.minimum(x, hi.min() * np.float32(0.99))
        options = {"mode": mode, "ensure_minimum_range": draw.one_of(0.01, 0.0)}
        if mode == "SCALED":
            options["narrow_range"] = draw.one_of(True, False)
            options["round_mode"] = draw.one_of("HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN")
        codes, *bounds = tf.raw_ops.QuantizeV2(
            input=x, min_range=lo, max_range=hi, T=f"q{dtype}", axis=their_axis(axis), **options
        )
        ours = qdq.quantize(torch.tensor(x), lo, hi, torch_dtype(dtype), axis=axis, **options)
        bounds = [np.reshape(each, lo.shape) for each in bounds]  # It makes one channel 0-d.
        draw.check(ours, [tf.bitcast(codes, dtype), *bounds])


@leaving_out("top_of_int32", "per_axis_min_first")
@each_mode
@each_code
def test_dequantize(tf, seed, mode, dtype):
    for draw in draws(seed):
        axis = None if mode == "MIN_FIRST" else draw.axis()
        lo, hi = -draw.positive(draw.group_shape(axis)), draw.positive(draw.group_shape(axis))
        codes = draw.codes(dtype)
        codes = np.minimum(codes, 2**31 - 65) if dtype == "int32" else codes
        options = {"mode": mode, "narrow_range": draw.one_of(True, False)}
        theirs = tf.raw_ops.Dequantize(
            input=tf.bitcast(codes, f"q{dtype}"),
            min_range=lo,
            max_range=hi,
            axis=their_axis(axis),
            **options,
        )
        draw.check(qdq.dequantize(torch.tensor(codes), lo, hi, axis=axis, **options), theirs)
