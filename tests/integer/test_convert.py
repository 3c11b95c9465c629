"""`convert`'s model as a module. tests/export holds its arithmetic against the runtimes."""

import copy
import io
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_qdq as qdq
from kernel_cases import KERNEL_CASES, kernel_case
from models import (
    Forward,
    Output,
    Residual,
    assert_state_is,
    perceptron,
    quantized_graph,
    state_of,
    with_random_statistics,
)
from support import assert_same_bits
from torch_qdq.targets import TARGETS

RESIZES = "bilinear", "aligned"  # The kernels also round their positions.

each_target = pytest.mark.parametrize("target", [k for k, v in TARGETS.items() if v.arithmetic])


def residual(target="litert", **options):
    x = torch.randn(8, 3, 8, 8)
    return quantized_graph(with_random_statistics(Residual()), x, target=target, **options), x


@pytest.mark.long
@each_target
@pytest.mark.parametrize("name", [each for each in KERNEL_CASES if each not in RESIZES])
def test_kernels_are_within_a_code_of_the_simulation(name, target, device):
    if (name, target) == ("any_function", "litert-micro"):
        pytest.skip("Micro has no lookup")
    quantized, inputs = kernel_case(name, target=target)
    integer, simulated = qdq.convert(quantized), quantized(*inputs).detach()
    expected, tensors = integer(*inputs), integer.tensors(*inputs)
    step = max([0, *(float(each.scale) for each in tensors.values())])
    assert (expected - simulated).abs().max() <= 1.01 * step + 1e-5
    actual = integer.to(device)(*(each.to(device) for each in inputs)).cpu()
    if not integer.float_ops:
        assert_same_bits([actual], [expected])


@each_target
def test_weights_are_integers_and_the_model_is_untouched(target):
    quantized, x = residual(target, learn_ranges=True)
    before = state_of(quantized.train())
    integer = qdq.convert(quantized)
    assert_state_is(quantized, before)
    assert quantized.training
    assert list(integer.parameters()) == []
    assert {each.dtype for each in integer.buffers() if each.dim() > 1} == {torch.int8}
    assert not integer(x.requires_grad_()).requires_grad
    expected = integer(x)
    for tensor in quantized.state_dict().values():
        tensor.zero_()
    assert_same_bits([integer.train()(x)], [expected])


@each_target
def test_converting_on_a_device(target, device):
    quantized, x = residual(target)
    expected = qdq.convert(quantized)(x)
    integer = qdq.convert(quantized.to(device))
    assert_same_bits([integer(x.to(device)).cpu()], [expected])
    assert integer.to("meta")(x.to("meta")).shape == expected.shape


def test_tensors_by_name():
    quantized, x = residual()
    integer = qdq.convert(quantized)
    tensors = integer.tensors(images=x)
    assert list(tensors) == ["stem.input", "stem", "branch", "add", "mean", "head"]
    assert {each.codes.dtype for each in tensors.values()} == {torch.int8}
    assert_same_bits([tensors["head"].dequantize()], [integer(x)])
    assert (tensors["stem.input"].dequantize() - x).abs().max() <= tensors["stem.input"].scale


def test_structure_ties_and_float_state():
    def forward(m, x):
        y = m.step(m.norm(m.step(x)).relu()) + torch.ones(x.size(0), 1)
        return Output(F.dropout(y, 0.5, m.training), m.norm(y))

    model, x = Forward(forward, step=nn.Linear(4, 4), norm=nn.LayerNorm(4)), torch.randn(9, 4)
    quantized = quantized_graph(model.eval(), x, target="litert")
    integer = qdq.convert(quantized)
    assert isinstance(integer(x[:3]), Output)
    torch.testing.assert_close(vars(integer(x)), vars(quantized(x)), atol=0.05, rtol=0)
    assert {"floats.norm.weight", "floats.norm.bias"} <= integer.state_dict().keys()
    assert integer.float_ops == quantized.float_ops != []


def test_a_tensor_that_changes_in_place():
    def forward(m, x):
        y = m.first(x)
        before = m.second(y)
        y[:, 0] = 2
        return before, m.second(y)

    model = Forward(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4))
    x = torch.randn(9, 4)
    integer = qdq.convert(quantized_graph(model, x, target="litert"))
    torch.testing.assert_close(integer(x), model(x), atol=0.05, rtol=0)


