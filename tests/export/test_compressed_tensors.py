"""`export_compressed_tensors`, held to what transformers makes of its folders."""

import json
import subprocess
import sys

import pytest
import torch

import torch_qdq as qdq

pytest.importorskip("compressed_tensors", reason="needs the compressed-tensors extra")

import accelerate
import peft
import transformers
from safetensors.torch import load_file

from language_models import language_model, token_batches
from torch_qdq.export.compressed_tensors import layers, shards
from vllm_schemes import SCHEMES, WITH_TENSOR_SCALES, as_loaded, logits, prepared

BF16 = torch.bfloat16


def loaded(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values())
    return model


def assert_loads_as_simulated(quantized, model, folder):
    qdq.export_compressed_tensors(quantized, folder)
    theirs, ours = loaded(folder), logits(quantized)
    assert theirs.dtype == model.dtype
    difference, error = (float((logits(each) - ours).norm()) for each in (theirs, model))
    assert difference <= 0.1 * error
    for name, layer in quantized.named_modules():
        if isinstance(layer, qdq.nn.QuantizedLayer):
            assert theirs.get_submodule(name).weight.equal(layer.simulated_parameters()[0]), name


def files_in(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [(each, BF16) for each in SCHEMES]
    + [(each, torch.float32) for each in SCHEMES if "FP4" not in each]
    + [("W4A16", torch.float16), ("FP8 static", torch.float16)],
    ids=str,
)
def test_transformers_computes_what_was_simulated(scheme, dtype, tmp_path):
    model = as_loaded("qwen2", dtype)
    assert_loads_as_simulated(prepared(scheme, model), model, tmp_path / "new")


@pytest.mark.parametrize("scheme", ["W4A16", "W8A8", "MXFP4A16", *WITH_TENSOR_SCALES])
def test_after_refine(scheme, tmp_path):
    model = as_loaded("qwen2")
    model.model.layers[0].input_layernorm.weight.data[::16] *= 8  # For smoothing to take out.
    quantized = qdq.refine(prepared(scheme, model), token_batches(4))
    attention = quantized.model.layers[0].self_attn
    assert "input_factors" in attention.q_proj.refinement.parts() or "FP8" in scheme
    assert_loads_as_simulated(quantized, model, tmp_path)

    stored = load_file(tmp_path / "model.safetensors")
    scales = [key for key, each in stored.items() if "q_proj" in key and each.numel() == 1]
    assert len(scales) == 2 * (scheme in WITH_TENSOR_SCALES)
    for key in scales:
        assert stored[key] == stored[key.replace("q_", "k_")] == stored[key.replace("q_", "v_")]
        key = key.replace("self_attn.q", "mlp.up")
        assert stored[key] == stored[key.replace("up_", "gate_")]


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "phi3", "gpt_neox"])
def test_architectures_keep_their_usual_keys(kind, tmp_path):
    model = as_loaded(kind)
    assert_loads_as_simulated(prepared("W8A8", model), model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "float")
    ours, usual = (load_file(tmp_path / each / "model.safetensors") for each in ("ours", "float"))
    assert {key for key in ours if not key.endswith("_scale")} == usual.keys()


@pytest.mark.parametrize(
    ("kind", "scheme", "overrides"),
    [
        ("qwen3_moe", "W4A16", {}),
        ("qwen3_moe", "MXFP4A16", {}),
        ("qwen3_moe", "NVFP4", {"*.experts": None}),
        ("mixtral", "W8A8", {"*.experts": {"weights": 4, "activations": None}}),
        ("mixtral", "W8A8", {"*.experts": None}),
    ],
)
def test_mixtures_of_experts(kind, scheme, overrides, tmp_path):
    model = as_loaded(kind)
    assert_loads_as_simulated(prepared(scheme, model, overrides=overrides), model, tmp_path)
    assert any(".experts.3." in key for key in load_file(tmp_path / "model.safetensors"))


def test_transformers_leaves_the_inputs_of_experts_in_float(tmp_path):
    quantized = prepared("FP8", as_loaded("qwen3_moe"))
    qdq.export_compressed_tensors(quantized, tmp_path)
    for place in quantized.model.layers[0].mlp.experts.children():
        if hasattr(place, "input_quantizer"):
            place.input_quantizer.enabled = False
    assert logits(loaded(tmp_path)).equal(logits(quantized))


