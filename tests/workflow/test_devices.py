"""The whole workflow, once, on a GPU or on the stand-in device. The CPU gives the answers."""

import copy

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import with_random_statistics
from refinable import LanguageModel, correlated, tokens
from support import assert_same_bits, to_device

BLOCKS = qdq.WeightSpec(4, block_size=16, full_range=True)
SPECS = {
    "int8": {},
    "4 bits": {"weights": 4},
    "learned": {"learn_ranges": True},
    "blocks": {"weights": BLOCKS, "activations": qdq.ActivationSpec(8, block_size=16)},
    "tokens": {"activations": qdq.ActivationSpec(per_token=True)},
    "codebook": {"weights": qdq.WeightSpec(format="iq4_nl"), "activations": None},
    "fp8": {"weights": "e4m3", "activations": "e4m3"},
    "mxfp4": {"weights": "mxfp4", "activations": "mxfp4"},
    "nvfp4": {"weights": "nvfp4", "activations": "nvfp4"},
}


@pytest.fixture(autouse=True)
def _needs_a_device(device):
    if device.type == "cpu":
        pytest.skip("needs a GPU, or --stand-in")


def assert_is_on(device, *tensors):
    assert {each.device.type for each in tensors} == {device.type}


def assert_follows_the_cpu(model, device, *inputs):
    """A GPU sums in another order, which moves a few codes."""
    with torch.no_grad():
        actual = model(*to_device(inputs, device))
        expected = copy.deepcopy(model).cpu()(*inputs)
    assert_is_on(device, actual)
    assert (actual.cpu() - expected).norm() <= 0.02 * expected.norm()


def network():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 8, 3, groups=8)]
    layers += [nn.PReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    return with_random_statistics(nn.Sequential(*layers, nn.Linear(32, 5), nn.Softmax(1))).eval()


def test_the_readme(device, tmp_path):
    pytest.importorskip("onnxruntime")
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10)).to(device)
    *batches, test = (torch.randn(512, 16) @ torch.randn(16, 16)).to(device).split(64)
    quantized = qdq.calibrate(qdq.prepare_graph(model, test, weights=4, activations=8), batches)
    before = qdq.report(quantized, [test]).damage
    assert qdq.report(qdq.refine(quantized, batches), [test]).damage < before / 1.5
    assert "outputs differ by at most" in str(qdq.export_onnx(quantized, test, tmp_path / "m.onnx"))
    assert_is_on(device, *quantized.state_dict().values())


@pytest.mark.parametrize("spec", SPECS)
def test_layers_are_calibrated_refined_saved_and_packed(device, spec):
    model, batches = LanguageModel().to(device), [tokens(32).to(device) for _ in range(4)]
    quantized = qdq.calibrate(qdq.prepare(model, **SPECS[spec]), batches)
    before = qdq.report(quantized, batches).damage
    assert 0 < qdq.report(qdq.refine(quantized, batches), batches).damage < before
    assert_follows_the_cpu(quantized, device, tokens(8))

    loaded = qdq.prepare(model, **SPECS[spec])
    loaded.load_state_dict(to_device(quantized.state_dict(), "cpu"))
    assert_same_bits(loaded(batches[0]), quantized(batches[0]))
    if spec not in ("fp8", "mxfp4", "nvfp4"):
        assert_follows_the_cpu(qdq.convert(quantized), device, tokens(8))


@pytest.mark.parametrize("spec", SPECS)
def test_training_step(device, spec):
    x = torch.randn(16, 32)
    model = nn.Sequential(nn.Linear(32, 32), qdq.nn.Table(nn.PReLU()), nn.Linear(32, 4))
    on_cpu = qdq.calibrate(qdq.prepare(model, **SPECS[spec]), [x])
    moved = copy.deepcopy(on_cpu).to(device)
    for each, batch in (on_cpu, x), (moved, x.to(device)):
        each(batch).square().sum().backward()
        torch.optim.Adam(each.parameters()).step()
    for actual, expected in zip(moved.parameters(), on_cpu.parameters(), strict=True):
        assert_is_on(device, actual.grad)
        assert (actual.grad.cpu() - expected.grad).norm() <= 0.05 * expected.grad.norm()


