"""SmoothQuant's factors go into the normalization before them, and equalization's cancel."""

from unittest import mock

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import Forward, calibrate, quantized
from onnx_support import onnx, op_types, optimized_op_types, run
from refinable import LanguageModel, prepared, tokens
from support import assert_same_bits

pytestmark = pytest.mark.long

WIDTH = 1100  # The exporter finds equal constants only if they are shorter.


def multiplications_by_factors(path):
    nodes = onnx.load(path).graph.node
    return sum(any(each.endswith("input_factors") for each in node.input) for node in nodes)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_no_multiplication_stays_after_a_norm(norm, path):
    model, x = LanguageModel(), tokens(4)
    for name in "norm", "last_norm":
        setattr(model, name, norm(32))
        getattr(model, name).weight.data[3] = 60
    model = prepared("prepare", model, x)
    qdq.refine(model, [x], methods="smoothquant", progress=False)
    assert all(each.refinement.parts() for each in (model.gate, model.up, model.head))
    qdq.export_onnx(model, x, path, tolerance=1e-5, dynamic_shapes=({0: "batch", 1: "length"},))
    assert multiplications_by_factors(path) == bool(model.down.refinement.parts())


def test_layers_that_read_one_tensor_share_one_multiplication(path):
    model = Forward(lambda m, x: m.a(x) + m.b(x), a=nn.Linear(WIDTH, 2), b=nn.Linear(WIDTH, 2))
    x = torch.randn(8, WIDTH)
    x[:, 3] *= 100
    model = quantized(model, x)
    qdq.refine(model, [x], methods="smoothquant", progress=False)
    qdq.export_onnx(model, x, path, tolerance=1e-5)
    assert multiplications_by_factors(path) == 1


def exported(function, inputs, path):
    """The file's multiplications, after a check of its bits against a file with nothing folded."""
    model = Forward(lambda m, x, *others: (m.layer(x), *function(*others)), layer=nn.Linear(2, 2))
    inputs = torch.randn(2, 2), *inputs
    model = calibrate(qdq.prepare(model), inputs)
    with mock.patch("torch_qdq.export.onnx.lowering.fold_factors", return_value=[]):
        qdq.export_onnx(model, inputs, path, verify=False)
    before, expected = op_types(path).count("Mul"), run(path, inputs, optimized=False)
    qdq.export_onnx(model, inputs, path, verify=False)
    return before - op_types(path).count("Mul"), run(path, inputs, optimized=False), expected


def test_only_what_is_provably_the_same_is_folded(path):
    weight, bias = torch.randn(2, 4)
    factors, others = torch.tensor([[0.5, 4, 1, 2], [2, 1, 1, 0.25]])
    thirds, largest = factors / 3, torch.full((4,), 3e38)
    folded = [
        lambda y: [y * factors],
        lambda y: [y[:, 1:].reshape(-1, 4) * factors, factors * y[:, -1]],
        lambda y: [y.relu() * (1 / factors)],
    ]
    kept = [
        lambda y: [y * factors, y.relu()],
        lambda y: [y * factors, y * others],
        lambda y: [y * thirds],
        lambda y: [y.flip(-1) * factors],
        lambda y: [y.mT * factors],
        lambda y: [y[..., 0] * factors],
        lambda y: [y * factors[:, None]],
        lambda y: [y.reshape(-1, 8) * factors.repeat(2)],
        lambda y: [y.half().float() * factors],
    ]

    def forward(a, b, c, *inputs):
        *normed, returned = (torch.layer_norm(x, [4], weight, bias) for x in inputs)
        results = [each for f, y in zip(folded + kept, normed, strict=True) for each in f(y)]
        results += [returned * factors, a / 1e9 * largest * factors]
        also_folded = torch.layer_norm(b, [4]) * factors, c * 0.3 * factors
        return returned, *(each.abs() for each in (*results, *also_folded))

    inputs = torch.randn(len(folded + kept) + 4, 2, 4, 4)
    count, results, expected = exported(forward, inputs, path)
    assert count == 6
    assert_same_bits(results, expected)


