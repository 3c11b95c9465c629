"""Devices that have no kernels: the ops go through the CPU, and float64 stays off them."""

import warnings

import pytest
import torch

import stand_in
import torch_qdq as qdq
from op_table import DIFFERENTIABLE_OPS, each_op
from support import as_tuple, assert_same_bits, files_named, map_tensors, run_python
from torch_qdq._extension import native
from torch_qdq._integration import DEFINITIONS, fallback

SHAPE = 3, 10


@pytest.mark.slow
def test_ops_and_workflow_on_the_stand_in():
    """In another process, as torch cannot forget a device."""
    files = files_named("other_devices", "devices")
    options = "--stand-in", "-k", stand_in.NAME, "-p", "no:cacheprovider"
    result = run_python("-m", "pytest", "-q", *options, *files)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]
    assert "skipped" not in result.stdout


def test_every_op_serves_cuda_by_its_kernels_or_through_the_cpu():
    for op in DEFINITIONS:
        for key, is_wanted in ("MPS", True), ("XPU", True), ("CUDA", not native.has_cuda):
            assert op.has_kernel_for_dispatch_key(key) == is_wanted, op


@pytest.fixture
def other(device):
    if device.type != stand_in.NAME:
        pytest.skip("needs --stand-in")
    return torch.device(device.type, 0)


def samples_on(device, op, dtype, parameters_too):
    """Each with the same on the CPU. Parameters of float64 always stay there."""

    def moved(tensor):
        is_moved = tensor.shape == SHAPE or (parameters_too and tensor.dtype != torch.float64)
        return tensor.to(device) if is_moved else tensor

    for grouping in filter(op.takes, [{}, {"axis": 1}, {"axis": 1, "block_size": 4}]):
        for sample in op.samples(dtype, SHAPE, **grouping):
            data = [each.dtype for each in sample.args if getattr(each, "shape", None) == SHAPE]
            if torch.float64 not in (*data, sample.kwargs.get("dtype")):
                yield sample.map(moved), sample


@each_op()
@pytest.mark.parametrize("parameters_too", [False, True])
def test_same_bits_as_the_cpu(other, op, dtype, parameters_too):
    for moved, sample in samples_on(other, op, dtype, parameters_too):
        actual, expected = as_tuple(moved(op.function)), sample(op.function)
        assert {each.device for each in actual} == {other}
        assert_same_bits(actual, expected, sample)
        outs = map_tensors(torch.zeros_like, actual)
        op.function(*moved.args, **moved.kwargs, out=outs if len(outs) > 1 else outs[0])
        assert_same_bits(outs, expected, sample)


@each_op(DIFFERENTIABLE_OPS)
@pytest.mark.parametrize("parameters_too", [False, True])
def test_same_first_and_second_derivatives_as_the_cpu(other, op, dtype, parameters_too):
    def derivatives(sample):
        sample = op.requiring_grad(sample)
        output = as_tuple(sample(op.function))[0]
        grad = torch.full_like(output, 0.5, requires_grad=True)
        leaves = [each for each in sample.args if getattr(each, "requires_grad", False)]
        first = torch.autograd.grad(output, leaves, grad, create_graph=True)
        assert [each.device for each in first] == [each.device for each in leaves]
        linked = [each for each in first if each.requires_grad]
        return *first, *torch.autograd.grad(linked, grad, list(map(torch.ones_like, linked)))

    for moved, sample in samples_on(other, op, dtype, parameters_too):
        assert_same_bits(derivatives(moved), derivatives(sample), sample)


def test_one_warning(other):
    fallback._warn_once.cache_clear()
    x = torch.ones(2, device=other)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qdq.dequantize_affine(qdq.quantize_affine(x, 0.5), 0.5)
    assert [f"no kernels for {stand_in.NAME}" in str(each.message) for each in caught] == [True]


def test_errors_are_those_of_a_gpu(other):
    x = torch.ones(2)
    with pytest.raises(ValueError, match="scale must be positive"):
        qdq.fake_quantize_affine(x.to(other), 0)
    with pytest.raises(ValueError, match="scale must be on the CPU or on the input's device"):
        qdq.fake_quantize_affine(x, x[0].to(other))
    with pytest.raises(ValueError, match="reference must be on the input's device"):
        qdq.numeric_verify(x.half().to(other), x)


def test_the_stand_in_is_strict(other):
    x = torch.ones(2, device=other)
    with pytest.raises(TypeError, match="no float64"):
        x.double()
    with pytest.raises(RuntimeError, match=r"same device|on the CPU beside"):
        x + torch.ones(2)
