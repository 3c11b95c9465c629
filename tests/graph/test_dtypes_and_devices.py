"""After `to()`, a graph computes in the dtypes and on the device that the float model would."""

import copy

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import Forward, quantized_graph, switched_off
from torch_qdq.graph.folding import folded
from torch_qdq.integer import freeze

UPCASTS = {
    "to": lambda x: x.to(torch.float32),
    "float": lambda x: x.float(),
    "at_least": lambda x: x.to(torch.promote_types(x.dtype, torch.float32)),
}


def with_layers(function):
    return Forward(function, first=nn.Linear(8, 8), last=nn.Linear(8, 8)).eval()


def normalized(x, upcast=UPCASTS["to"]):
    wide = upcast(x)
    return (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("upcast", UPCASTS)
def test_written_float32_stays_in_half(upcast, training):
    model = with_layers(lambda m, x: m.last(normalized(m.first(x), UPCASTS[upcast])))
    x = torch.randn(16, 8) * 1000
    actual = quantized_graph(model, x).train(training).half()(x.half())
    assert actual.dtype == torch.float16
    assert (actual - model(x)).norm() < 0.03 * model(x).norm()


def in_region(m, x):
    y = m.first(x)
    with torch.autocast(x.device.type, enabled=False):
        steps = torch.arange(8, device=x.device).float() @ torch.eye(8, device=x.device)
        y = (y.float() + steps).to(x.dtype)
    return m.last(y), steps


def in_branch(m, x):
    def branch(y):
        return y + torch.ones(8, dtype=y.dtype, device=y.device)

    return (m.last(torch.cond(x.sum() > 0, branch, torch.cos, (m.first(x),))),)


def cast_if_needed(m, x):
    y = m.first(x)
    y = y * y.to(torch.float32).pow(2).mean(-1, keepdim=True).rsqrt()
    if y.dtype != m.last.weight.dtype:
        y = y.to(m.last.weight.dtype)
    return (m.last(y),)


def of_many_dtypes(m, x):
    y = m.first(x)
    wide = y.float()  # The input of a cast keeps its own dtype for those who read it later.
    zeros = torch.zeros(8, dtype=y.dtype), torch.zeros(8, dtype=torch.float32)
    results = m.last(y + wide.type_as(y)), y, wide, y.softmax(-1, dtype=torch.float32), *zeros
    return (*results, y.float(), wide.to(y.dtype)) if m.training else results


@pytest.mark.parametrize(
    ("traced", "dtype"),
    [(torch.float32, torch.half), (torch.float32, torch.double), (torch.bfloat16, torch.float32)],
)
@pytest.mark.parametrize("function", [of_many_dtypes, cast_if_needed, in_region, in_branch])
def test_dtypes_are_those_of_the_float_model(function, traced, dtype):
    model, x = with_layers(function).to(traced), torch.rand(4, 8)
    quantized = switched_off(qdq.prepare_graph(model, x.to(traced))).to(dtype)
    for training in False, True:
        expected = model.to(dtype).train(training)(x.to(dtype))
        torch.testing.assert_close(quantized.train(training)(x.to(dtype)), expected)


def test_model_that_runs_in_one_dtype_only(capfd):
    model, x = with_layers(lambda m, x: m.last(m.first(x.float()))), torch.randn(4, 8)
    assert torch.equal(switched_off(qdq.prepare_graph(model, x))(x), model(x))
    assert capfd.readouterr().err == ""


def test_region_without_autocast_follows_the_device(fresh_compiler):
    x = torch.randn(4, 8)
    quantized = quantized_graph(with_layers(in_region), x)
    with torch.autocast("cpu"):
        assert quantized(x)[1].dtype == torch.float32
    compiled = torch.compile(quantized, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), quantized(x))
    torch.testing.assert_close(qdq.convert(quantized)(x), quantized(x), atol=0.1, rtol=0)
    assert all(each.is_meta for each in quantized.to("meta")(x.to("meta")))


def test_number_on_the_cpu_is_folded_on_any_device():
    weight, half = torch.empty(4, 8, device="meta"), torch.tensor(0.5)
    assert all(each.is_meta for each in folded(weight, None, half, half, None))


def test_convert_takes_no_device_from_a_constant(monkeypatch):
    model, x = with_layers(lambda m, x: m.first(x) * torch.tensor(0.5)), torch.randn(4, 8)
    on_cpu = quantized_graph(model, x)
    elsewhere = copy.deepcopy(on_cpu)
    elsewhere.first.to("meta"), elsewhere.last.to("meta")
    monkeypatch.setattr(freeze, "float32_copy_on_cpu", lambda _: on_cpu)  # Meta has no data.
    assert all(each.is_meta for each in qdq.convert(elsewhere).buffers())
