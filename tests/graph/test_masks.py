"""A mask never lies on a grid, whatever its size and however it is written."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_qdq as qdq
from models import Forward, quantized_graph


def assigned(m, scores, keep, size):
    scores[..., 5:] = size
    return scores


def indexed(m, scores, keep, size):
    scores[(keep == 0).expand_as(scores)] = size
    return scores


MASKINGS = {
    "fill": lambda m, s, keep, size: s.masked_fill(keep == 0, size),
    "fill_in_place": lambda m, s, keep, size: s.masked_fill_(keep == 0, size),
    "assigned": assigned,
    "indexed": indexed,
    "where": lambda m, s, keep, size: torch.where(keep > 0, s, size),
    "where_ones": lambda m, s, keep, size: torch.where(keep > 0, s, size * torch.ones_like(s)),
    "added": lambda m, s, keep, size: s + (1 - keep) * size,
    "subtracted": lambda m, s, keep, size: s - (keep == 0).type_as(s) * -size,
    "buffer": lambda m, s, keep, size: s + m.banned,
    "frozen_parameter": lambda m, s, keep, size: s + m.frozen,
    "padded": lambda m, s, keep, size: F.pad(s[..., :5], (0, 3), value=size),
}


def masked_model(masking, size, then):
    def function(m, x, keep):
        return then(m, MASKINGS[masking](m, m.first(x), keep, size))

    banned = torch.tensor([0.0] * 5 + [size] * 3)
    layers = {"first": nn.Linear(8, 8), "last": nn.Linear(8, 8, bias=False)}
    model = Forward(function, frozen=nn.Parameter(banned.clone(), requires_grad=False), **layers)
    model.register_buffer("banned", banned)
    return model, (torch.randn(16, 4, 8), (banned == 0).float().repeat(16, 4, 1))


def error_of(model, batch):
    expected, actual = model(*batch), quantized_graph(model, batch, target="litert")(*batch)
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("size", [-100.0, -1e3])
@pytest.mark.parametrize("masking", MASKINGS)
def test_mask_before_a_softmax(masking, size):
    def then(m, scores):
        return m.last((scores / 2).flatten(0, 1).softmax(-1))

    assert error_of(*masked_model(masking, size, then)) < 0.02


@pytest.mark.parametrize("softmax", [F.softmax, F.log_softmax])
def test_callers_mask_may_be_zero_in_calibration(softmax):
    model = Forward(lambda m, x, mask: softmax((m.layer(x) + mask) * 2, -1), layer=nn.Linear(8, 8))
    x, mask = torch.randn(16, 8), torch.zeros(16, 8)
    quantized = quantized_graph(model, (x, mask), target="litert")
    mask[:, 5:] = -100
    torch.testing.assert_close(quantized(x, mask), model(x, mask), atol=0.05, rtol=0)


@pytest.mark.parametrize("size", [-100.0, -1e9])
@pytest.mark.parametrize("masking", MASKINGS)
def test_mask_before_a_maximum_or_the_output(masking, size):
    def then(m, scores):
        return m.last((scores * 2).amax(-1).repeat(1, 2)), scores * 2

    model, batch = masked_model(masking, size, then)
    pooled, logits = quantized_graph(model, batch, target="litert")(*batch)
    expected_pooled, expected_logits = model(*batch)
    torch.testing.assert_close(pooled, expected_pooled, atol=0.08, rtol=0)
    torch.testing.assert_close(logits, expected_logits, atol=0.08, rtol=1e-6)


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (m.layer(x) + m.bias).softmax(-1),
        lambda m, x: (m.layer(x) + m.layer(x.flip(0))).softmax(-1),
        lambda m, x: m.layer(x) + x * 0.5,
        lambda m, x: m.layer(m.layer(x).relu() + m.positions),
    ],
    ids=["bias", "two_heads", "skip", "positions"],
)
def test_other_sums_stay_in_integers(function, is_trained):
    members = {"bias": nn.Parameter(torch.randn(8)), "positions": torch.randn(8)}
    model = Forward(function, layer=nn.Linear(8, 8), **members).requires_grad_(is_trained)
    assert qdq.prepare_graph(model, torch.randn(4, 8)).float_ops == []
