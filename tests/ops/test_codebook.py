"""fake_quantize_codebook at its ties and edges. The generic tests have it at scale."""

import numpy as np
import pytest
import torch

import reference
import torch_qdq as qdq
from op_table import IQ4_NL
from support import INF, NAN, assert_same_bits, assert_values

op = qdq.fake_quantize_codebook


@pytest.fixture
def leaf(device):
    return lambda values: torch.tensor(values, device=device, requires_grad=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [1, 2, 3, 15, 16, 17, 32, 33, 128, 255, 256])
def test_tie_goes_to_the_greater_entry(count, dtype, device):
    codebook = (torch.rand(count, dtype=dtype) + 0.5).cumsum(0) - count / 2
    ties = codebook[:-1] / 2 + codebook[1:] / 2
    x = torch.cat([ties, ties.nextafter(ties - 1), codebook, ties.new_tensor([-INF, INF])])
    expected = torch.cat([codebook[1:], codebook[:-1], codebook, codebook[[0, -1]]])
    shuffled = codebook[torch.randperm(count)].to(device)
    for scale in 1, -4:
        assert_same_bits(op(x.to(device) * scale, shuffled, scale), expected * scale)


@pytest.mark.parametrize("kind", [list, tuple, np.int8, np.float32])
def test_codebook_may_be_a_list_or_an_array(kind, device):
    x = torch.tensor([0.0, -4.5, -4.6, 101, 999, NAN], device=device)
    assert_values(op(x, kind(IQ4_NL), 1), [1, 1, -10, 113, 113, NAN])


@pytest.mark.usefixtures("fresh_compiler")
def test_list_compiles_without_a_graph_break():
    x, compiled = torch.randn(9), torch.compile(op, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(x, IQ4_NL, -0.02), op(x, IQ4_NL, -0.02))


def test_scale_of_zero_gives_zeros_and_passes_the_gradient(leaf):
    x, scale = leaf([0.0, 3, -3, INF, NAN]), leaf([0.0] * 5)
    y = op(x, IQ4_NL, scale, axis=0)
    assert_values(y, [-0.0, 0.0, -0.0, 0.0, NAN])
    y.backward(torch.ones_like(y))
    assert_values(x.grad, [1, 1, 1, 1, 0])
    assert_values(scale.grad, [0, 113, -127, 113, 0])


def test_largest_entries_do_not_overflow(leaf):
    top = torch.finfo().max
    x = leaf([-INF, 0, top * 0.7, top * 0.8, INF])
    y = op(x, [-top, top / 2, top], 1)
    assert_values(y, [-top, top / 2, top / 2, top, top])
    y.backward(torch.ones_like(y))
    assert_values(x.grad, [0, 1, 1, 1, 0])


def test_zeros_of_both_signs_keep_their_order(device):
    x = torch.tensor([-0.1, 0.1], device=device)
    assert_values(op(x, [1, -0.0, 0.0], 1), [-0.0, 0.0])
    assert_values(op(x, [0.0, 1, -0.0], 1), [0.0, -0.0])


@pytest.mark.parametrize("codebook", [[-2, 0, 1], [1, -2, 1, 0, -2]])
def test_gradient_passes_up_to_half_a_gap_past_the_ends(codebook, leaf):
    x = leaf([6.001, 6, -3, -3.001, NAN])
    op(x, codebook, -2).backward(torch.ones_like(x))
    assert_values(x.grad, [0, 1, 1, 0, 0])


def test_gradients_of_scale_and_codebook(leaf):
    x, codebook = leaf([-0.625, -9, 9, 0.25, NAN]), leaf([1.0, -2, 0, 0.25])
    scale = leaf([-0.5] * 5)
    op(x, codebook, scale, axis=0).backward(x.new_tensor([1, 2, 4, 8, INF]))
    assert_values(scale.grad, [1 - 1.25, 2 * 1, 4 * -2, 8 * 0.5, 0])
    assert_values(codebook.grad, [-0.5 * 3, -0.5 * 4, -0.5 * 8, 0])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_codebook_gradient_is_the_true_one(device):
    x, scale = (torch.randn(shape, device=device).double() for shape in [(4, 9), (4, 3)])
    codebook = torch.randn(20, device=device).double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda entries: op(x, entries, scale, axis=1, block_size=4),
        codebook,
        nondet_tol=1e-12,
        check_forward_ad=True,
    )


def test_even_table_is_the_affine_op_away_from_ties():
    x, scale, grad = torch.randn(8, 64), torch.rand(8, 2) / 4 + 0.1, torch.randn(8, 64)
    blocks = {"axis": 1, "block_size": 32}
    codes = {"quant_min": -8, "quant_max": 7}
    assert op(x, range(-8, 8), scale, **blocks).equal(
        qdq.fake_quantize_affine(x, scale, **codes, **blocks)
    )
    ours = op(x.requires_grad_(), range(-8, 8), scale.requires_grad_(), **blocks)
    torch.testing.assert_close(
        torch.autograd.grad(ours, (x, scale), grad),
        reference.fake_quantize_affine_gradients(grad, x.detach(), scale, **codes, **blocks),
        check_dtype=False,
    )
