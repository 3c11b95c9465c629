"""Outputs that only a ReLU6, a Hardtanh or a clamp reads get no codes beyond its limits."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_qdq as qdq
from models import (
    calibrate,
    quantized,
    report,
)


class Clipped(nn.Module):
    def __init__(self, clip):
        super().__init__()
        self.layer, self.clip = nn.Linear(8, 8), clip

    def forward(self, x):
        return self.clip(self.layer(x))


def covered(model):
    quantizer = model.layer.output_quantizer
    return quantizer(torch.tensor([-1e9, 1e9])).tolist()


@pytest.mark.parametrize(
    ("clip", "limits"),
    [
        (nn.ReLU6(), [0, 6]),
        (nn.ReLU6(inplace=True), [0, 6]),
        (functional.relu6, [0, 6]),
        (nn.Hardtanh(-2, 3), [-2, 3]),
        (functional.hardtanh_, [-1, 1]),
        (lambda y: torch.clamp(y, -1, max=4), [-1, 4]),
        (lambda y: y.clip_(2, 5), [0, 5]),
        (lambda y: y.relu().clamp_max(6), [0, 6]),
        (lambda y: functional.relu6(y) + y.clamp(-3, 1), [-3, 6]),
    ],
)
@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
def test_grid_covers_what_is_kept(clip, limits, method):
    x = torch.randn(200, 8) * 20
    model = calibrate(qdq.prepare(Clipped(clip), outputs=True), x, method=method)
    assert covered(model) == pytest.approx(limits, abs=0.03)
    assert report(model, x, metric="mse").layers[0].tensors["output"].clipped == 0


@pytest.mark.parametrize(
    "clip",
    [
        lambda y: y * functional.relu6(y),
        lambda y: y.clamp(torch.tensor(0.0), torch.tensor(6.0)),
        lambda y: torch.zeros(8).clamp(max=y),
        lambda y: functional.relu6(y) if len(y) == 200 else y,
    ],
    ids=["read_besides", "limits_that_may_be_learned", "as_a_limit", "read_in_a_later_batch"],
)
def test_output_that_may_matter_beyond_keeps_its_range(clip):
    x = torch.randn(200, 8) * 20
    low, high = covered(calibrate(qdq.prepare(Clipped(clip), outputs=True), x, x[:9]))
    assert low < -20 < 20 < high


def test_report_judges_each_batch_by_its_own_readers():
    x = torch.randn(200, 8) * 20
    model = quantized(Clipped(lambda y: y.relu() if len(y) == 200 else y), x, outputs=True)
    assert report(model, x, x[:100], metric="mse").layers[0].tensors["output"].clipped > 0.1
