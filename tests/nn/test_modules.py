"""The modules, by themselves."""

import numpy as np
import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import assert_state_is, calibrate, state_of
from support import INF, NAN, assert_same_bits, assert_values
from torch_qdq.nn import FakeQuantize, NumericVerify, QuantizeAndDequantize, Table

each_quantizer = pytest.mark.parametrize("cls", [FakeQuantize, QuantizeAndDequantize])


def test_fake_quantize_covers_its_range(device):
    module = FakeQuantize(2, signed=False).to(device).set_range(-1, 2)
    assert [each.item() for each in module.grid()] == [1, 1]
    x = torch.tensor([-5, 0.4, 0.6, 9], device=device)
    assert_values(module(x), [-1, 0, 1, 2])
    assert_values(module.quantize(x), [0, 1, 2, 3], torch.uint8)


def test_range_takes_in_zero():
    assert_values(FakeQuantize(2).set_range(2, 3)(torch.tensor([0, 1.2])), [0, 1])


def test_widest_range_does_not_overflow():
    assert FakeQuantize().set_range(-3e38, 3e38).scale.item() == pytest.approx(6e38 / 255)


def test_known_grid_from_arrays():
    module = FakeQuantize(axis=0, range_shape=2).set_grid(np.array([0.5, 0.25]), np.array([1, -1]))
    assert_values(module.quantize(torch.ones(2)), [3, 3], torch.int8)


def test_quantize_and_dequantize_is_the_op(device):
    x = torch.randn(3, 50, device=device)
    module = QuantizeAndDequantize(4, axis=0, range_shape=3).to(device).set_range(-1, [1, 2, 3])
    assert_same_bits(module(x), qdq.quantize_and_dequantize(x, -1, [1, 2, 3], num_bits=4, axis=0))
    for learn_range in False, True:
        module = QuantizeAndDequantize(axis=1, block_size=8, per_call=True, learn_range=learn_range)
        assert_same_bits(module.to(device)(x), qdq.quantize_and_dequantize(x, axis=1, block_size=8))


@pytest.mark.parametrize(
    ("options", "group"),
    [
        ({"per_call": True}, np.s_[:]),
        ({"per_call": True, "axis": -2}, np.s_[:, 1]),
        ({"per_call": True, "axis": 1, "block_size": 2}, np.s_[1, 2:, 3]),
        ({"per_token": True}, np.s_[1, 2]),
    ],
)
def test_per_call_range_is_that_of_the_group(options, group, device):
    x = torch.randn(2, 3, 5, device=device)
    x[1, 2, 0], x[0, 1, 1] = INF, NAN
    finite = x[group][x[group].isfinite()].cpu()
    expected = FakeQuantize(4).set_range(finite.min(), finite.max())(x[group].cpu())
    actual = FakeQuantize(4, **options)(x)[group].cpu()
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(), (0,), (0, 4), (4, 0), (3,)])
def test_per_call_takes_zeros_of_any_shape(shape):
    for options in [{"per_call": True}, {"per_token": True}][: 1 + bool(shape)]:
        assert_same_bits(FakeQuantize(**options)(torch.zeros(shape)), torch.zeros(shape))


@each_quantizer
def test_learned_range_has_the_step_size_gradient(cls):
    options = {"symmetric": True} if cls is FakeQuantize else {}
    module = cls(4, learn_range=True, **options).set_range(-4, 3.5)
    x = torch.tensor([0.625, 9.0, NAN], requires_grad=True)
    module(x).backward(torch.ones(3))
    assert module.log_gain.grad.item() == pytest.approx(((0.5 - 0.625) + 3.5) * np.log(64))
    assert_values(x.grad, [1, 0, 0])


@each_quantizer
def test_learned_range_stays_positive(cls):
    module, x = cls(learn_range=True).set_range(-1e-3, 1e-3), torch.ones(100)
    optimizer = torch.optim.Adam(module.parameters(), lr=1.0)
    for _ in range(100):
        optimizer.zero_grad()
        module(x).sum().backward()
        optimizer.step()
    assert 0 < module(x)[0] < 1e-4


@each_quantizer
def test_forward_changes_no_state(cls):
    module = cls().set_range(-1, 1).train()
    state = state_of(module)
    module(torch.randn(10) * 9)
    assert_state_is(module, state)


@each_quantizer
@pytest.mark.parametrize("convert", [nn.Module.bfloat16, lambda m: m.type(torch.float16)])
def test_state_keeps_its_dtypes(cls, convert):
    module = cls(learn_range=True).set_range(-1.2345, 0.7654)
    state = state_of(module)
    assert_state_is(convert(module), state)


