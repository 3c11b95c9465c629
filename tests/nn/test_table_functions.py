"""The functions that a Table takes, and the gradients that it gives them."""

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import (
    calibrate,
)
from torch_qdq.nn import Table


class Snake(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.frequency = nn.Parameter(torch.rand(shape) + 0.5)

    def forward(self, x):
        return x + (self.frequency * x).sin().square() / self.frequency


@pytest.mark.parametrize("fn", [Snake(1), nn.PReLU()], ids=["snake", "prelu"])
@pytest.mark.parametrize("learn_range", [False, True])
@pytest.mark.parametrize("input_needs_grad", [False, True])
@pytest.mark.parametrize("is_closure", [False, True])
def test_parameters_get_the_functions_gradient(fn, learn_range, input_needs_grad, is_closure):
    x = torch.randn(500).requires_grad_(input_needs_grad)
    given = (lambda v: fn(v.float())) if is_closure else fn
    module = calibrate(Table(given, learn_range=learn_range), x.detach())
    torch.testing.assert_close(module(x), fn(x), atol=0.05, rtol=0)
    found, wanted = (torch.autograd.grad(f(x).sum(), [*fn.parameters()]) for f in (module, fn))
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-5)


def test_gradient_survives_vmap_and_forward_mode():
    x = torch.randn(3, 5)
    module, slope = calibrate(Table(torch.tanh), x), 1 - x.tanh().square()
    torch.testing.assert_close(torch.func.grad(lambda x: torch.vmap(module)(x).sum())(x), slope)
    torch.testing.assert_close(torch.func.jvp(module, (x,), (torch.ones_like(x),))[1], slope)


@pytest.mark.parametrize(
    "fn", [Snake(256), Snake(1, 256, 1), nn.PReLU(256), nn.Softmax(-1)], ids=str
)
def test_function_that_is_not_elementwise_is_refused(fn):
    with pytest.raises(ValueError, match=r"fn must .* cannot differ by channel"):
        Table(fn)
    with pytest.raises(ValueError, match="fn must"):
        calibrate(Table(lambda x: fn(x)), torch.randn(2, 256, 256))


@pytest.mark.parametrize("channels", [256, 512])
def test_make_table_refuses_a_function_that_differs_by_channel(channels):
    with pytest.raises(ValueError, match="cannot differ by channel"):
        qdq.make_table(Snake(channels), 0.1, 0, 0.1, 0)


@pytest.mark.parametrize("fn", [Snake(256), nn.Softmax(-1)], ids=str)
def test_table_that_was_never_calibrated_refuses_it_too(fn):
    module = Table(lambda x: fn(x))
    for each in module.input_quantizer, module.output_quantizer:
        each.set_grid(0.1)
    with pytest.raises(ValueError, match="cannot differ by channel"):
        module(torch.ones(256))
