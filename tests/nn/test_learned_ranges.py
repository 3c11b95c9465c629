"""Ranges that the optimizer moves."""

import numpy as np
import pytest
import torch
from torch import nn

from models import (
    perceptron,
    quantized,
)
from torch_qdq.nn import FakeQuantize, NumericVerify, QuantizeAndDequantize

each_quantizer = pytest.mark.parametrize("cls", [FakeQuantize, QuantizeAndDequantize])


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_with_dynamic_shapes(backend):
    layers = FakeQuantize(learn_range=True), QuantizeAndDequantize(learn_range=True)
    x = torch.randn(5, 8)
    # Inductor takes a minute over a whole network.
    more = [perceptron(nn.Tanh), NumericVerify()] if backend == "aot_eager" else [nn.Linear(8, 2)]
    model = nn.Sequential(*layers, *more)
    model = quantized(model, x, learn_ranges=True, tables=True)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    found, wanted = (
        torch.autograd.grad(each(x).sum(), list(model.parameters())) for each in (compiled, model)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@each_quantizer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gradient_of_the_gain_is_summed_in_float32(cls, dtype):
    options = {"symmetric": True} if cls is FakeQuantize else {}
    module = cls(learn_range=True, **options).set_range(-1, 1)
    output = module(torch.full((70_000,), 2.0, dtype=dtype))
    output.backward(torch.ones_like(output))
    assert module.log_gain.grad.item() == pytest.approx(70_000 * np.log(64), rel=1e-5)


@each_quantizer
@pytest.mark.parametrize("log_gain", [-3.2, 3.2])
def test_gain_comes_back_from_past_its_limit(cls, log_gain):
    size = 64.0 ** (3 if log_gain > 0 else -3)
    module = cls(learn_range=True).set_range(-1, 1)
    module.log_gain.data.fill_(log_gain)
    x = torch.tensor([size * 1e6])
    assert module(x).item() == pytest.approx(size, rel=0.01)
    optimizer = torch.optim.Adam(module.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        (module(x) * log_gain).sum().backward()
        optimizer.step()
    assert abs(module.log_gain.item()) < 2.9


def test_frozen_grid_stays_while_the_rest_trains():
    x = torch.randn(32, 8)
    model = quantized(perceptron(), x, learn_ranges=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def train():
        for _ in range(3):
            optimizer.zero_grad(set_to_none=False)
            model(x).square().sum().backward()
            optimizer.step()

    train()
    pinned, other = model[0].input_quantizer, model[2].input_quantizer
    pinned.set_grid(1 / 64, 128).freeze()
    before = other.log_gain.item()
    train()
    assert [each.item() for each in pinned.grid()] == [1 / 64, 128]
    assert other.log_gain.item() != before