def test_factors_fold_where_a_size_depends_on_the_data(path):
    model = Forward(lambda m, x: m.b(m.a(x[x[:, 0] > 0])), a=nn.LayerNorm(16), b=nn.Linear(16, 4))
    model.a.weight.data[3], model.b.weight.data[:, 3] = 60, 0.01
    model = quantized(model, x := torch.randn(256, 16))
    qdq.refine(model, [x], methods="smoothquant", metric="mse", progress=False)
    assert any(name.endswith("input_factors") for name in model.state_dict())
    qdq.export_onnx(model, x, path, tolerance=1e-5)
    assert "Mul" not in op_types(path)


class Equalized(nn.Module):
    def __init__(self, first, between, second, shape, smoothing=1):
        super().__init__()
        self.first, self.between, self.second = first, between, second
        self.register_buffer("output_factors", torch.rand(shape) * 4 + 0.1)
        self.register_buffer("input_factors", smoothing / self.output_factors)

    def forward(self, x):
        return self.second(self.between(self.first(x) * self.output_factors) * self.input_factors)


@pytest.mark.parametrize(
    "between",
    [
        [nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.ZeroPad2d(1), nn.Dropout()],
        [nn.LeakyReLU(), nn.AvgPool2d(2), Forward(lambda m, x: x.clone().contiguous())],
    ],
)
def test_a_pair_cancels_between_convolutions(between, path):
    layers = nn.Conv2d(3, 8, 3), nn.Sequential(*between), nn.Conv2d(8, 4, 3)
    x = torch.randn(2, 3, 10, 10)
    model = quantized(Equalized(*layers, (8, 1, 1)).eval(), x, outputs=True)
    qdq.export_onnx(model, x, path, tolerance=1e-5, dynamic_shapes=({0: "batch"},))
    assert "Mul" not in op_types(path)
    assert optimized_op_types(path).count("QLinearConv") == 2
    assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"


@pytest.mark.parametrize("pool", [nn.MaxPool1d, nn.AvgPool1d, nn.MaxPool3d, nn.AvgPool3d])
def test_a_pair_cancels_in_any_rank(pool, path):
    rank = int(pool.__name__[-2])
    first, second = (getattr(nn, f"Conv{rank}d")(4, 4, 1) for _ in range(2))
    x = torch.randn(2, 4, *[4] * rank)
    model = Equalized(first, pool(2), second, (4, *[1] * rank))
    qdq.export_onnx(quantized(model, x, outputs=True), x, path, tolerance=1e-5)
    assert "Mul" not in op_types(path)


def test_smoothing_stays_when_its_pair_cancels(path):
    smoothing, x = torch.arange(-8.0, 8).exp2(), torch.randn(5, 8)
    model = Equalized(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4), 16, smoothing)
    qdq.export_onnx(quantized(model, x, outputs=True), x, path, tolerance=1e-5)
    graph = onnx.load(path).graph
    (product,) = (node for node in graph.node if node.op_type == "Mul")
    (stored,) = (each for each in graph.initializer if each.name in product.input)
    assert onnx.numpy_helper.to_array(stored).tolist() == smoothing.tolist()


def test_a_pair_stays_around_what_a_factor_changes(path):
    factors = torch.rand(4, 1) + 0.5
    back = 1 / factors
    functions = [
        lambda y: [y.clamp(0, 1) * back],
        lambda y: [y.relu() * back, y.relu()],
        lambda y: [y.relu() * (back * 1.00001)],
        lambda y: [y.relu() * back.flatten()],
        lambda y: [y.relu() * -back],
        lambda y: [nn.functional.pad(y, (1, 1), value=1) * back],
        lambda y: [nn.functional.pad(y, (0, 0, 1, -1)) * back],
        lambda y: [nn.functional.max_pool2d(y, 3, 1, 1) * back],
    ]

    def forward(*inputs):
        pairs = zip(functions, inputs, strict=True)
        return [each for function, x in pairs for each in function(x * factors)]

    count, results, expected = exported(forward, torch.randn(len(functions), 2, 4, 4), path)
    assert count == 0
    assert_same_bits(results, expected)
