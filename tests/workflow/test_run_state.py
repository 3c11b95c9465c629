"""Every run starts from the same state, of the batch and of the model, and leaves both so."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import Forward, calibrate, perceptron, report

STEPS = {
    "calibrate": qdq.calibrate,
    "report": qdq.report,
    "refine": qdq.refine,
    "choose_precision": lambda *args: qdq.choose_precision(*args, max_bytes=1e9),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_batch_with_a_cache(step):
    from held_models import language_model, tokens

    model, ids = language_model("llama", use_cache=True), tokens(2, 12)
    cache = model(ids[:, :8]).past_key_values
    keys, batch = cache.layers[0].keys, {"input_ids": ids[:, 8:], "past_key_values": cache}
    quantized = calibrate(qdq.prepare(model), ids)
    assert report(quantized, batch).damage < 1e-3
    STEPS[step](quantized, [batch, batch])
    assert cache.get_seq_length() == 8
    assert cache.layers[0].keys is keys


class History:
    def __init__(self):
        self.outputs = []


class Streaming(nn.Module):
    """It keeps something of each call in each of the ways that there are."""

    def __init__(self):
        super().__init__()
        self.layers, self.steps, self.history = perceptron(), 0, History()
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("last", None)

    def forward(self, x):
        y = (
            self.layers(x.mul_(2))
            + self.steps
            + len(self.history.outputs)
            + getattr(self, "new", 0)
        )
        y = y if self.last is None else y + self.last
        self.steps, self.last, self.new = self.steps + 1, y.mean(), 1
        self.history.outputs.append(y)
        return self.total.add_(y.mean(0))


@pytest.mark.parametrize("step", STEPS)
def test_a_model_that_keeps_state(step):
    x = torch.randn(16, 8)
    model, before = calibrate(qdq.prepare(Streaming()), x), x.clone()
    assert 0 < report(model, x, x).damage < 1e-4
    STEPS[step](model, [x, x])
    assert (model.steps, model.last, model.history.outputs) == (0, None, [])
    assert not model.total.any()
    assert not hasattr(model, "new")
    assert x.equal(before)


def test_batches_draw_different_numbers_and_leave_the_generator():
    drawn, model, state = [], qdq.prepare(perceptron()), torch.get_rng_state()

    def forward(model, batch):
        drawn.append(torch.randn(4, 8))
        return model(drawn[-1])

    qdq.calibrate(model, range(2), forward=forward)
    assert not torch.equal(*drawn)
    assert torch.get_rng_state().equal(state)


class Counter:
    count = 0

    def __call__(self):
        self.count += 1
        return self.count


@pytest.mark.parametrize(
    ("new", "step"),
    [
        (Counter, lambda state: state()),
        (lambda: np.zeros(1), lambda state: np.add(state, 1, out=state).item()),
        (torch.Generator, lambda state: torch.randn(4, generator=state)),
    ],
)
def test_other_holders_of_state(new, step):
    model = Forward(lambda m, x: m.layers(x) + step(m.state), layers=perceptron(), state=new())
    x = torch.randn(16, 8)
    model = calibrate(qdq.prepare(model), x)
    assert 0 < report(model, x).damage < 1e-4
    assert torch.as_tensor(step(model.state)).equal(torch.as_tensor(step(new())))


def test_state_that_cannot_be_reset_is_refused():
    count, x = itertools.count(), torch.randn(16, 8)
    model = Forward(lambda m, x: m.layers(x) + next(count), layers=perceptron())
    with pytest.raises(ValueError, match="model gives two results for one batch"):
        report(calibrate(qdq.prepare(model), x), x)
