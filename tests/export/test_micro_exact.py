"""LiteRT Micro's interpreter gives the bits that `convert` does, and those are close to float."""

import copy

import pytest
import torch
from torch import nn

import ethos_u
import mlperf_tiny
import torch_qdq as qdq
from kernel_cases import KERNEL_CASES, kernel_case
from litert_support import model_in, tensor_types
from micro_cases import FORMS, form_case
from micro_support import assert_exact_in_micro, builtins_in, error_of, for_micro, run_in_micro
from models import Forward, Residual, calibrate, switched_off, with_random_statistics
from networks import NETWORKS
from random_graphs import random_graph

slow = pytest.mark.slow
each_width = pytest.mark.parametrize("bits", [8, pytest.param(16, marks=slow)])
ONLY_INT8 = "embedding", "bilinear", "aligned"


def some_of(names, *always):
    return [pytest.param(each, marks=[slow] * (each not in always)) for each in names]


@each_width
@pytest.mark.parametrize(
    "name", some_of([k for k in KERNEL_CASES if k != "any_function"], "linear")
)
def test_kernels(name, bits, tflite):
    if bits == 16 and name in ONLY_INT8:
        with pytest.raises(ValueError, match="it has no int16 kernel"):
            kernel_case(name, target="litert-micro", activations=bits)
        return
    quantized, inputs = kernel_case(name, target="litert-micro", activations=bits)
    assert_exact_in_micro(quantized, tflite, *inputs)


@pytest.mark.long
@each_width
@pytest.mark.parametrize("name", some_of(FORMS, "pre_norm", "causal", "streaming", "camera"))
def test_forms(name, bits, tflite):
    model, inputs = form_case(name)
    quantized = for_micro(model, inputs, activations=bits)
    outputs = assert_exact_in_micro(quantized, tflite, *inputs)(*inputs)
    assert error_of(outputs, model(*inputs)) < (0.03 if bits == 8 else 0.01)
    assert error_of(outputs, quantized(*inputs)) < (0.015 if bits == 8 else 0.005)


@slow
@pytest.mark.parametrize("name", [*NETWORKS, *mlperf_tiny.NETWORKS])
def test_networks(name, tflite):
    pytest.importorskip("ethosu", reason="needs ethos-u-vela")
    if name in NETWORKS:
        model, shape = NETWORKS[name]()
        x = torch.randn(16, *shape)
    else:
        model, x = mlperf_tiny.with_samples(name, 16)
    quantized = qdq.refine(for_micro(model, x), [x], progress=False)
    integer = assert_exact_in_micro(quantized, tflite, x[:4] * 1.1)
    # With random weights, its 27 layers magnify any rounding.
    assert error_of(integer(x), model(x)) < (0.5 if name == "visual wake words" else 0.15)
    qdq.export_litert(integer, x[:1], tflite, integer_io=True, verify=False)
    assert "FLOAT32" not in tensor_types(tflite)
    assert ethos_u.compiled(tflite).on_cpu == 0


@slow
@pytest.mark.parametrize(
    "name",
    ["pre_norm", "causal", "gru", "channels", "camera", "microphone", "long_stride", "shuffled"],
)
def test_forms_go_to_the_npu_whole(name, tflite):
    pytest.importorskip("ethosu", reason="needs ethos-u-vela")
    model, (x,) = form_case(name)
    qdq.export_litert(for_micro(model, x), x[:1], tflite, integer_io=True, verify=False)
    assert ethos_u.compiled(tflite).on_cpu == 0


