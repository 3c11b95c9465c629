"""Every op in torch's modes, on its odd kinds of tensor, and from several threads."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode

import torch_qdq as qdq
from op_table import each_op
from support import as_tuple, assert_same_bits, column_major


def metadata(result):
    return [(each.shape, each.dtype, each.stride()) for each in as_tuple(result)]


@each_op()
def test_meta_and_fake_tensors(op, dtype, device):
    for sample in op.typical_samples(dtype):
        sample = sample.to(device).map(column_major)
        expected = metadata(sample(op.function))
        assert metadata(sample.to("meta")(op.function)) == expected
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            assert metadata(sample.map(mode.from_tensor)(op.function)) == expected


@contextlib.contextmanager
def deterministic(device):
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@each_op()
@pytest.mark.parametrize(
    "mode",
    [lambda _: torch.inference_mode(), lambda device: torch.autocast(device.type), deterministic],
    ids=["inference", "autocast", "deterministic"],
)
def test_mode_changes_no_bit(op, dtype, mode, device):
    def results(sample):
        outputs = as_tuple(sample(op.function))
        tracked = [arg for arg in sample.args if getattr(arg, "requires_grad", False)]
        if not outputs[0].requires_grad:
            return outputs
        return *outputs, *torch.autograd.grad(outputs, tracked, torch.ones_like(outputs[0]))

    for sample in op.typical_samples(dtype):
        sample = op.requiring_grad(sample.to(device))
        with mode(device):
            actual = results(sample)
        assert_same_bits(actual, results(sample)[: len(actual)], sample)


def negative_view(tensor):
    return torch._neg_view(-tensor) if tensor.dtype.is_signed else tensor


@each_op()
def test_negative_bit_and_expanded_views(op, dtype, device):
    for sample in op.typical_samples(dtype):
        sample = sample.to(device)
        assert_same_bits(sample.map(negative_view)(op.function), sample(op.function), sample)
        expanded = sample.map(lambda t: t[:1].expand_as(t) if t.dim() else t)
        assert_same_bits(expanded(op.function), expanded.map(torch.Tensor.contiguous)(op.function))


@each_op()
def test_several_threads_at_once(op, dtype, device):
    samples = [op.requiring_grad(each.to(device)) for each in op.typical_samples(dtype, (300, 300))]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda sample: sample(op.function), samples * 3))
    for sample, result in zip(samples * 3, results, strict=True):
        assert_same_bits(result, sample(op.function), sample)


def test_symbolic_trace_takes_raw_ops_only():
    traced = torch.fx.symbolic_trace(lambda x: torch.ops.torch_qdq.quantize_and_dequantize(x))
    x = torch.randn(5)
    assert_same_bits(traced(x), qdq.quantize_and_dequantize(x))
    with pytest.raises(TypeError, match="input must be a tensor, but got Proxy"):
        torch.fx.symbolic_trace(lambda x: qdq.quantize_and_dequantize(x))
