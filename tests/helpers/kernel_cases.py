"""One model for each integer kernel, with enough values to tell one rounding from another."""

import torch
import torch.nn.functional as F
from torch import nn

import torch_qdq as qdq
from models import Forward, calibrate

IMAGES = [(40, 6, 15, 16)]


def layer(cls, *args, **options):
    return lambda: cls(*args, **options)


def function(forward, **shapes):
    def members():
        return {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}

    return lambda: Forward(forward, **members())


KERNEL_CASES = {
    "linear": (layer(nn.Linear, 31, 40), [(50, 40, 31)]),
    "conv1d": (layer(nn.Conv1d, 6, 8, 4, padding="same", dilation=2), [(40, 6, 200)]),
    "conv2d": (layer(nn.Conv2d, 6, 16, 3, 2, 1), IMAGES),
    "conv3d": (layer(nn.Conv3d, 4, 6, (2, 3, 1), 2, 1, groups=2), [(40, 4, 7, 8, 9)]),
    "grouped": (layer(nn.Conv2d, 6, 8, 3, groups=2, bias=False), IMAGES),
    "depthwise": (layer(nn.Conv2d, 6, 12, (3, 5), padding=(1, 2), groups=6), IMAGES),
    "transposed": (layer(nn.ConvTranspose2d, 6, 4, 4, 2, 1), IMAGES),
    "transposed_oddly": (layer(nn.ConvTranspose2d, 6, 4, 3, 2, 1, 1, 2, dilation=2), IMAGES),
    "embedding": (layer(nn.Embedding, 50, 9), [torch.arange(200).view(20, 10) % 50]),
    "matmul": (function(lambda m, a, b: a @ b.mT), [(8, 4, 60, 9), (8, 1, 50, 9)]),
    "add": (function(lambda m, a, b: F.relu6(3 * a + b)), [(300, 301)] * 2),
    "sub": (function(lambda m, a, b: (a - b).clamp(-1.0, 0.5)), [(300, 301), (300, 1)]),
    "mul": (function(lambda m, x: x * m.gain, gain=(15, 16)), IMAGES),
    "mean": (function(lambda m, x: x.mean((2, 3))), [(1000, 50, 2, 3)]),
    "mean_of_rows": (function(lambda m, x: x.mean(1, keepdim=True)), [(1000, 7, 50)]),
    "average_pool": (layer(nn.AvgPool2d, (3, 2), 1, 1), IMAGES),
    "average_of_image": (layer(nn.AvgPool2d, (2, 3)), [(1000, 50, 2, 3)]),
    "average_inside": (layer(nn.AvgPool1d, 3, 1, 1, count_include_pad=False), [(40, 6, 200)]),
    "softmax": (layer(nn.Softmax, 1), [(20000, 5, 3)]),
    "bilinear": (layer(nn.Upsample, (27, 13), mode="bilinear"), IMAGES),
    "aligned": (layer(nn.Upsample, None, 3, "linear", True), [(40, 6, 200)]),
    "cat": (function(lambda m, a, b: torch.cat([a.sigmoid(), b], 1)), [(50, 60)] * 2),
    "tanh": (layer(nn.Tanh), [(100, 100)]),
    "leaky_relu": (layer(nn.LeakyReLU, 0.2), [(100, 100)]),
    "any_function": (function(lambda m, x: x.sin() * x), [(100, 100)]),
}


def kernel_case(name, **options):
    """The calibrated model, and inputs that reach past its ranges."""
    build, shapes = KERNEL_CASES[name]
    inputs = [torch.randn(each) + 0.3 if isinstance(each, tuple) else each for each in shapes]
    quantized = qdq.prepare_graph(build(), tuple(inputs), **options)
    return calibrate(quantized, tuple(each[: len(each) // 4] for each in inputs)), inputs
