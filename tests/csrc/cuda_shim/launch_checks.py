"""Tests that need the shim's package. test_cuda_shim.py runs them in it."""

import ctypes

import pytest
import torch

import torch_qdq as qdq
from device_checks import BAD_DEVICE_PARAMETERS
from op_table import each_op
from packed_cases import FORMATS, INPUTS, random_weights
from torch_qdq._extension import native


@pytest.fixture(autouse=True)
def _parameters_count_as_on_the_gpu(monkeypatch):
    monkeypatch.setenv("SHIM_DEVICE_PARAMETERS", "1")


def launches(function, *args, **kwargs):
    count = ctypes.c_int64.in_dll(ctypes.CDLL(native.__file__), "shim_launch_count")
    before = count.value
    function(*args, **kwargs)
    return count.value - before


@each_op()
def test_each_op_is_one_launch_on_a_small_input(op, dtype):
    sorts = op.name == "fake_quantize_codebook"  # Its table, in a launch before that.
    for sample in op.typical_samples(dtype):
        assert launches(sample, op.function) == 1 + sorts, sample


@pytest.mark.parametrize(
    ("shape", "grouping", "observed_launches"),
    [
        ((64, 4096), {"axis": 0}, 1),
        ((4, 65536), {"axis": 0}, 1),
        ((8192, 9), {"axis": 0}, 1),
        ((64, 4096), {"axis": 1, "block_size": 32}, 1),
        ((512, 512), {"axis": 0, "block_size": 128}, 1),
        # Two passes over the data, and between them a merge of their parts.
        ((512, 512), {}, 3),
        ((512, 512), {"axis": 1}, 3),
        ((2, 131072), {"axis": 0}, 3),
    ],
)
def test_launches_for_a_range(shape, grouping, observed_launches):
    x, op = torch.randn(shape), qdq.quantize_and_dequantize
    assert launches(op, x, -1, 1, **grouping) == 1
    assert launches(op, x, **grouping) == observed_launches


@pytest.mark.parametrize(("input", "count"), [("float", 1), ("per_token", 2), ("blocks", 2)])
def test_launches_of_a_packed_product(input, count):
    """One unpacks the weights and one rounds the input. The product is torch's."""
    weights = random_weights(9, 70, **FORMATS["uint4_zeros"]).arguments()
    assert launches(qdq.packed_linear, torch.randn(3, 70), **weights, **INPUTS[input]) == count


@pytest.mark.parametrize(("words", "call"), BAD_DEVICE_PARAMETERS.items())
def test_kernel_asserts_on_a_bad_parameter(words, call):
    with pytest.raises(RuntimeError, match=f"Kernel failed: .*{words}"):
        call("cpu")
