"""The modules in exported programs and in TorchScript traces."""

import io

import pytest
import torch
from torch import nn

from models import (
    calibrate,
    perceptron,
    quantized,
)
from support import assert_same_bits
from torch_qdq.nn import FakeQuantize, NumericVerify, QuantizeAndDequantize


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("learn_range", [False, True])
def test_lone_numeric_verify_is_saved_and_loaded_and_still_checks(learn_range):
    x = torch.randn(4, 8)
    module = calibrate(NumericVerify(FakeQuantize(learn_range=learn_range)), x)
    torch.export.save(torch.export.export(module, (x,)), file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_same_bits(loaded(x), x)
    with pytest.raises(RuntimeError, match="Mismatch"):
        loaded(x * 9)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize("activations", [8, 16])
def test_jit_trace_passes_its_check_and_is_saved(learn, activations):
    x = torch.randn(4, 8)
    model = nn.Sequential(QuantizeAndDequantize(learn_range=learn), perceptron(nn.Tanh))
    model = quantized(model, x, tables=True, learn_ranges=learn, activations=activations)
    torch.jit.save(torch.jit.trace(model, x), file := io.BytesIO())
    loaded, other = torch.jit.load(io.BytesIO(file.getvalue())), torch.randn(9, 8)
    assert_same_bits(loaded(other), model(other))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_script_is_refused():
    with pytest.raises(Exception, match="try blocks aren't supported"):
        torch.jit.script(FakeQuantize().set_range(-1, 1))
