"""`prepare_graph` for a target that has no float ops."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_qdq as qdq
from micro_cases import FORMS, form_case
from models import Forward, perceptron, quantized_graph, report, switched_off
from support import assert_same_bits

slow = pytest.mark.slow


def prepared(model, inputs, **options):
    return qdq.prepare_graph(model, inputs, target="litert-micro", **options)


def calibrated(model, inputs, **options):
    return quantized_graph(model, inputs, target="litert-micro", **options)


@slow
@pytest.mark.parametrize("name", FORMS)
def test_the_rewritten_graph_computes_the_same(name):
    model, inputs = form_case(name)
    torch.testing.assert_close(
        switched_off(prepared(model, inputs))(*inputs), model(*inputs), atol=2e-5, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: F.elu(x).cumsum(1), r"'elu' \(aten.elu\): .*\n  'cumsum' \(aten.cumsum\)"),
        (lambda m, x: x * (x > x.flip(1)), r"'gt' \(aten.gt\)"),
        (lambda m, x: x.gather(1, x.argmax(1, True)), "'gather' .*: its indices depend on"),
        (lambda m, x: (x.relu(), x.tanh()), "returns an input as it came"),
        (lambda m, x: (x.tanh(), x.argmax(1)), "'argmax' "),
        (lambda m, x: F.pad(x.tanh(), (1, 1), value=-1e3), "'pad' "),
        (lambda m, x: x.div(x.square().mean(1, True).sqrt(), rounding_mode="floor"), "'div' "),
        (lambda m, x: x.tanh().masked_fill(torch.ones(8) > 0, -1e4).tanh().softmax(1), "masked"),
    ],
)
def test_ops_that_need_floats_are_refused_by_name(function, message):
    with pytest.raises(ValueError, match=f"(?s)'litert-micro' cannot run in integers.*{message}"):
        prepared(Forward(function), torch.randn(2, 8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": None}, "'0' .*activations must be integers with static ranges"),
        ({"activations": qdq.ActivationSpec(per_token=True)}, "static ranges"),
        ({"weights": qdq.WeightSpec(4, block_size=4)}, "without blocks"),
        ({"overrides": {"2": {"weights": None}}}, "integers:\n  '2' .*weights must be integers"),
        ({"overrides": {"2": None}}, "integers:\n  '2' "),
    ],
)
def test_settings_that_need_floats_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        prepared(perceptron(), torch.randn(2, 8), **options)


def test_the_rows_of_a_softmax_have_a_fixed_length():
    model, x = nn.Softmax(0), torch.randn(300, 2)
    x[0] += 30
    assert not qdq.convert(calibrated(model, x))(x)[1:].any()
    with pytest.raises(ValueError, match="rows need a fixed length"):
        prepared(model, x, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


@pytest.mark.parametrize("function", [nn.GELU(), pytest.param(nn.SiLU(), marks=slow)])
def test_the_simulation_rounds_a_gate_as_the_file_does(function):
    x = torch.linspace(-6, 0.5, 1000)[None]
    quantized = calibrated(function, x)
    tensors = qdq.convert(quantized).tensors(x)
    output, plain = tensors[""], function(tensors["input"].dequantize())
    assert (quantized(x) - output.dequantize()).abs().max() <= 1.01 * output.scale
    assert (plain - output.dequantize()).abs().max() > 2 * output.scale
    (gradient,) = torch.autograd.grad(quantized(x.requires_grad_()).sum(), x)
    assert gradient[0, 900] > 0.1


@pytest.mark.long
def test_what_gets_16_bits():
    model, x = form_case("pre_norm")[0], torch.randn(2, 65, 16)
    for overrides, softmax in ({}, torch.int16), ({"self_attn.softmax": 8}, torch.int8):
        tensors = qdq.convert(calibrated(model, x, overrides=overrides)).tensors(x)
        names = "add", "self_attn.softmax", "linear1.input", "linear2"
        dtypes = [tensors[name].codes.dtype for name in names]
        assert dtypes == [torch.int16, softmax, torch.int8, torch.int8]


@slow
def test_choose_precision_keeps_the_widths_of_activations():
    model, x = form_case("pre_norm")[0], torch.randn(2, 65, 16)
    first = calibrated(model, x, overrides={"self_attn.softmax": 8, "linear2": 16})
    overrides = qdq.choose_precision(first, [x], max_damage=1, progress=False)
    widths = [
        [each.codes.dtype for each in qdq.convert(quantized).tensors(x).values()]
        for quantized in (first, calibrated(model, x, overrides=overrides))
    ]
    assert widths[0] == widths[1]


@slow
def test_a_masked_model_is_refined_and_trained():
    model, (x,) = form_case("multihead")
    quantized = qdq.refine(calibrated(model, x, learn_ranges=True), [x], progress=False)
    assert 0 < report(quantized, x).damage < 1e-3
    quantized.train()(x)[0].square().sum().backward()
    gradients = [each.grad for each in quantized.parameters() if each.grad is not None]
    assert gradients
    assert all(each.isfinite().all() for each in gradients)


def test_boxes_and_scores_in_one_output_get_16_bits():
    def forward(m, x):
        return torch.cat([m.boxes(x).sigmoid() * 320, m.scores(x).sigmoid()], 1)

    model, x = Forward(forward, boxes=nn.Linear(8, 4), scores=nn.Linear(8, 1)), torch.randn(64, 8)
    assert (qdq.convert(calibrated(model, x))(x) - model(x))[:, 4].abs().max() < 0.02


@slow
def test_a_recurrent_layer_has_as_many_quantizers_at_any_length_and_trains():
    model = nn.LSTM(4, 6, 2, batch_first=True, dropout=0.5)
    short, long = (calibrated(model, torch.randn(8, n, 4), learn_ranges=True) for n in (3, 6))
    assert short.state_dict().keys() == long.state_dict().keys()
    x = torch.randn(8, 6, 4)
    assert not long.train()(x)[0].equal(long(x)[0])
    long(x)[0].square().sum().backward()
    assert all(long.get_parameter(name).grad.any() for name, _ in model.named_parameters())
    assert report(long, x).skipped == []


@slow
@pytest.mark.usefixtures("fresh_compiler")
def test_saving_loading_and_compiling():
    (model, (x,)), file = form_case("pre_norm"), io.BytesIO()
    quantized = calibrated(model, x)
    integer, other = qdq.convert(quantized), qdq.convert(calibrated(model, 3 * x))
    other.load_state_dict(integer.state_dict())
    torch.save([quantized, integer], file)
    simulated, loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    compiled = [torch.compile(m, fullgraph=True, backend="aot_eager") for m in (integer, quantized)]
    copies = other, loaded, copy.deepcopy(integer), compiled[0]
    assert_same_bits([each(x) for each in copies], [integer(x)] * 4)
    assert_same_bits([simulated(x), compiled[1](x)], [quantized(x)] * 2)


@pytest.mark.filterwarnings("error:These layers saw only zeros")
@pytest.mark.parametrize("cell", [pytest.param(nn.LSTMCell, marks=slow), nn.GRUCell])
def test_a_state_that_starts_at_zero_is_no_cause_for_a_warning(cell):
    calibrated(cell(4, 4), torch.randn(8, 4))


@pytest.mark.filterwarnings("error:These layers saw only zeros")
def test_the_bias_of_a_fresh_norm_can_learn():
    x = torch.randn(8, 4, 6)
    quantized = calibrated(nn.GroupNorm(2, 4), x)
    before = quantized(x)
    nn.init.constant_(quantized.bias, 0.25)
    assert (quantized(x) - before).median().item() == pytest.approx(0.25, abs=0.03)
