"""Targets that have no place for a factor on a layer's input."""

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import Forward
from refinable import refinements
from torch_qdq.algorithms.refinement.judging import Outcome
from torch_qdq.export.checkpoint import Checkpoint
from torch_qdq.readers.parts import from_rows
from torch_qdq.run.folds import folds_in
from torch_qdq.run.runner import Runner

pytest.importorskip("transformers", reason="needs the examples extra")
from language_models import ARCHITECTURES, language_model, token_batches


def folds_of(model, batch):
    """The readers of each writer, and the channels that they read."""
    model = qdq.prepare(model, weights=4, activations=None)
    names = {module: name for name, module in model.named_modules()}
    with Runner(model, [], forward=None) as runner:
        found = folds_in(runner, runner.batch(batch, None))
    return {names[f.writer]: ([names[r] for r in f.readers], f.channels.tolist()) for f in found}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_folds_of_a_llama(attention, is_padded):
    model, (batch,) = language_model(num_hidden_layers=1), token_batches(1)
    model.set_attn_implementation(attention)
    if is_padded:
        batch["attention_mask"] = (torch.arange(32) >= torch.arange(4)[:, None]).long()
    found = {k.split(".")[-1]: v for k, v in folds_of(model, batch).items()}
    readers = {k: [name.split(".")[-1] for name in v[0]] for k, v in found.items()}
    assert readers == {
        "input_layernorm": ["q_proj", "k_proj", "v_proj"],
        "v_proj": ["o_proj"],
        "post_attention_layernorm": ["gate_proj", "up_proj"],
        "up_proj": ["down_proj"],
        "norm": ["lm_head"],
    }
    assert found["v_proj"][1] == [*range(16)] * 2 + [*range(16, 32)] * 2


class Bent(nn.Module):
    """Has the parameters of a norm, but does not scale with them."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return (x * self.weight).tanh()


def written_over(m, x):
    y = m.a(x)
    y[..., 0] += 1
    return m.b(y)


@pytest.mark.parametrize(
    ("forward", "writers"),
    [
        (lambda m, x: m.b(m.norm(x)), ["norm"]),
        (lambda m, x: m.b(m.a(x) * x.sigmoid() * 2), ["a"]),
        (lambda m, x: m.b(m.bent(x)), []),
        (lambda m, x: m.b(y := m.norm(x)) + y, []),
        (lambda m, x: (m.b(y := m.norm(x)), y), []),
        (lambda m, x: m.b(m.a(x) + 1), []),
        (lambda m, x: m.b((y := m.a(x)) * y), []),
        (lambda m, x: m.b(m.a(x).mT), []),
        (lambda m, x: m.b(m.a(x).mT.mT), ["a"]),
        (lambda m, x: m.b(m.a(x).transpose(1, 2)), []),
        (lambda m, x: m.b(m.a(x) @ x), []),
        (lambda m, x: m.b(m.a(x)) + m.b(x), []),
        (lambda m, x: m.b(y := m.a(x)) + m.norm(y), []),
        (lambda m, x: m.b(y := m.norm(x)) + y @ m.a.weight, []),
        (written_over, []),
    ],
)
def test_a_factor_folds_only_where_nothing_else_feels_it(forward, writers):
    layers = {"a": nn.Linear(8, 8), "b": nn.Linear(8, 8), "norm": nn.LayerNorm(8), "bent": Bent()}
    assert list(folds_of(Forward(forward, **layers), torch.randn(2, 8, 8))) == writers


def as_deployed(quantized, kind):
    """A float model with the tensors that an export is given."""
    checkpoint, state = Checkpoint(quantized, "gguf", "export"), {}
    for name in checkpoint.names:
        weight = name in checkpoint.places and checkpoint.quantized(name)
        state[name] = (
            from_rows(weight.rows.dequantize(), torch.empty(weight.shape), weight.axes)
            if weight
            else checkpoint.floats(name)
        )
    model = language_model(kind)
    model.load_state_dict(state)
    return model


@pytest.mark.parametrize("kind", ARCHITECTURES)
@torch.no_grad()
def test_folded_weights_compute_what_was_simulated(kind, monkeypatch):
    monkeypatch.setattr(Outcome, "beats", lambda *_: True)  # A random model's damage is erratic.
    model, (unseen,) = language_model(kind), token_batches(1, seed=1)
    quantized = qdq.prepare(model, target="gguf", weights="q4_0", activations=None)
    qdq.refine(quantized, token_batches(2), methods=["smoothquant", "scale_search"])
    assert {"input_factors", "row_factors", "gains"} <= refinements(quantized)
    expected = quantized(**unseen).logits
    error = (as_deployed(quantized, kind)(**unseen).logits - expected).norm()
    assert error < 1e-4 * (model(**unseen).logits - expected).norm()


def test_factors_that_do_not_fold_are_refused():
    quantized = qdq.prepare(language_model("gpt2"), target="gguf", weights="q4_0", activations=None)
    factors = torch.rand(256) + 0.5
    refinement = quantized.transformer.h[1].mlp.c_proj.refinement
    refinement.scale(input_factors=factors, column_factors=1 / factors)
    with pytest.raises(ValueError, match=r"h\.1\.mlp\.c_proj' has factors that no earlier"):
        Checkpoint(quantized, "gguf", "export")
