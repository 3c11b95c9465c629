"""Rebuilds a convolutional network in TensorFlow, with channels-last images, and converts it."""

from pathlib import Path
from typing import Any

import tensorflow as tf
import torch
from torch import Tensor, fx, nn


def _padded(x: Any, padding: list[int]) -> Any:
    return tf.pad(x, [[0, 0], *([each, each] for each in padding), [0, 0]]) if any(padding) else x


def _convolution(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = (1, 1),
    padding: Any = (0, 0),
    dilation: Any = None,
    groups: int = 1,
) -> Any:
    x, mode = (x, "SAME") if stride[0] == 1 else (_padded(x, padding), "VALID")
    if groups > 1:
        y = tf.nn.depthwise_conv2d(x, weight.transpose(2, 3, 0, 1), [1, *stride, 1], mode)
    else:
        y = tf.nn.conv2d(x, weight.transpose(2, 3, 1, 0), list(stride), mode)
    return y if bias is None else y + bias


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    gain = weight / (variance + options[2]) ** 0.5
    return x * gain + (bias - mean * gain)


_OPS: dict[str, Any] = {
    "conv2d": _convolution,
    "batch_norm": _batch_norm,
    "relu": tf.nn.relu,
    "hardtanh": lambda x, *_: tf.nn.relu6(x),
    "hardsigmoid": lambda x: tf.nn.relu6(x + 3) * (1 / 6),
    "hardswish": lambda x: x * tf.nn.relu6(x + 3) * (1 / 6),
    "sigmoid": tf.sigmoid,
    "silu": lambda x: x * tf.sigmoid(x),
    "softmax": lambda x, _: tf.nn.softmax(x),
    "add": tf.add,
    "mul": tf.multiply,
    "max_pool2d": lambda x, size, stride, pad: tf.nn.max_pool2d(
        _padded(x, pad), size, stride, "VALID"
    ),
    "mean": lambda x, *_: tf.reduce_mean(x, [1, 2], keepdims=True),
    "adaptive_avg_pool2d": lambda x, _: tf.reduce_mean(x, [1, 2], keepdims=True),
    "flatten": lambda x, *_: tf.reshape(x, [1, -1]),
    "dropout": lambda x, *_: x,
    "linear": lambda x, weight, bias: x @ weight.T + bias,
}


class _Rebuilder(fx.Interpreter):
    def get_attr(self, *call: Any) -> Any:
        return super().get_attr(*call).detach().numpy()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return _OPS[target.__name__.partition(".")[0].rstrip("_")](*args, **kwargs)

    def call_module(self, *call: Any) -> None:
        """The graph's only module checks its input."""


def write_with_tensorflow(
    model: nn.Module, images: Tensor, path: Path, *, as_int8: bool, integer_io: bool = False
) -> None:
    """Its converter calibrates on the images, which are in PyTorch's layout."""
    graph = torch.export.export(model, (images[:1],)).module()
    samples = images.movedim(1, -1)
    function = tf.function(lambda x: _Rebuilder(graph).run(x), autograph=False)
    traced = function.get_concrete_function(tf.TensorSpec(samples[:1].shape))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], function)
    if as_int8:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([x.numpy()] for x in samples.split(1))
    if integer_io:
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    path.write_bytes(converter.convert())
