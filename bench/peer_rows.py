"""The rows that peers can run too. A peer may differ from our result by `step`, one code."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import tensorflow as tf
import torch
from torch import Tensor

import formulas
import torch_qdq as qdq
from formulas import compiled
from rows import BOUND, SCALE, Row, torch_per_channel, torch_per_tensor
from runtimes import litert, onnx_runtime
from timing import Call

ONE_SCALE, ZERO = np.array(SCALE, np.float32), np.array(0, np.int8)
FLOAT, INT8 = ("FLOAT32", None), ("INT8", ONE_SCALE)


def _tensorflow_round_trip(x: Tensor, axis: int = -1, *, given: bool) -> Call:
    data = tf.constant(x.numpy())
    bound = tf.fill([] if axis == -1 else [x.size(axis)], BOUND)
    options = {"input_min": -bound, "input_max": bound, "range_given": given, "axis": axis}
    return partial(tf.raw_ops.QuantizeAndDequantizeV4, input=data, **options)


def _onnx_round_trip(x: Tensor, scale: Tensor) -> Call:
    nodes = [
        (kind, ["x", "s", "z"], {"axis": 1}) for kind in ("QuantizeLinear", "DequantizeLinear")
    ]
    return onnx_runtime(nodes, x.numpy(), s=scale.numpy(), z=np.zeros(scale.shape, np.int8))


def _given_rows(x: Tensor) -> Iterator[Row]:
    for name, data in ("given range", x), ("given range, bfloat16", x.bfloat16()):
        peers = {
            "torch": partial(torch_per_tensor, data),
            "torch.compile": compiled(formulas.given_range, data, BOUND),
        }
        if data is x:
            peers["TensorFlow"] = _tensorflow_round_trip(x, given=True)
            peers["ONNX Runtime"] = _onnx_round_trip(x, torch.tensor(SCALE))
            peers["LiteRT"] = litert(["QUANTIZE", "DEQUANTIZE"], x.numpy(), [FLOAT, INT8, FLOAT])
        ours = partial(qdq.quantize_and_dequantize, data, -BOUND, BOUND)
        yield Row(name, ours, data.neg, peers, SCALE if data is x else SCALE + 1 / 64)


def _torch_observed(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    step = formulas.observed_step(x, dims).flatten()
    zero_point = torch.zeros_like(step, dtype=torch.int32)
    if len(dims) == 2:
        return torch.fake_quantize_per_tensor_affine(x, step, zero_point, -128, 127)
    return torch.fake_quantize_per_channel_affine(x, step, zero_point, 1 - dims[0], -128, 127)


def _observed_rows(x: Tensor) -> Iterator[Row]:
    for name, grouping, data, dims, tensorflow_axis in [
        ("per tensor", {}, x, (0, 1), -1),
        ("per row", {"axis": 0}, x, (1,), 0),
        ("per column", {"axis": 1}, x, (0,), 1),
        ("per block of 32", {"axis": 1, "block_size": 32}, x.view(-1, 32), (1,), 0),
    ]:
        peers = {
            "torch": partial(_torch_observed, data, dims),
            "torch.compile": compiled(formulas.observed_range, data, dims),
            "TensorFlow": _tensorflow_round_trip(data, tensorflow_axis, given=False),
        }
        ours = partial(qdq.quantize_and_dequantize, x, **grouping)
        yield Row(f"observed range, {name}", ours, x.neg, peers, float(x.abs().max()) / 127)


def _training_row(x: Tensor) -> Row:
    weight, grad = x.clone().requires_grad_(), torch.randn_like(x)
    # torch's mask is on the codes, so it would differ from ours just past the bounds.
    grad[(x.abs() - BOUND).abs() < 2 * SCALE] = 0

    def with_backward(forward: Call) -> Call:
        return lambda: torch.autograd.grad(forward(), weight, grad)[0]

    tensorflow_forward = _tensorflow_round_trip(x, given=True)
    arguments = {"gradients": grad, "input": x, "input_min": -BOUND, "input_max": BOUND}
    arguments = {name: tf.constant(np.float32(value)) for name, value in arguments.items()}

    def tensorflow() -> object:
        tensorflow_forward()
        return tf.raw_ops.QuantizeAndDequantizeV4Grad(**arguments)[0]

    peers = {
        "torch": with_backward(partial(torch_per_tensor, weight)),
        "torch.compile": with_backward(compiled(formulas.straight_through, weight, BOUND)),
        "TensorFlow": tensorflow,
    }
    ours = with_backward(partial(qdq.quantize_and_dequantize, weight, -BOUND, BOUND))
    return Row("forward and backward", ours, x.neg, peers)


def _affine_rows(x: Tensor) -> Iterator[Row]:
    scale, codes = torch.full((len(x),), SCALE), qdq.quantize_affine(x, SCALE)
    bounds = {"min": tf.constant(scale.numpy() * -128), "max": tf.constant(scale.numpy() * 127)}
    peers = {
        "torch": torch_per_channel(x, 1),
        "torch.compile": compiled(formulas.fake_quantize_affine, x, scale),
        "TensorFlow": partial(
            tf.raw_ops.FakeQuantWithMinMaxVarsPerChannel, inputs=tf.constant(x.numpy()), **bounds
        ),
        "ONNX Runtime": _onnx_round_trip(x, scale),
    }
    ours = partial(qdq.fake_quantize_affine, x, scale, axis=1)
    yield Row("fake_quantize_affine per column", ours, x.neg, peers, SCALE)

    bounds = {"min_range": tf.constant(-BOUND), "max_range": tf.constant(BOUND)}
    peers = {
        "torch.compile": compiled(formulas.dequantize, codes, BOUND),
        "TensorFlow": partial(
            tf.raw_ops.Dequantize, input=tf.bitcast(codes.numpy(), tf.qint8), **bounds
        ),
    }
    ours = partial(qdq.dequantize, codes, -BOUND, BOUND)
    yield Row("dequantize MIN_COMBINED", ours, codes.float, peers, 1e-6)

    zeros = torch.zeros(len(x), dtype=torch.int8)
    node = ("DequantizeLinear", ["x", "s", "z"], {"axis": 0})
    peers = {
        "torch": torch._make_per_channel_quantized_tensor(codes, scale, zeros, 0).dequantize,
        "torch.compile": compiled(formulas.dequantize_affine, codes, scale[:, None]),
        "ONNX Runtime": onnx_runtime([node], codes.numpy(), s=scale.numpy(), z=zeros.numpy()),
        "LiteRT": litert(["DEQUANTIZE"], codes.numpy(), [("INT8", scale.numpy()), FLOAT]),
    }
    ours = partial(qdq.dequantize_affine, codes, scale, axis=0)
    yield Row("dequantize_affine per row", ours, codes.float, peers)

    node = ("QuantizeLinear", ["x", "s", "z"], {})
    peers = {
        "torch": partial(torch.quantize_per_tensor, x, SCALE, 0, torch.qint8),
        "torch.compile": compiled(formulas.quantize_affine, x, SCALE),
        "ONNX Runtime": onnx_runtime([node], x.numpy(), s=ONE_SCALE, z=ZERO),
        "LiteRT": litert(["QUANTIZE"], x.numpy(), [FLOAT, INT8]),
    }
    ours = partial(qdq.quantize_affine, x, SCALE)
    yield Row("quantize_affine", ours, partial(x.to, torch.int8), peers, 1)


def _table_rows(x: Tensor) -> Iterator[Row]:
    codes, table = qdq.quantize_affine(x, SCALE), qdq.make_table(torch.tanh, SCALE, 0, 1 / 128, 0)
    nodes = [("Cast", ["x"], {"to": 6}), ("Gather", ["t", "x"], {})]  # 6 is int32.
    peers = {
        "torch": partial(formulas.table_int8, codes, table),
        "torch.compile": compiled(formulas.table_int8, codes, table),
        "ONNX Runtime": onnx_runtime(nodes, codes.numpy(), t=table.numpy()),
        "LiteRT": litert(["TANH"], codes.numpy(), [INT8, ("INT8", np.array(1 / 128))]),
    }
    yield Row("table int8", partial(qdq.table, codes, table), codes.neg, peers, 1)

    scales = np.array(BOUND / 32768), np.array(np.exp(BOUND) / 32767)
    codes = qdq.quantize_affine(x, scales[0], dtype=torch.int16)
    table = qdq.make_table(torch.exp, scales[0], 0, scales[1], 0, torch.int16)
    peers = {
        "torch.compile": compiled(formulas.table_int16, codes, table),
        "LiteRT": litert(["EXP"], codes.numpy(), [("INT16", scale) for scale in scales]),
    }
    yield Row("table int16", partial(qdq.table, codes, table), codes.neg, peers)


def peer_rows(x: Tensor) -> Iterator[Row]:
    yield from _given_rows(x)
    yield from _observed_rows(x)
    yield _training_row(x)
    yield from _affine_rows(x)
    yield from _table_rows(x)
