"""Files that users may have stored. Each folder of tests/stored must open in every later version.

`python tests/test_stored.py FOLDER` writes a new one. Do that with the oldest supported torch.
"""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from support import ROOT, assert_same_bits

each_version = pytest.mark.parametrize(
    "folder", sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda path: path.name
)


class EveryOp(nn.Module):
    def forward(self, x):
        codes, lo, hi = qdq.quantize(x, -1.0, 2.0, torch.int8, mode="SCALED")
        return [
            qdq.quantize_and_dequantize(x, num_bits=4, axis=1, block_size=3),
            qdq.quantize_and_dequantize(x, -1.0, 1.0, num_bits=torch.tensor(3)),
            qdq.dequantize(codes, lo, hi, mode="SCALED"),
            qdq.fake_quantize_affine(x, 0.125, 3, round_mode="HALF_UP"),
            qdq.dequantize_affine(qdq.quantize_affine(x, 0.25, 9, torch.uint8), 0.25, 9),
            qdq.table(codes, torch.arange(127, -129, -1).to(torch.int8), layout="tosa"),
            qdq.numeric_verify(codes, x, 0.0625, tolerance=999.0),
        ]


def every_module():
    model = nn.Sequential(
        qdq.nn.QuantizeAndDequantize(axis=1, range_shape=4, learn_range=True),
        nn.Linear(4, 4),
        nn.Tanh(),
        qdq.nn.NumericVerify(tolerance=999),
        nn.Linear(4, 2),
    )
    blocks = {"1": {"weights": qdq.WeightSpec(4, block_size=2)}}
    return qdq.prepare(model, learn_ranges=True, outputs=True, tables=True, overrides=blocks)


@each_version
def test_state_dict(folder):
    model, stored = every_module(), torch.load(folder / "state_dict.pt")
    expected = torch.load(folder / "expected.pt")
    assert set(stored) == set(model.state_dict())  # Loading forgives a quantizer that is missing.
    model.load_state_dict(stored)
    torch.testing.assert_close(model(expected["input"]), expected["modules"])


@each_version
def test_exported_program(folder):
    program, expected = (
        torch.export.load(folder / "program.pt2"),
        torch.load(folder / "expected.pt"),
    )
    assert_same_bits(program.module()(expected["input"]), expected["ops"])


@torch.no_grad()
def store(folder):
    torch.manual_seed(0)
    x = torch.randn(6, 4)
    model = qdq.calibrate(every_module(), [x])
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) / 9
    program = torch.export.export(EveryOp(), (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has the paths of this machine.
    folder.mkdir()
    torch.save(model.state_dict(), folder / "state_dict.pt")
    torch.export.save(program, folder / "program.pt2")
    torch.save({"input": x, "modules": model(x), "ops": EveryOp()(x)}, folder / "expected.pt")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