@pytest.mark.parametrize(
    "module", [FakeQuantize(), QuantizeAndDequantize(), Table(torch.tanh), NumericVerify()]
)
def test_uncalibrated_says_what_to_call(module):
    with pytest.raises(RuntimeError, match=r"Call torch_qdq.calibrate\(model, batches\)"):
        module(torch.ones(2))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
@pytest.mark.parametrize("layout", ["litert", "tosa"])
@pytest.mark.parametrize("learn_range", [False, True])
def test_table_is_the_deployed_one_with_the_functions_gradient(dtype, layout, learn_range, device):
    x = (torch.randn(1000, device=device) * 3).requires_grad_()
    module = Table(nn.SiLU(inplace=True), dtype, layout=layout, learn_range=learn_range)
    calibrate(module.to(device), x.detach() / 2)
    (s_in, z_in), (s_out, z_out) = module.input_quantizer.grid(), module.output_quantizer.grid()
    entries = qdq.make_table(nn.functional.silu, s_in, z_in, s_out, z_out, dtype, layout=layout)
    assert_same_bits(module.entries(), entries)

    codes = qdq.table(qdq.quantize_affine(x, s_in, z_in, dtype), entries, layout=layout)
    expected = qdq.dequantize_affine(
        codes, s_out / (128 if codes.dtype == torch.int32 else 1), z_out
    )
    y = module(x.clone())
    assert_same_bits(y, expected)
    y.sum().backward()
    assert_same_bits(x.grad, torch.autograd.grad(nn.functional.silu(x).sum(), x)[0])
    assert [bool(each.grad != 0) for each in module.parameters()] == [True] * 2 * learn_range


def test_table_follows_its_ranges():
    module = Table(torch.relu, learn_range=True)
    module.input_quantizer.set_grid(1.0)
    module.output_quantizer.set_grid(1.0)
    assert module.entries()[8] == 8
    module.output_quantizer.log_gain.data.fill_(1 / 6)
    assert module.entries()[8] == 4


def test_numeric_verify_passes_its_input_on_or_raises(device):
    x = torch.linspace(-1, 1, 9, device=device)
    module = calibrate(NumericVerify(tolerance=1).to(device), x)
    assert module(x) is x
    assert module.difference(x * 2).max().item() == pytest.approx(1, abs=0.01)
    with pytest.raises(RuntimeError, match="Mismatch in 4 of 9"):
        module(x * 2)
    with pytest.raises(RuntimeError, match="Mismatch in 8 of 9"):
        module(module.quantizer.quantize(x), -x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: FakeQuantize(1), ValueError, "num_bits must be in 2..16, but got 1"),
        (lambda: FakeQuantize(8.0), TypeError, "num_bits must be an integer"),
        (lambda: FakeQuantize(signed="no"), TypeError, "signed must be True or False"),
        (lambda: FakeQuantize(round_mode="x"), ValueError, "round_mode must be"),
        (lambda: FakeQuantize(axis=0), ValueError, "range_shape must give"),
        (lambda: FakeQuantize(range_shape=3), ValueError, "needs an axis"),
        (lambda: FakeQuantize(axis=0, block_size=2), ValueError, "block_size needs"),
        (lambda: FakeQuantize(axis=0, per_token=True), ValueError, "per_token=True takes no"),
        (
            lambda: FakeQuantize(axis=2, per_call=True)(torch.ones(2)),
            ValueError,
            "axis must be in -1..0.*got 2",
        ),
        (lambda: FakeQuantize(per_call=True)([1.0]), TypeError, "input must be a tensor"),
        (lambda: FakeQuantize(per_call=True).set_range(0, 1), ValueError, "stores no range"),
        (lambda: FakeQuantize().set_range(1, 0), ValueError, "finite and in order"),
        (lambda: FakeQuantize().set_range(0, NAN), ValueError, "finite and in order"),
        (lambda: FakeQuantize().set_range(0, [1, 2]), ValueError, "high must be one value"),
        (lambda: FakeQuantize().set_grid(0), ValueError, "scale must be positive"),
        (lambda: FakeQuantize(4).set_grid(1, 8), ValueError, "zero_point must be in -8..7"),
        (lambda: QuantizeAndDequantize(62), ValueError, "num_bits must be in 1..61"),
        (lambda: Table(nn.Tanh), TypeError, "fn must be a function or a module"),
        (lambda: Table(torch.tanh, torch.int32), TypeError, "dtype must be int8 or int16"),
        (lambda: Table(torch.tanh, layout="x"), ValueError, "layout must be"),
        (lambda: NumericVerify(0.5), TypeError, "quantizer must be a FakeQuantize"),
        (lambda: NumericVerify(tolerance=-1), ValueError, "tolerance must be 0 or more"),
        (lambda: NumericVerify()(torch.ones(1).char()), ValueError, "needs a reference"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
