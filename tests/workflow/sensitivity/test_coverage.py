import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import Forward, perceptron, quantized, quantized_graph, report


@pytest.mark.parametrize("make", [quantized, quantized_graph])
@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (8, 128 + 16 * 4),
        (qdq.WeightSpec(3, per_channel=False), 48 + 4),
        (qdq.WeightSpec(4, block_size=4, symmetric=False), 64 + 32 * 4.5),
        ("e4m3", 128 + 16 * 4),
        ("mxfp6_e2m3", 96 + 16),
    ],
)
def test_share_and_bytes(make, weights, expected):
    x = torch.randn(4, 8)
    model = make(perceptron(), x, weights=weights, learn_ranges=True, overrides={"2": None})
    found = report(model, x)
    assert (found.quantized_share, found.bytes) == (128 / 212, expected + (212 - 128) * 4)
    assert f"60.4% of the parameters are quantized, and all would take {found.bytes} bytes" in str(
        found
    )


@pytest.mark.parametrize(("embeddings", "expected"), [(True, 80 + 40), (False, 80 + 40 + 160)])
def test_a_tied_weight_counts_once_for_each_form(embeddings, expected):
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10, bias=False)).bfloat16()
    model[1].weight, x = model[0].weight, torch.arange(10)
    found = report(quantized(model, x, embeddings=embeddings), x, layers="1")
    assert (found.quantized_share, found.bytes) == (embeddings, expected)


def test_experts_have_a_scale_for_each_output():
    model, x = (
        Forward(lambda m, x: x @ m.w, w=nn.Parameter(torch.randn(3, 8, 5))),
        torch.randn(2, 8),
    )
    assert report(quantized(model, x, all_weights=True), x).bytes == 120 + 15 * 4