@slow
@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed >= 80)) for seed in range(300)],
)
def test_random_graphs(seed, tflite):
    """A graph is refused when it is prepared, or never."""
    model, inputs = random_graph(seed)
    try:
        prepared = qdq.prepare_graph(model, inputs(1 + seed % 3), target="litert-micro")
    except ValueError as error:
        if "cannot run in integers" not in str(error):
            raise
        pytest.skip("it has an op that Micro lacks")
    quantized, x = calibrate(prepared, inputs(16)), inputs(24)
    assert error_of(switched_off(copy.deepcopy(quantized))(*x), model(*x)) < 1e-4
    assert error_of(assert_exact_in_micro(quantized, tflite, *x)(*x), quantized(*x)) < 0.08


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {"weights": 4, "overrides": {"0.branch": 16, "1": 12}},
        pytest.param({"weights": 3, "activations": 4, "learn_ranges": True}, marks=slow),
        pytest.param({"weights": qdq.WeightSpec(per_channel=False)}, marks=slow),
        pytest.param({"activations": qdq.ActivationSpec(symmetric=True)}, marks=slow),
    ],
    ids=["mixed", "narrow", "per_tensor", "symmetric"],
)
def test_widths(options, tflite):
    layers = Residual(), nn.SiLU(), nn.Linear(5, 3), nn.Tanh(), nn.Softmax(1)
    model, x = with_random_statistics(nn.Sequential(*layers)), torch.randn(32, 3, 8, 8)
    quantized = for_micro(model, x, **options)
    integer = assert_exact_in_micro(quantized, tflite, x)
    step = float(integer.tensors(x)["4"].scale)
    assert (integer(x) - quantized(x)).abs().max() <= max(1.01 * step, 0.01)
    assert "INT4" not in tensor_types(tflite)


@pytest.mark.parametrize(
    "function",
    [
        nn.Identity(),
        *(pytest.param(f, marks=slow) for f in (nn.SiLU(), nn.Hardswish(), nn.LayerNorm(4))),
    ],
)
def test_a_tensor_that_is_always_zero(function, tflite):
    """It has the least scale there is, which other targets leave to a float op."""
    model = Forward(lambda m, x: m.second(m.f(m.first(x).relu()) + x), f=function)
    model.first, model.second = nn.Linear(4, 4), nn.Linear(4, 4)
    nn.init.constant_(model.first.bias, -50)
    x = torch.randn(32, 4)
    integer = assert_exact_in_micro(for_micro(model, x), tflite, x)
    torch.testing.assert_close(integer(x), model(x), atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("gain", "size"), [(1, 192), *(pytest.param(*c, marks=slow) for c in [(1e-3, 8), (1e4, 1024)])]
)
def test_a_norm_of_rows_that_differ_in_size(gain, size, tflite):
    x = torch.randn(64, size) * torch.logspace(0, -2.5, 64)[:, None] * gain
    x[::4, 0] *= 20
    x[1] = x[1, 0]
    quantized = for_micro(nn.LayerNorm(size), x / 20, activations=16)
    x = x.clamp(-x.max() / 20, x.max() / 20)
    integer = assert_exact_in_micro(quantized, tflite, x)
    assert (integer(x) - quantized(x)).square().mean(1).sqrt().max() < 0.04


@slow
@pytest.mark.parametrize("bits", [8, 16])
def test_results_far_past_their_range_saturate(bits, tflite):
    """The kernels would wrap around."""
    model = Forward(lambda m, a, b: (a * b, m.linear(a + b)), linear=nn.Linear(64, 1, bias=False))
    nn.init.ones_(model.linear.weight)
    a = torch.randn(8, 32)
    a = torch.cat([a, -a], 1)
    quantized = for_micro(model, (a.relu(), 1e-5 - (-a).relu()), activations=bits)
    assert_exact_in_micro(quantized, tflite, a.abs(), -a.abs() / 2)


@slow
def test_argmax_of_16_bits(tflite):
    model = Forward(
        lambda m, x: (y := m.linear(x).softmax(-1), y.argmax(-1)), linear=nn.Linear(8, 99)
    )
    x = torch.randn(64, 8)
    assert_exact_in_micro(for_micro(model, x), tflite, x)


@slow
@pytest.mark.parametrize("bits", [8, 16])
def test_a_mask_and_a_softmax_on_huge_scores(bits, tflite):
    mask, x = nn.Buffer(torch.ones(8, 8).triu(1) * -1e30), torch.randn(16, 8, 8) * 1e5
    model = Forward(lambda m, x: ((x + m.mask).softmax(-1), x.softmax(1)), mask=mask)
    quantized = for_micro(model, x, activations=bits)
    outputs = assert_exact_in_micro(quantized, tflite, x)(x)
    assert outputs[0].triu(1).max() <= 2 / 2**15  # The least that the int16 kernel gives.
    torch.testing.assert_close(outputs, quantized(x), atol=0.01, rtol=0)


