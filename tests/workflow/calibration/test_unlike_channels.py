"""An input whose channels are too unlike for one grid."""

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import Forward, calibrate, quantized_graph

MEAN, SPREAD = torch.tensor([101325, 0, 0, 1.0]), torch.tensor([300, 0.3, 0.3, 0.3])


def sensors(mean=MEAN, spread=SPREAD, finish=lambda y: y):
    def forward(m, x):
        return finish(m.linear((x - m.mean) * m.gain))

    members = {"mean": nn.Buffer(mean), "gain": nn.Buffer(1 / spread), "linear": nn.Linear(4, 8)}
    return Forward(forward, **members), torch.randn(40, 4) * spread + mean


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y.argmax(1)])
def test_it_is_refused_and_nothing_changes(finish):
    model, x = sensors(finish=finish)
    prepared = qdq.prepare_graph(model, x, target="litert-micro")
    before = {name: each.clone() for name, each in prepared.state_dict().items()}
    with pytest.raises(ValueError, match=r"input '\*args\[0\]' has channels.*divide by its spread"):
        qdq.calibrate(prepared, iter(x.split(1)), progress=False)
    torch.testing.assert_close(prepared.state_dict(), before, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("target", "advice", "overrides"),
    [("litert-micro", "16 bits", {"sub": 16}), ("litert", "in float", {"sub": None, "mul": None})],
)
def test_the_advice_helps(target, advice, overrides):
    model, x = sensors(torch.full((4,), 1000.0), torch.ones(4))
    with pytest.raises(ValueError, match=f"{advice} with overrides"):
        quantized_graph(model, x, target=target)
    quantized = quantized_graph(model, x, target=target, overrides=overrides)
    torch.testing.assert_close(quantized(x), model(x), atol=0.1, rtol=0)


@pytest.mark.parametrize("shape", [(64, 4), (16, 4, 5)])
def test_a_layer_is_refused_only_what_no_factors_can_save(shape):
    layer = nn.Linear(4, 8) if len(shape) == 2 else nn.Conv1d(4, 8, 1)
    mean, spread = (each.view(4, *[1] * (len(shape) - 2)) for each in (MEAN, SPREAD))
    layer.weight.data /= spread
    x = torch.randn(shape) * spread
    quantized_graph(layer, x)
    layer.bias.data -= (layer.weight.data * mean).flatten(1).sum(1)
    with pytest.raises(ValueError, match="too unlike"):
        calibrate(qdq.prepare_graph(layer, x), torch.cat([x + mean, x[:1] * torch.nan]))


@pytest.mark.parametrize("target", ["onnxruntime", "litert-micro"])
def test_all_batches_count_and_not_only_those_that_are_kept(target):
    batches = [torch.randn(8, 4) * 3 if i % 2 else torch.randn(8, 4) / 100 + 5 for i in range(80)]
    model, x = nn.Linear(4, 1), torch.cat(batches)
    quantized = qdq.calibrate(qdq.prepare_graph(model, x, target=target), batches)
    torch.testing.assert_close(quantized(x), model(x), atol=0.15, rtol=0)


def test_ordinary_inputs_pass():
    x = torch.randn(64, 8)
    prepared = qdq.prepare_graph(nn.Linear(8, 4), x, target="litert-micro")
    quiet = x * torch.tensor([1, 1, 1, 1, 1, 1e-6, 0, 0]) + torch.eye(8)[7] * 0.3
    for each in quiet, torch.eye(8)[torch.arange(64) % 7], x * torch.logspace(0, 4, 8), x[:1]:
        calibrate(prepared, each)


def test_a_range_that_calibrate_narrows_is_judged_as_it_ends():
    x = torch.randn(64, 4) * torch.tensor([1e4, 1, 1, 1])
    quantized = quantized_graph(nn.Tanh(), x, target="litert-micro")
    torch.testing.assert_close(quantized(x), x.tanh(), atol=0.03, rtol=0)


@pytest.mark.parametrize("target", ["onnxruntime", "litert-micro"])
def test_one_outlier_makes_no_channel_unlike(target):
    x = torch.randn(4096, 4)
    x[0, 0] = 600
    quantized = qdq.calibrate(qdq.prepare_graph(nn.Tanh(), x, target=target), [x])
    assert quantized.tanh.input_quantizer.is_ready


def updates_a_buffer(m, y):
    m.total.add_(y.mean(0))
    return y + m.total


@pytest.mark.parametrize(
    "finish",
    [
        lambda m, y: y + torch.randn_like(y),
        updates_a_buffer,
        lambda m, y: y[y > 0.2],
        lambda m, y: y[:, 25:].gather(1, y[:, :25].topk(10).indices),
    ],
    ids=["random", "state", "free_size", "ranks"],
)
def test_what_else_moves_an_output_is_not_blamed_on_quiet_channels(finish):
    members = {"linear": nn.Linear(16, 50), "total": nn.Buffer(torch.zeros(50))}
    model, x = Forward(lambda m, x: finish(m, m.linear(x * 2 - 1)), **members), torch.rand(256, 16)
    x[:, :4] *= 0.01
    prepared, random = qdq.prepare_graph(model.eval(), x), torch.get_rng_state()
    qdq.calibrate(prepared, x.split(64))
    assert torch.get_rng_state().equal(random)
    assert not prepared.total.any()


def test_the_users_forward_makes_every_run():
    model, x = sensors()
    prepared = qdq.prepare_graph(model, x, target="litert-micro")
    with pytest.raises(ValueError, match="too unlike"):
        qdq.calibrate(prepared, [x.tolist()], forward=lambda m, rows: m(torch.tensor(rows)))
