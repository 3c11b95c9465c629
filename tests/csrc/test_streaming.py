"""Inputs so large that the CPU kernels write around the cache."""

import pytest
import torch

from op_table import OPS, each_op
from support import as_tuple, assert_same_bits

ROWS = 2048


@each_op([op for op in OPS if op.grouping])
@pytest.mark.parametrize(
    ("columns", "grouping"),
    [(4096, {"axis": 0}), (4096, {"axis": 1}), (4099, {"axis": 0}), (4099, {})],
    ids=["rows", "columns", "misaligned_rows", "tensor"],
)
@pytest.mark.long
def test_same_bits_as_a_small_input(op, dtype, columns, grouping):
    repeats = ROWS // 16
    for small in op.samples(dtype, (16, columns), **grouping):

        def repeated(tensor):
            if op.name == "fake_quantize_codebook" and tensor is small.args[1]:  # noqa: B023
                return tensor
            goes_by_row = tensor.dim() == 2 or (tensor.dim() == 1 and grouping["axis"] == 0)
            return torch.cat([tensor] * repeats) if goes_by_row else tensor

        expected = as_tuple(small(op.function))[0]
        actual = as_tuple(small.map(repeated)(op.function))[0].view(repeats, 16, columns)
        assert_same_bits(actual[0], expected, small)
        as_bytes = actual.view(torch.uint8)
        assert torch.equal(as_bytes[1:], as_bytes[:-1]), small
