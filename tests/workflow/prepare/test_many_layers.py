"""Work grows in proportion to the number of layers. Calls are counted, as times are noisy."""

import cProfile

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import (
    quantized,
)


def calls_made(function):
    with cProfile.Profile() as profile:
        function()
    return sum(entry.callcount for entry in profile.getstats())


def blocks(count):
    return nn.Sequential(
        *(nn.Sequential(nn.Conv1d(1, 1, 1), nn.BatchNorm1d(1), nn.Tanh()) for _ in range(count))
    )


@pytest.mark.parametrize(
    "work",
    [
        lambda model: qdq.prepare(model, overrides={f"{i}.0": 4 for i in range(len(model))}),
        lambda model: qdq.prepare(model, overrides={f"{i}.*": 4 for i in range(len(model))}),
        lambda model: qdq.prepare(model, tables=True),
        lambda model: qdq.fold_batch_norm(model, torch.ones(1, 1, 1)),
        lambda model: quantized(model, torch.randn(2, 1, 9), outputs=True),
    ],
    ids=["names", "patterns", "tables", "fold", "calibrate"],
)
@pytest.mark.filterwarnings("ignore:These layers saw only zeros")
def test_ten_times_the_layers_take_ten_times_the_work(work):
    few, many = blocks(20), blocks(200)
    work(few)
    assert calls_made(lambda: work(many)) < 12 * calls_made(lambda: work(few))
