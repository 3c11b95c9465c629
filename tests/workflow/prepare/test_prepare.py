"""What prepare puts into a model, and what it leaves out."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import torch_qdq as qdq
from models import (
    assert_state_is,
    calibrate,
    perceptron,
    quantized,
    quantized_names,
    report,
    state_of,
)
from support import assert_same_bits, run_python
from torch_qdq.nn import Table


@pytest.mark.parametrize(
    ("target", "codes", "rounding", "weight_rounding"),
    [
        ("onnxruntime", (0, 15), ("HALF_TO_EVEN", False), "HALF_TO_EVEN"),
        ("litert", (-8, 7), ("HALF_TO_EVEN", True), "HALF_AWAY_FROM_ZERO"),
        ("litert-reference", (-8, 7), ("HALF_AWAY_FROM_ZERO", False), "HALF_AWAY_FROM_ZERO"),
    ],
)
def test_layer_computes_what_the_target_does(target, codes, rounding, weight_rounding):
    linear, x = nn.Linear(8, 3), torch.randn(50, 8)
    linear.weight.data[0, :2] = torch.tensor([7, 2.5])  # A tie.
    scale = (x.max() - x.min()) / 15
    zero_point = codes[0] - int((x.min() / scale).round())
    options = dict(
        zip(["quant_min", "quant_max", "round_mode", "reciprocal"], codes + rounding, strict=True)
    )
    weight_scale = linear.weight.abs().amax(1) / 7
    weight = qdq.fake_quantize_affine(
        linear.weight, weight_scale, axis=0, round_mode=weight_rounding
    )
    bias = (linear.bias / (scale * weight_scale)).round() * (scale * weight_scale)
    expected = functional.linear(
        qdq.fake_quantize_affine(x, scale, zero_point, **options), weight, bias
    )

    layer = quantized(linear, x, target=target, weights=4, activations=4)
    assert (layer.input_quantizer.round_mode, layer.input_quantizer.reciprocal) == rounding
    assert_same_bits(layer(x), expected)


@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [
        (nn.Linear(4, 6, bias=False), (2, 3, 4), 0),
        (nn.Conv1d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 5), 0),
        (nn.Conv2d(4, 6, 3, groups=2), (4, 5, 5), 0),
        (nn.Conv3d(4, 6, 2), (2, 4, 3, 3, 3), 0),
        (nn.ConvTranspose1d(4, 6, 3, stride=2, output_padding=1), (2, 4, 5), 1),
        (nn.ConvTranspose2d(4, 6, 3, groups=2), (2, 4, 5, 5), 1),
        (nn.ConvTranspose3d(4, 6, 2, dilation=2), (2, 4, 3, 3, 3), 1),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_each_layer_type(layer, shape, axis, device):
    layer, x = layer.to(device), torch.randn(shape, device=device)
    prepared = quantized(layer, x, weights=16, activations=16, outputs=True, learn_ranges=True)
    assert isinstance(prepared, type(layer))
    assert prepared.weight_quantizer.axis == axis
    assert 0 < (prepared(x) - layer(x)).abs().max() < 2e-3


def test_transposed_convolution_takes_an_output_size():
    x = torch.randn(1, 2, 4)
    layer = quantized(nn.ConvTranspose1d(2, 2, 3, stride=2), x)
    assert layer(x, output_size=[10]).shape == (1, 2, 10)


def test_tiny_weights_do_not_cost_the_bias():
    linear, x = nn.Linear(4, 2), torch.randn(9, 4)
    linear.weight.data[0], linear.weight.data[1] = 0, 1e-12
    torch.testing.assert_close(quantized(linear, x)(x), linear(x))


def test_weight_range_follows_the_weights():
    layer = qdq.prepare(nn.Linear(4, 2, bias=False), activations=None, learn_ranges=True)
    x = torch.randn(3, 4)
    before = layer(x)
    layer.weight.data *= 4
    assert_same_bits(layer(x), before * 4)


def test_blocks_and_tokens_need_no_calibration():
    linear, x = nn.Linear(10, 3), torch.randn(2, 5, 10)
    specs = {
        "weights": qdq.WeightSpec(4, block_size=4),
        "activations": qdq.ActivationSpec(per_token=True),
    }
    layer = qdq.prepare(linear, learn_ranges=True, **specs)
    assert layer.weight_quantizer.log_gain.shape == (3, 3)
    weight, bias = layer.simulated_parameters()
    expected = qdq.quantize_and_dequantize(
        linear.weight, num_bits=4, narrow_range=True, axis=1, block_size=4
    )
    torch.testing.assert_close(weight, expected)
    assert bias is layer.bias
    louder = torch.cat([x, x * 100])
    torch.testing.assert_close(layer(louder)[:2], layer(x))


def test_original_is_untouched_unless_inplace():
    model = perceptron()
    assert quantized_names(qdq.prepare(model)) == ["0", "2"]
    assert quantized_names(model) == []
    weight = model[0].weight
    assert qdq.prepare(model, inplace=True) is model
    assert quantized_names(model) == ["0", "2"]
    assert model[0].weight is weight


def test_ties_and_names_stay_and_a_float_checkpoint_loads():
    def tied():
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
        model[1].weight = model[0].weight
        return model

    prepared, other = qdq.prepare(tied(), learn_ranges=True), tied()
    prepared.load_state_dict(other.state_dict())
    assert prepared[1].weight is prepared[0].weight
    assert_same_bits(prepared[1].weight, other[1].weight)
    with pytest.raises(RuntimeError, match="input quantizer of layer '1' has no range"):
        prepared(torch.arange(3))


def test_model_that_is_built_on_the_meta_device():
    model, x = perceptron(), torch.randn(4, 8)
    with torch.device("meta"):
        prepared = qdq.prepare(perceptron(), learn_ranges=True)
    torch.use_deterministic_algorithms(True)  # Fills new memory with NaN.
    prepared.to_empty(device="cpu")
    torch.use_deterministic_algorithms(False)
    prepared.load_state_dict(model.state_dict())
    assert_state_is(calibrate(prepared, x), state_of(quantized(model, x, learn_ranges=True)))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "reparametrize",
    [
        nn.utils.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
    ],
)
def test_computed_weights(reparametrize):
    layer, x = reparametrize(nn.Linear(8, 8)), torch.randn(4, 8)
    state = state_of(layer)
    prepared = quantized(layer, x).eval()
    assert_state_is(layer, state)
    assert 0 < (prepared(x) - layer.eval()(x)).abs().max() < 0.03
    if nn.utils.parametrize.is_parametrized(layer):
        expected = prepared(x)
        for each in layer, prepared:
            nn.utils.parametrize.remove_parametrizations(each, "weight")
            assert_same_bits(prepared(x), expected)


def test_activation_that_works_in_place_still_does():
    x = torch.randn(9, 8)
    model = quantized(perceptron(lambda: nn.SiLU(inplace=True)), x, tables=True, learn_ranges=True)
    hidden = model[0](x)
    assert model[1](hidden) is hidden
    assert_same_bits(model[2](hidden), model(x))
    model[2](hidden).sum().backward()
    assert all(each.grad is not None for each in model.parameters())


def test_tables_replace_activations_wherever_they_are_held(device):
    shared = nn.Tanh()
    kinds = [shared, nn.Sigmoid(), nn.GELU(), nn.SiLU(), nn.ELU(0.5), shared, nn.ReLU()]
    model, x = nn.Sequential(*kinds, nn.Linear(4, 4)).to(device), torch.randn(99, 4, device=device)
    prepared = quantized(model, x, tables=True, activations=16, overrides={"2": None})
    assert [isinstance(each, Table) for each in prepared] == [1, 1, 0, 1, 1, 1, 0, 0]
    assert prepared[0] is prepared[5]
    assert prepared[0].dtype == torch.int16
    torch.testing.assert_close(prepared(x), model(x), atol=5e-3, rtol=0)


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 3))

    def forward(self, x, gain=1):
        return x @ self.weight * gain


def test_registered_layer_type():
    qdq.register_layer(Projection, lambda *_: "corrected below")
    qdq.prepare(Projection())
    qdq.register_layer(Projection, lambda _, x, w, b, gain=1: x @ w * gain, channel_axis=1)
    layer, x = qdq.prepare(Projection(), weights=2, activations=None), torch.eye(4)
    steps = layer(x=x, gain=3) / layer.weight.abs().amax(0)
    assert set(steps.flatten().round(decimals=4).tolist()) <= {-3, 0, 3}


def test_subclass_with_its_own_forward_is_listed():
    class Doubling(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    with pytest.warns(UserWarning, match="stay in float: '1'"):
        model = qdq.prepare(nn.Sequential(nn.Linear(2, 2), Doubling(2, 2)), activations=None)
    (skipped,) = report(model, torch.ones(1, 2)).skipped
    assert (skipped.name, skipped.reason[:33]) == ("1", "Doubling has a forward of its own")


def test_torchs_encoder_stays_quantized_on_its_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 1).eval()
    batch = {"src": torch.randn(2, 3, 8), "src_key_padding_mask": torch.eye(2, 3).flip(1).bool()}
    with pytest.warns(UserWarning, match="out_proj.*MultiheadAttention reads its weight"):
        prepared = quantized(model, batch, weights=2)
    expected = prepared(**batch)
    with torch.no_grad():
        torch.testing.assert_close(prepared(**batch), expected, atol=0.05, rtol=0)
    names = [each.name for each in report(prepared, batch).skipped]
    assert names == ["layers.0.self_attn", "layers.0.self_attn.out_proj"]


def test_layer_that_its_parent_reads_is_named():
    class Reader(nn.ModuleDict):
        def forward(self, x):
            return functional.linear(self["called"](x), self["read"].weight)

    model = qdq.prepare(
        Reader({"called": nn.Linear(2, 2), "read": nn.Linear(2, 2)}), activations=None
    )
    with pytest.warns(UserWarning, match="saw no data: 'read'"):
        calibrate(model, torch.ones(1, 2))
    assert [each.name for each in report(model, torch.ones(1, 2)).skipped] == ["read"]


def test_transformers_layers():
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=11)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(11, (2, 5))
    prepared = quantized(model, {"input_ids": tokens}, tables=True)
    assert len(quantized_names(prepared)) == 6
    assert prepared.transformer.h[0].mlp.c_fc.weight_quantizer.range_shape == (32,)
    torch.testing.assert_close(prepared(tokens).logits, model(tokens).logits, atol=0.01, rtol=0)


def test_import_leaves_out_optional_and_slow_packages():
    modules = run_python("-c", "import sys, torch_qdq; print(*sys.modules)").stdout.split()
    assert "torch_qdq.preparation" in modules
    assert not {"transformers", "matplotlib", "onnx", "onnxscript", "torch._dynamo"} & set(modules)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "tflite"}, ValueError, "target must be 'onnxruntime', 'litert', "),
        ({"weights": 1}, ValueError, "weights must be in 2..16, but got 1"),
        ({"weights": True}, TypeError, "weights must be an integer"),
        ({"activations": "int8"}, ValueError, "activations must be 'e4m3', "),
        ({"activations": 8.0}, TypeError, "activations must be a bit width"),
        ({"activations": qdq.WeightSpec()}, TypeError, "ActivationSpec or None"),
        ({"tables": "yes"}, TypeError, "tables must be True or False"),
        ({"overrides": ["0"]}, TypeError, "overrides must be a Mapping"),
        ({"overrides": {0: None}}, TypeError, "overrides takes names or patterns"),
        (
            {"overrides": {"22": None}},
            ValueError,
            "'22', which matches no layer. The closest are '2'",
        ),
        ({"overrides": {"1": 4}}, ValueError, "matches no layer"),
        ({"overrides": {"2": {"weight": 4}}}, ValueError, r"in overrides\['2'\] may be weights"),
        ({"overrides": {"2": 99}}, ValueError, r"weights in overrides\['2'\] must be in 2..16"),
        ({"overrides": {"2": 4.0}}, TypeError, "must be None, a bit width, a format or a dict"),
    ],
)
def test_bad_options_change_nothing(options, error, message):
    model = perceptron()
    with pytest.raises(error, match=message):
        qdq.prepare(model, inplace=True, **options)
    assert quantized_names(model) == []


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: "resnet", TypeError, "model must be an nn.Module"),
        (nn.ReLU, ValueError, "no layer that can be quantized"),
        (lambda: nn.LazyLinear(3), ValueError, "run the model once first"),
        (lambda: qdq.prepare(perceptron()), ValueError, "prepared already"),
        (lambda: torch.compile(perceptron()), ValueError, "before wrapping it"),
    ],
)
def test_bad_models(make, error, message):
    with pytest.raises(error, match=message):
        qdq.prepare(make())


def test_embeddings_are_quantized_on_request():
    model = nn.Sequential(nn.Embedding(9, 8, padding_idx=0), nn.Linear(8, 9))
    model[1].weight = model[0].weight
    ids = torch.arange(9)
    assert type(qdq.prepare(model)[0]) is nn.Embedding
    prepared = qdq.prepare(model, weights=4, embeddings=True, outputs=True)
    assert prepared[0].weight is prepared[1].weight
    rows = prepared[0](ids)
    assert torch.equal(rows, prepared[0].integer_parameters()[0].dequantize())
    assert 0 < (rows - model[0](ids)).abs().max() <= rows.abs().max() / 14
    rows.sum().backward()
    assert prepared[0].weight.grad.sum(1).tolist() == [0] + [8] * 8

    model[0].max_norm = 1
    with pytest.warns(UserWarning, match="'0' .it has sparse gradients or a max_norm"):
        qdq.prepare(model, embeddings=True)


def test_dynamic_range_of_the_whole_tensor():
    layer, x = nn.Linear(8, 4), torch.randn(3, 8)
    prepared = qdq.prepare(layer, weights=None, activations=qdq.ActivationSpec(dynamic=True))
    rounded, *_ = qdq.fake_quantize_dynamic(x, quant_min=0, quant_max=255)
    assert torch.equal(prepared(x), layer(rounded))
