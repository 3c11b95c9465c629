"""Copies of a kernel on grids whose ratios are simple fractions, so that many results are ties.

Calibrated grids hardly ever tell one rounding from another, or a fused multiply-add from two steps.
"""

import torch
import torch.nn.functional as F
from torch import nn

import torch_qdq as qdq
from kernel_cases import function, layer
from models import Forward, quantized_graph
from torch_qdq.graph.ops import FixedGrid

FRACTIONS = torch.tensor([1, 1, 1, 6 / 5, 5 / 4, 4 / 3, 7 / 5, 3 / 2, 8 / 5, 5 / 3, 7 / 4])
IMAGES, PAIR, LINE = [(8, 6, 15, 17)], [(150, 131)] * 2, [(4099,)]


def constants():
    """The input's values do not reach most of its kernels."""

    def forward(m, x):
        rows = m.table(torch.arange(x.size(1)))
        return x * (F.silu(rows) * m.gain)

    return Forward(forward, table=nn.Embedding(999, 5), gain=nn.Parameter(torch.randn(999, 5)))


TIE_CASES = {
    "linear": (layer(nn.Linear, 3, 41), [(999, 3)]),
    "linear_of_a_row": (layer(nn.Linear, 3, 9999), [(1, 3)]),
    "conv": (layer(nn.Conv2d, 6, 19, (1, 2)), IMAGES),
    "pointwise": (layer(nn.Conv2d, 16, 32, 1), [(8, 16, 9, 9)]),
    "depthwise": (layer(nn.Conv2d, 16, 16, 3, groups=16), [(8, 16, 15, 17)]),
    "transposed": (layer(nn.ConvTranspose2d, 6, 5, 2, 2), IMAGES),
    "matmul": (function(lambda m, a, b: a @ b), [(2, 101, 3), (2, 3, 103)]),
    "add": (function(lambda m, a, b: a + b), PAIR),
    "add_of_unlike_scales": (function(lambda m, a, b: a + b.div(1e5).sin()), PAIR),
    "sub": (function(lambda m, a, b: F.relu6(a - b)), PAIR),
    "sub_of_a_column": (function(lambda m, a, b: a - b), [(150, 131), (150, 1)]),
    "mul": (function(lambda m, a, b: a * b), PAIR),
    "mul_by_a_column": (function(lambda m, a, b: a * b), [(150, 1), (150, 131)]),
    "mean": (function(lambda m, x: x.mean((2, 3))), [(50, 67, 2, 3)]),
    "mean_of_rows": (function(lambda m, x: x.mean(1)), [(50, 10, 67)]),
    "average_pool": (layer(nn.AvgPool2d, (3, 2), 1, 1), IMAGES),
    "average_inside": (layer(nn.AvgPool1d, 3, 1, 1, count_include_pad=False), [(8, 19, 99)]),
    "softmax": (layer(nn.Softmax, 1), [(9999, 5)]),
    "long_softmax": (layer(nn.Softmax, 1), [(9999, 21)]),
    "bilinear": (layer(nn.Upsample, (36, 22), mode="bilinear"), IMAGES),
    "aligned": (layer(nn.Upsample, 1000, None, "linear", True), [(4, 6, 301)]),
    "cat": (function(lambda m, a, b: torch.cat([a + b, a * b, a])), LINE * 2),
    "sigmoid": (nn.Sigmoid, LINE),
    "tanh": (nn.Tanh, LINE),
    "gelu": (nn.GELU, LINE),
    "silu": (nn.SiLU, LINE),
    "hardswish": (nn.Hardswish, LINE),
    "hardsigmoid": (nn.Hardsigmoid, LINE),
    "leaky_relu": (layer(nn.LeakyReLU, 0.25), LINE),
    "constants": (constants, [(4, 999, 5)]),
    "affine": (function(lambda m, x: x * 1.5 + 0.25), LINE),
}


def tie_case(name, copies, **options):
    """The model, and inputs that have ties for its first quantizers too."""
    build, shapes = TIE_CASES[name]
    count = len(shapes)

    def forward(m, *inputs):
        return [each(*inputs[at * count : (at + 1) * count]) for at, each in enumerate(m.copies)]

    model = Forward(forward, copies=nn.ModuleList(build() for _ in range(copies)))
    inputs = tuple(
        ((torch.randn(shape) + torch.randn(()) / 2) * 256).round() / 256 * 2 ** torch.randint(3, ())
        for shape in shapes * copies
    )
    quantized = quantized_graph(model, inputs, **options)
    for each in quantized.modules():
        is_free = isinstance(each, qdq.nn.FakeQuantize) and not isinstance(each, FixedGrid)
        if is_free and not each.per_call:
            fractions = FRACTIONS[torch.randint(len(FRACTIONS), each.scale.shape)]
            each.set_grid(each.scale.log2().floor().exp2() * fractions, each.zero_point)
    return quantized, inputs
