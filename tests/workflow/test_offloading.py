import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from held_models import language_model, tokens, transformers
from models import assert_state_is, calibrate, perceptron, quantized_names, report, state_of
from torch_qdq.nn.uses import listening

accelerate = pytest.importorskip("accelerate", reason="needs the examples extra")


def in_memory_and_offloaded(kind, folder, **options):
    language_model(kind, num_hidden_layers=2, **options).save_pretrained(folder)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(folder)
    body = model.base_model_prefix
    parts = [name for name, _ in model.base_model.named_children() if name != "layers"]
    places = {f"{body}.{name}": "cpu" for name in (*parts, "layers.0")}
    places |= {f"{body}.layers.1": "disk", "lm_head": "cpu"}
    return model, load(folder, device_map=places, offload_folder=folder / "offloaded")


def offloaded_names(model):
    return [name for name, each in model.named_parameters() if each.is_meta]


def quantizers_state(model):
    def is_ours(name):
        return ("_quantizer" in name or ".refinement." in name) and not name.endswith(".sample")

    return {name: each for name, each in model.state_dict().items() if is_ours(name)}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"weights": 3}),
        ("llama", {"inplace": True, "weights": 4, "learn_ranges": True, "tables": True}),
        ("mixtral", {"all_weights": True, "weights": 4}),
        ("mamba", {"all_weights": True, "weights": 4}),
    ],
)
def test_a_layer_on_disk_gives_the_same_ranges_and_logits(kind, options, tmp_path):
    floats, x = in_memory_and_offloaded(kind, tmp_path), tokens(64)
    on_disk = offloaded_names(floats[1])
    models = [calibrate(qdq.prepare(each, **options), x) for each in floats]
    assert on_disk
    assert quantized_names(models[0]) == quantized_names(models[1])
    for step in range(2):
        torch.testing.assert_close(*map(quantizers_state, models), rtol=0, atol=0)
        assert models[0](x).logits.equal(models[1](x).logits)
        assert report(models[0], x) == report(models[1], x)
        assert offloaded_names(models[1]) == on_disk
        for model in [] if step else models:
            qdq.refine(model, [x], progress=False)
    assert any(".layers.1." in name and "offsets" in name for name in quantizers_state(models[1]))


@pytest.mark.parametrize("offload", [accelerate.cpu_offload, accelerate.disk_offload])
def test_a_copy_leaves_the_original_in_float(offload, tmp_path):
    model, x = perceptron(), torch.randn(64, 8)
    weights = qdq.WeightSpec(4, per_channel=False)
    exact, expected = (
        model(x),
        qdq.refine(calibrate(qdq.prepare(model, weights=weights), x), [x])(x),
    )
    folder = [tmp_path] if offload is accelerate.disk_offload else []
    offload(model, *folder, execution_device="cpu", offload_buffers=True)
    assert qdq.refine(calibrate(qdq.prepare(model, weights=weights), x), [x])(x).equal(expected)
    assert model(x).equal(exact)


def test_refine_keeps_no_offloaded_weight_in_memory():
    model = qdq.prepare(accelerate.cpu_offload(perceptron(), "cpu"), activations=None)
    loaded, alive = [], []

    def note(layer, args):
        alive.append(sum(each() is not None for each in loaded))

    for layer in model[0], model[2]:
        layer.register_forward_pre_hook(note)
    with listening(lambda use: loaded.append(weakref.ref(use.weight))):
        qdq.refine(model, torch.randn(4, 32, 8).unbind())
    assert len(loaded) > 8
    assert max(alive) == 0


def test_what_refine_finds_for_an_offloaded_weight_is_offloaded_too():
    model = accelerate.cpu_offload(nn.Sequential(nn.Linear(32, 32)), "cpu")
    model = qdq.prepare(model, weights=3, activations=None)
    qdq.refine(model, (torch.randn(512, 32) @ torch.randn(32, 32)).split(64))
    for each in model[0].refinement.offsets, model[0].refinement.gains:
        assert each.untyped_storage().filename is not None
    assert pickle.loads(pickle.dumps(model[0].refinement)).parts() == model[0].refinement.parts()


def test_hooks_can_be_added_after_and_removed_before():
    model, x = perceptron(), torch.randn(4, 8)
    prepared = calibrate(qdq.prepare(model), x)
    state, expected = state_of(prepared), prepared(x)
    accelerate.hooks.remove_hook_from_module(accelerate.cpu_offload(model, "cpu"), recurse=True)
    assert_state_is(again := calibrate(qdq.prepare(model), x), state)
    assert again(x).equal(expected)
    assert accelerate.cpu_offload(prepared, "cpu")(x).equal(expected)


def test_what_needs_the_weights_in_memory_says_so(tmp_path):
    model = qdq.prepare(accelerate.cpu_offload(perceptron(), "cpu"), activations=None)
    with pytest.raises(ValueError, match=r"'0\.weight' is offloaded"):
        qdq.export_onnx(model, torch.ones(1, 8), tmp_path / "model.onnx")
    whole = nn.Sequential(perceptron())
    accelerate.cpu_offload(whole, "cpu", preload_module_classes=["Sequential"])
    with pytest.raises(ValueError, match="preload_module_classes"):
        qdq.prepare(whole)


@pytest.mark.long
def test_other_models_import_none_of_these_packages():
    script = """
import sys, torch, torch_qdq as qdq
model, x = torch.nn.TransformerEncoderLayer(8, 2, 8), [torch.randn(4, 2, 8)]
qdq.report(qdq.refine(qdq.calibrate(qdq.prepare(model, all_weights=True), x), x), x)
print(sorted({"transformers", "peft", "accelerate"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