def test_mixed_schemes_and_a_quantized_head(tmp_path):
    model = as_loaded("qwen3", blocks=2)
    overrides = {
        "*.down_proj": 8,
        "*.0.self_attn": {"weights": "e4m3", "activations": "e4m3"},
        "*.1.self_attn.o_proj": None,
        "lm_head": {"weights": 8},
    }
    assert_loads_as_simulated(prepared("W4A16", model, overrides=overrides), model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (config["format"], len(config["config_groups"])) == ("mixed-precision", 3)
    assert config["ignore"] == ["model.layers.1.self_attn.o_proj"]


@pytest.mark.long
def test_loads_without_us(tmp_path):
    quantized = prepared("W4A16")
    quantized.generation_config.max_new_tokens = 5
    qdq.export_compressed_tensors(quantized, tmp_path)
    script = (
        "import sys; sys.modules['torch_qdq'] = None; import torch, transformers;"
        "model = transformers.AutoModelForCausalLM.from_pretrained('.');"
        "print(model.generate(torch.tensor([[5, 6]])).tolist())"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == quantized.generate(torch.tensor([[5, 6]])).tolist()


def test_offloaded_model_gives_the_same_files(tmp_path):
    for name in "plain", "offloaded":
        model = as_loaded()
        if name == "offloaded":
            accelerate.disk_offload(model, tmp_path / "disk", execution_device="cpu")
        quantized = qdq.refine(prepared("W8A8 static", model), token_batches(4))
        qdq.export_compressed_tensors(quantized, tmp_path / name)
    assert quantized.model.layers[0].mlp.up_proj.weight.is_meta
    assert files_in(tmp_path / "plain") == files_in(tmp_path / "offloaded")


def test_shards_replace_earlier_weights_and_nothing_else(tmp_path, monkeypatch, capsys):
    quantized, ours = prepared("W4A16"), {"config.json", "generation_config.json"}
    kept = {"tokenizer.json", "adapter_model.safetensors"}
    for name in kept:
        (tmp_path / name).write_text("{}")
    qdq.export_compressed_tensors(quantized, tmp_path, progress=True)
    assert "Verifying" in capsys.readouterr().err
    whole = files_in(tmp_path)
    assert whole.keys() == {"model.safetensors", *ours, *kept}
    assert len({each.stat().st_mode for each in tmp_path.iterdir()}) == 1

    with monkeypatch.context() as patch:
        patch.setattr(shards, "MOST_BYTES", 8000)
        qdq.export_compressed_tensors(quantized, tmp_path)
    assert len(shards.weight_files(tmp_path) - {"model.safetensors"}) > 3
    assert not (tmp_path / "model.safetensors").exists()
    assert logits(loaded(tmp_path)).equal(logits(quantized))
    qdq.export_compressed_tensors(quantized, tmp_path)
    assert files_in(tmp_path) == whole


@pytest.mark.parametrize(("step", "key"), [("_of_weight", "weight"), ("_of_input", "input")])
def test_a_wrong_file_leaves_the_folder_as_it_was(step, key, tmp_path, monkeypatch):
    qdq.export_compressed_tensors(prepared("W4A16"), tmp_path)
    before, right, quantized = files_in(tmp_path), getattr(layers, step), prepared("FP8 static")

    def wrong(*args):
        return right(*args) | {f"{key}_scale": right(*args)[f"{key}_scale"] * 1.25}

    monkeypatch.setattr(layers, step, wrong)
    for folder in tmp_path, tmp_path / "new":
        with pytest.raises(RuntimeError, match=f"differs from the simulation in .*{key}"):
            qdq.export_compressed_tensors(quantized, folder)
    assert files_in(tmp_path) == before
    qdq.export_compressed_tensors(quantized, tmp_path, verify=False)


@pytest.mark.parametrize(("has_adapter", "message"), [(False, "be lost"), (True, "an adapter")])
def test_a_folder_with_another_model_is_left_alone(has_adapter, message, tmp_path):
    model, config = language_model(), peft.LoraConfig(target_modules=["q_proj"])
    (peft.get_peft_model(model, config) if has_adapter else model).save_pretrained(tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match=f"^folder .*{message}"):
        qdq.export_compressed_tensors(prepared("W4A16"), tmp_path)
    assert files_in(tmp_path) == before


def test_a_layer_that_is_read_and_not_called_stays_in_float(tmp_path):
    sizes = {"vocab_size": 96, "hidden_size": 64, "n_layer": 1, "n_head": 4}
    config = transformers.BloomConfig(**sizes, slow_but_exact=True, pretraining_tp=2)
    model = transformers.BloomForCausalLM(config).eval()
    quantized = qdq.prepare(model, target="vllm", weights=4, activations=None)
    with pytest.warns(UserWarning, match=r"does not call them.*self_attention\.dense'"):
        qdq.export_compressed_tensors(quantized, tmp_path)
    assert logits(loaded(tmp_path)).equal(logits(quantized))


def test_fp4_in_float32_warns(tmp_path):
    with pytest.warns(UserWarning, match="FP4 weights only in bfloat16"):
        qdq.export_compressed_tensors(prepared("NVFP4", language_model()), tmp_path)


def test_refusals(tmp_path):
    model = language_model(num_hidden_layers=1)
    quantized, folder = prepared("W8A8 static", model), tmp_path / "out"
    (tmp_path / "file").touch()

    def refuses(error, message, quantized=quantized, folder=folder, **options):
        with pytest.raises(error, match=message):
            qdq.export_compressed_tensors(quantized, folder, **options)

    refuses(TypeError, "quantized must be an nn.Module", "name")
    refuses(TypeError, "folder must be a str or a path", folder=3)
    refuses(TypeError, "verify", verify="yes")
    refuses(ValueError, "folder must name a folder", folder=tmp_path / "file")
    refuses(ValueError, "folder must name a folder", folder=tmp_path / "a" / "b")
    refuses(ValueError, "no quantizers", model)
    refuses(ValueError, "has the target 'gguf'", qdq.prepare(model, target="gguf"))
    refuses(ValueError, "converted", qdq.convert(quantized))
    refuses(TypeError, "model of transformers", qdq.prepare(torch.nn.Linear(4, 4), target="vllm"))
    static = qdq.prepare(model, target="vllm", activations=qdq.ActivationSpec())
    refuses(ValueError, "quantized has no range yet for .*q_proj", static)
    adapted = peft.get_peft_model(language_model(), peft.LoraConfig(target_modules=["q_proj"]))
    refuses(ValueError, "merge_and_unload", qdq.prepare(adapted, target="vllm"))

    quantizer = quantized.model.layers[0].mlp.up_proj.weight_quantizer
    quantizer.enabled = False
    refuses(ValueError, "up_proj' that was changed or switched off by hand")
    quantizer.ends *= 2
    refuses(ValueError, "different ranges for .*gate_proj.*up_proj")
    assert not folder.exists()