@pytest.mark.parametrize("target", ["onnxruntime", "litert", "litert-micro"])
def test_graph_is_trained_refined_converted_and_exported(device, target, tmp_path):
    x = correlated(32, 3, 12, 12)
    batches = x.to(device).split(8)
    quantized = qdq.prepare_graph(
        network().to(device), batches[0], target=target, learn_ranges=True
    )
    qdq.calibrate(quantized, batches, method="mse")
    quantized.train()(batches[0]).square().sum().backward()
    assert_is_on(device, *(each.grad for each in quantized.parameters() if each.grad is not None))
    qdq.refine(quantized.eval(), batches)
    assert_follows_the_cpu(quantized, device, x)

    actual = qdq.convert(quantized)(x.to(device))
    assert_is_on(device, actual)
    assert_same_bits(actual, qdq.convert(copy.deepcopy(quantized).cpu())(x))
    runtime = {"onnxruntime": "onnxruntime", "litert": "ai_edge_litert"}.get(target, "tflite_micro")
    pytest.importorskip(runtime)
    export = qdq.export_onnx if target == "onnxruntime" else qdq.export_litert
    export(quantized, batches[0], tmp_path / "model")
    assert (tmp_path / "model").stat().st_size > 0


def test_graph_and_integer_model_move_there_and_back(device):
    x = torch.randn(8, 3, 12, 12)
    quantized = qdq.calibrate(qdq.prepare_graph(network(), x), [x], method="percentile")
    integer = qdq.convert(quantized)
    expected = integer(x)
    assert_same_bits(integer.to(device)(x.to(device)), expected)
    assert_same_bits(integer.cpu()(x), expected)
    assert_follows_the_cpu(quantized.to(device), device, x)


def test_ranges_are_set_by_hand(device):
    quantizer, x = qdq.nn.FakeQuantize(learn_range=True).to(device), torch.tensor([0.3, 9.0])
    assert quantizer.set_grid(0.25, 0)(x.to(device)).tolist() == [0.25, 9]
    assert quantizer.set_range(0, 255.0)(x.to(device)).tolist() == [0, 9]


def test_input_with_quiet_channels_is_checked(device):
    x = (torch.rand(64, 4) * torch.tensor([1, 1, 1, 0])).to(device)
    symmetric = qdq.ActivationSpec(symmetric=True)
    quantized = qdq.prepare_graph(nn.Tanh(), x, activations=symmetric).to(device)
    assert_follows_the_cpu(qdq.calibrate(quantized, [x], method="mse"), device, x.cpu())


def test_batch_norm_is_folded(device):
    model, x = network(), torch.randn(2, 3, 12, 12)
    expected = qdq.fold_batch_norm(model, x).state_dict()
    actual = qdq.fold_batch_norm(model.to(device), x.to(device)).state_dict()
    torch.testing.assert_close(to_device(dict(actual), "cpu"), dict(expected))


def test_precision_is_chosen(device):
    model, batches = LanguageModel().to(device), [tokens(16).to(device)]
    quantized = qdq.calibrate(qdq.prepare(model, weights=4), batches)
    most = qdq.report(quantized, batches).damage / 2
    chosen = qdq.prepare(model, overrides=qdq.choose_precision(quantized, batches, max_damage=most))
    assert qdq.report(qdq.calibrate(chosen, batches), batches).damage <= most


def test_own_weights_of_attention_and_recurrent_layers(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
            self.cell = nn.RNN(16, 16, batch_first=True)

        def forward(self, x):
            return self.cell(self.attention(x, x, x)[0])[0]

    x = torch.randn(8, 5, 16)
    quantized = qdq.prepare(Model().eval().to(device), all_weights=True, activations=None)
    assert_follows_the_cpu(qdq.refine(quantized, [x.to(device)] * 4), device, x)
    assert_follows_the_cpu(qdq.convert(quantized), device, x)


@pytest.mark.parametrize("target", ["gguf", "vllm"])
def test_language_model_with_padding(device, target, tmp_path):
    transformers = pytest.importorskip("transformers")
    from language_models import language_model, token_batches

    model = language_model(num_hidden_layers=1)
    mask = (torch.arange(32) < torch.tensor([[32], [20], [9], [32]])).long()
    batches = to_device([each | {"attention_mask": mask} for each in token_batches(4)], device)
    weights = "iq4_nl" if target == "gguf" else qdq.WeightSpec(4, block_size=32)
    moved = copy.deepcopy(model).to(device)
    quantized = qdq.prepare(moved, target=target, weights=weights, activations=None)
    before = qdq.report(quantized, batches).damage
    assert qdq.report(qdq.refine(quantized, batches), batches).damage < before

    packed, prompt = qdq.convert(quantized), batches[0]["input_ids"][:1, :4]
    packed.save_pretrained(tmp_path / "packed")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed").to(device)
    generated = (each.generate(prompt, max_new_tokens=3) for each in (packed, loaded))
    assert_same_bits(*generated)

    pytest.importorskip("gguf" if target == "gguf" else "compressed_tensors")
    if target == "gguf":
        from gguf_templates import write_template

        template = write_template(tmp_path / "float.gguf", model)
        qdq.export_gguf(quantized, tmp_path / "model.gguf", template=template)
    else:
        qdq.export_compressed_tensors(quantized, tmp_path / "folder")