@each_target
def test_saving_and_loading(target):
    quantized, x = residual(target)
    integer, file = qdq.convert(quantized), io.BytesIO()
    torch.save(integer, file)
    other = qdq.convert(residual(target)[0])
    assert not other(x).equal(integer(x))
    other.load_state_dict(integer.state_dict())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_bits([m(x) for m in (loaded, other, copy.deepcopy(integer))], [integer(x)] * 3)


def test_state_of_other_codes_is_refused():
    integer = qdq.convert(residual()[0])
    with pytest.raises(RuntimeError, match=r"layers\.stem\.step has codes of another type"):
        integer.load_state_dict(qdq.convert(residual("onnxruntime")[0]).state_dict())


def test_the_callers_settings_play_no_part():
    quantized, x = residual()
    expected = qdq.convert(quantized)(x)
    with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
        integer = qdq.convert(quantized)
        results = [integer(x), integer.half()(x.to(memory_format=torch.channels_last))]
    with torch.backends.mkldnn.flags(enabled=False):
        results.append(integer(x.repeat(4, 1, 1, 1))[:8])
    assert_same_bits(results, [expected] * 3)
    assert integer(x[:0]).shape == (0, 5)


@pytest.mark.usefixtures("fresh_compiler")
def test_compile():
    quantized, x = residual()
    integer = qdq.convert(quantized)
    compiled = torch.compile(integer, fullgraph=True, backend="aot_eager")
    assert_same_bits([compiled(x)], [integer(x)])


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_fixed_point_softmax_in_inductor():
    x = torch.randn(32, 9)
    integer = qdq.convert(quantized_graph(nn.Softmax(1), x, target="litert-reference"))
    assert_same_bits([torch.compile(integer, fullgraph=True, dynamic=True)(x)], [integer(x)])


def test_sums_past_what_float32_holds():
    model = nn.Linear(4096, 2, bias=False)
    nn.init.uniform_(model.weight, 0.9, 1)
    x = torch.rand(64, 4096) / 10 + 0.9
    integer = qdq.convert(quantized_graph(model, x))
    layer, codes = integer.layers.step, integer.tensors(x)["input"]
    sums = (codes.codes.long() - codes.zero_point) @ layer.weight.long().T
    assert sums.min() > 2**24
    assert_same_bits([integer(x)], [sums.float() * (layer.scale * codes.scale)])


def test_bad_models(monkeypatch):
    x = torch.randn(4, 8)
    switched_off = quantized_graph(perceptron(), x)
    switched_off[0].linear.input_quantizer.enabled = False
    dynamic = qdq.prepare_graph(perceptron(), x, activations=qdq.ActivationSpec(per_token=True))
    hooked = quantized_graph(perceptron(), x)
    hooked.register_forward_pre_hook(lambda module, args: args[0] / 255)
    monkeypatch.setitem(TARGETS, "npu", replace(TARGETS["litert"], arithmetic=None))
    for error, message, model in [
        (TypeError, "model must be an nn.Module", "model"),
        (TypeError, "holds a result of prepare_graph", nn.Sequential(dynamic)),
        (ValueError, "layer '0' has no range yet", qdq.prepare_graph(perceptron(), x)),
        (ValueError, "layer '0' is switched off", switched_off),
        (ValueError, "layer '0' is dynamic", dynamic),
        (ValueError, "model has forward hooks of its own", hooked),
        (TypeError, "model must be float32", quantized_graph(perceptron(), x).half()),
        (ValueError, "'npu', whose arithmetic", quantized_graph(perceptron(), x, target="npu")),
    ]:
        with pytest.raises(error, match=message):
            qdq.convert(model)


def test_float_bias_between_two_grids_is_kept():
    model, x = nn.Sequential(*(nn.Conv1d(4, 4, 2) for _ in range(3))), torch.randn(8, 4, 9)
    nn.init.ones_(model[1].bias)
    quantized = quantized_graph(model, x, overrides={"1": {"activations": None}})
    integer = qdq.convert(quantized)
    assert integer.float_ops == [("1", "its bias is in float")]
    torch.testing.assert_close(integer(x), quantized(x), atol=0.02, rtol=0)
