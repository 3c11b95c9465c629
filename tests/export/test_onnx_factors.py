"""SmoothQuant's factors go into the normalization before them, if no result then changes."""

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import Forward, quantized
from onnx_support import export, onnx, op_types, run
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
    assert all(each.input_quantizer.refinement for each in (model.gate, model.up, model.head))
    qdq.export_onnx(model, x, path, tolerance=1e-5, dynamic_shapes=({0: "batch", 1: "length"},))
    assert multiplications_by_factors(path) == bool(model.down.input_quantizer.refinement)


def test_layers_that_read_one_tensor_share_one_multiplication(path):
    model = Forward(lambda m, x: m.a(x) + m.b(x), a=nn.Linear(WIDTH, 2), b=nn.Linear(WIDTH, 2))
    x = torch.randn(8, WIDTH)
    x[:, 3] *= 100
    model = quantized(model, x)
    qdq.refine(model, [x], methods="smoothquant", progress=False)
    qdq.export_onnx(model, x, path, tolerance=1e-5)
    assert multiplications_by_factors(path) == 1


def test_only_what_is_provably_the_same_is_folded():
    from onnxscript import ir

    from torch_qdq.export.onnx.factors import fold_factors

    weight, bias = torch.randn(2, 4)
    factors, others = torch.tensor([[0.5, 4, 1, 2], [2, 1, 1, 0.25]])
    thirds, largest = factors / 3, torch.full((4,), 3e38)
    folded = [
        lambda y: [y * factors],
        lambda y: [y[:, 1:].reshape(-1, 4) * factors, factors * y[:, -1]],
    ]
    kept = [
        lambda y: [y * factors, y.relu()],
        lambda y: [y * factors, y * others],
        lambda y: [y * thirds],
        lambda y: [y.flip(-1) * factors],
        lambda y: [y.mT * factors],
        lambda y: [y.reshape(-1, 8) * factors.repeat(2)],
    ]

    def forward(inputs):
        *normed, returned = (torch.layer_norm(x, [4], weight, bias) for x in inputs[1:])
        results = [each for f, y in zip(folded + kept, normed, strict=True) for each in f(y)]
        results += [returned * factors, inputs[0] / 1e9 * largest * factors]
        return returned, *(each.abs() for each in results)

    inputs = list(torch.randn(len(folded + kept) + 2, 2, 4, 4))
    before = export(forward, inputs, opset_version=21)
    model = ir.from_proto(before)
    fold_factors(model)
    after = ir.to_proto(model)
    assert op_types(before).count("Mul") - op_types(after).count("Mul") == 3
    assert_same_bits(run(after, inputs, optimized=False), run(before, inputs, optimized=False))