@slow
@pytest.mark.parametrize(("length", "dim"), [(1024, -1), (256, 1)])
def test_a_long_softmax_has_no_floor(length, dim, tflite):
    """Micro's kernel would give the masked values of the first row 6% in all."""
    mask = nn.Buffer(torch.full((8, length), -torch.inf).triu(1))
    model = Forward(lambda m, x: (x + m.mask).softmax(-1), mask=mask)
    x = torch.randn(4, 8, length)
    if dim == 1:
        model, x = nn.Softmax(1), (x + 20 * torch.eye(8, length)).mT * torch.rand(4, 1, 1)
    quantized = for_micro(model, x)
    shares = assert_exact_in_micro(quantized, tflite, x)(x)
    assert not shares[model(x) == 0].any()
    torch.testing.assert_close(shares, quantized(x), atol=0.002, rtol=0)
    pytest.importorskip("ethosu", reason="needs ethos-u-vela")
    qdq.export_litert(quantized, x[:1], tflite, integer_io=True, verify=False)
    assert ethos_u.compiled(tflite).on_cpu == 0


def test_an_empty_output_is_refused(tflite):
    model, x = Forward(lambda m, x: (y := x.tanh(), y[:, :0])), torch.randn(2, 4)
    with pytest.raises(ValueError, match="empty output, 'output_1'"):
        qdq.export_litert(for_micro(model, x), x, tflite, verify=False)


@slow
def test_a_state_goes_out_on_the_grid_that_it_came_in_on(tflite):
    model, inputs = form_case("streaming")
    qdq.export_litert(for_micro(model, inputs), inputs, tflite, integer_io=True)
    graph = model_in(tflite).subgraphs[0]
    given, returned = (
        [(graph.tensors[at].type, *graph.tensors[at].quantization.scale) for at in ends[1:]]
        for ends in (graph.inputs, graph.outputs)
    )
    assert given == returned


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["mobilenetv3_small_100.lamb_in1k", "deit_tiny_patch16_224.fb_in1k"]
)
def test_pretrained_networks(name, tflite):
    timm = pytest.importorskip("timm", reason="needs timm")
    x = nn.functional.interpolate(torch.randn(10, 3, 28, 28), 224, mode="bicubic")
    quantized = for_micro(timm.create_model(name, pretrained=True), x[:8])
    assert_exact_in_micro(qdq.refine(quantized, [x[:8]], progress=False), tflite, x[8:])


def test_the_result_has_the_operators_and_the_arena(tflite):
    model = Forward(lambda m, x: m.body(x).argmax(1), body=with_random_statistics(Residual()))
    x = torch.randn(1, 3, 32, 32)
    quantized = for_micro(model, x)
    result = qdq.export_litert(quantized, x, tflite, integer_io=True)
    assert (result.equal, result.total) == (1, 1)
    assert result.operators == tuple(sorted(set(builtins_in(tflite))))
    assert f"Arena: {result.arena_bytes} bytes" in str(result)
    codes = qdq.convert(quantized).tensors(x)["body.stem.input"].codes
    assert run_in_micro(tflite, codes, arena_bytes=result.arena_bytes) == [quantized(x)]
    with pytest.raises(RuntimeError, match="failed to allocate"):
        run_in_micro(tflite, codes, arena_bytes=result.arena_bytes * 9 // 10)


@slow
def test_the_steps_of_a_cell_share_its_weights(tflite):
    x = torch.randn(1, 6, 8)
    qdq.export_litert(for_micro(nn.GRU(8, 64, batch_first=True), x), x, tflite)
    sizes = [len(each.data) for each in model_in(tflite).buffers if each.data is not None]
    assert sizes.count(3 * 64 * 64) == 1
