"""Gradients with values worked out by hand. test_kernels.py has them at scale."""

import pytest
import torch

import torch_qdq as qdq
from op_table import DIFFERENTIABLE_OPS, each_op
from support import (
    INF,
    MEMORY_LAYOUTS,
    NAN,
    assert_gradients_match,
    assert_same_bits,
    assert_values,
    gradients,
)


@pytest.fixture
def leaf(device):
    return lambda values: torch.tensor(values, device=device, requires_grad=True)


def test_mask_uses_the_bounds_as_passed(leaf):
    # The grid moves the lower bound out to -8.
    x, lo, hi = leaf([-7.0, -2.0, 7.0, 7.5, NAN]), leaf(-2.0), leaf(7.0)
    y = qdq.quantize_and_dequantize(x, lo, hi, num_bits=4)
    assert y[0] == -7
    y.backward(torch.full_like(y, 3))
    assert_values(x.grad, [0, 3, 3, 0, 0])
    assert_values(torch.stack([lo.grad, hi.grad]), [0, 0])


def test_mask_is_a_real_product(leaf):
    x = leaf([9.0, 9.0])
    qdq.quantize_and_dequantize(x, -1, 1).backward(x.new_tensor([INF, -1]))
    assert_values(x.grad, [NAN, -0.0])


def test_observed_range_passes_the_whole_gradient(leaf):
    x = leaf([NAN, INF, 1.0])
    qdq.quantize_and_dequantize(x).backward(x.new_tensor([1, 2, 3]))
    assert_values(x.grad, [1, 2, 3])


def test_learned_step_size(leaf):
    x, scale = leaf([0.625, 9.0, -9.0, NAN]), leaf([0.5] * 4)
    y = qdq.fake_quantize_affine(x, scale, 1, quant_min=-8, quant_max=7, axis=0)
    y.backward(torch.full_like(y, 2))
    assert_values(x.grad, [2, 0, 0, 0])
    assert_values(scale.grad, [2 * (1 - 1.25), 2 * 6, 2 * -9, 0])


def test_scale_alone_may_need_a_gradient(leaf, device):
    scale = leaf([0.5])
    qdq.fake_quantize_affine(torch.tensor([0.625, 99], device=device), scale).sum().backward()
    assert_values(scale.grad, [-0.25 + 127])


def test_dequantize_affine_is_differentiable_in_scale(leaf, device):
    codes, scale = torch.tensor([[1, 2], [3, 4]], device=device).to(torch.int8), leaf([0.5, 2.0])
    qdq.dequantize_affine(codes, scale, [0, 1], axis=0).sum().backward()
    assert_values(scale.grad, [3, 5])


def test_range_gradients_are_refused_and_not_dropped(leaf):
    x, bound = leaf([0.5]), leaf(1.0)
    codes, _, output_max = qdq.quantize(x, -1, bound, torch.int8)
    for output in output_max, qdq.dequantize(codes, -1, bound):
        with pytest.raises(NotImplementedError, match="not differentiable in min_range"):
            output.sum().backward()


def test_codes_and_their_range_have_no_gradient_to_the_input(leaf):
    x = leaf([0.5])
    outputs = *qdq.quantize(x, -1, 1, torch.int8), qdq.quantize_affine(x, leaf(1.0))
    assert not any(output.requires_grad for output in outputs)


@each_op(DIFFERENTIABLE_OPS)
@pytest.mark.parametrize("layout", MEMORY_LAYOUTS)
def test_raw_op_with_a_gradient_in_any_layout(op, dtype, layout, device):
    for sample in op.typical_samples(dtype):
        tracked = op.requiring_grad(sample.to(device))
        output = tracked(op.overload(sample))
        grad = torch.randn(output.shape).to(output.dtype)
        actual = gradients(output, tracked.args, MEMORY_LAYOUTS[layout](grad.to(device)))
        expected = op.reference_gradients(grad, *sample.args, **sample.kwargs)
        assert_gradients_match(actual, expected, sample)


@each_op(DIFFERENTIABLE_OPS)
def test_only_arguments_are_saved(op, dtype, device):
    for sample in op.typical_samples(dtype):
        tracked = op.requiring_grad(sample.to(device))
        output = tracked(op.function)
        saved = output.grad_fn.saved_tensors
        if op.name == "fake_quantize_dynamic":  # And the grid that it returns.
            assert_same_bits(saved[-2:], tracked(qdq.fake_quantize_dynamic)[1:])
            saved = saved[:-2]
        assert {id(tensor) for tensor in saved if tensor is not None} <= set(map(id, tracked.args))


@pytest.mark.parametrize(
    "quantizer",
    [
        lambda x, bound: qdq.quantize_and_dequantize(x, -bound, bound * 127 / 128),
        lambda x, bound: qdq.fake_quantize_affine(x, bound / 128),
    ],
)
def test_double_backward(quantizer, leaf):
    x = leaf([0.5, 3.0])
    (first,) = torch.autograd.grad(quantizer(x, leaf(1.0)).square().sum(), x, create_graph=True)
    assert_same_bits(first, x.new_tensor([1, 0]))
    assert_values(torch.autograd.grad(first.sum(), x)[0], [2, 0])


def test_second_derivative_of_a_scale(leaf):
    x, scale = leaf([0.625]), leaf(0.5)
    codes = torch.full_like(x, 3, dtype=torch.int8)
    for y, slope in (
        (qdq.fake_quantize_affine(x, scale), -0.25),
        (qdq.dequantize_affine(codes, scale), 3),
    ):
        (first,) = torch.autograd.grad(y.square().sum(), scale, create_graph=True)
        assert_values(torch.autograd.grad(first, scale)[0], 2 * slope**2)
