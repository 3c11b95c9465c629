"""Programs of every op, in a new process: saved by torch.export, and built by AOTInductor."""

import pytest
import torch

from op_table import OPS
from support import assert_same_bits, run_python
from test_compile import Calls, tensors_of

pytestmark = pytest.mark.usefixtures("fresh_compiler")

RUN = """
import sys, torch, torch._inductor, torch_qdq
folder = sys.argv[1]
torch.save({load}(torch.load(folder + "/inputs.pt")), folder + "/outputs.pt")
"""


class EveryOp(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.ops = torch.nn.ModuleList(
            Calls(op.function, each) for op, each in zip(OPS, samples, strict=True)
        )

    def forward(self, inputs):
        results = [calls(each) for calls, each in zip(self.ops, inputs, strict=True)]
        # A neighbour for Inductor to fuse with.
        return [
            each.neg() if each.is_floating_point() else each
            for each in torch.utils._pytree.tree_leaves(results)
        ]


@pytest.fixture
def check(tmp_path, device):
    samples = [[each.to(device) for each in op.typical_samples(op.usual_dtype)] for op in OPS]
    model, inputs = EveryOp(samples), [tensors_of(each) for each in samples]

    def check(save, load):
        save(torch.export.export(model, (inputs,)), str(tmp_path / "program.pt2"))
        torch.save(inputs, tmp_path / "inputs.pt")
        result = run_python("-c", RUN.format(load=load % 'folder + "/program.pt2"'), tmp_path)
        assert result.returncode == 0, result.stderr[-3000:]
        assert_same_bits(torch.load(tmp_path / "outputs.pt"), model(inputs))

    return check


def test_exported_program(check):
    check(torch.export.save, "torch.export.load(%s).module()")


@pytest.mark.slow
def test_aot_inductor_package(check):
    def package(program, path):
        torch._inductor.aoti_compile_and_package(program, package_path=path)

    check(package, "torch._inductor.aoti_load_package(%s)")
