"""Files that users may have stored. Each folder of tests/stored must open in later versions."""

import copy
import dataclasses

import pytest
import torch

import torch_qdq as qdq
from refinable import refinements
from stored_samples import (
    GRAPHS,
    SPECS,
    every_module,
    grouped_transposed,
    packed_encoder,
    refinable,
    small_floats,
)
from support import ROOT, assert_same_bits

each_version = pytest.mark.parametrize(
    "folder", sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda path: path.name
)


@each_version
def test_whole_models(folder):
    stored = torch.load(folder / "pickles.pt", weights_only=False)
    for name, model in stored["models"].items():
        torch.testing.assert_close(model(stored["input"]), stored["outputs"][name])
        model(stored["input"].clone().requires_grad_()).sum().backward()
        model.load_state_dict(model.state_dict())
        assert qdq.report(qdq.calibrate(model, [stored["input"]]), [stored["input"]]).layers


@pytest.mark.long
@each_version
def test_whole_models_export(folder, tmp_path):
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    stored = torch.load(folder / "pickles.pt", weights_only=False)
    model = stored["models"]["transposed"]
    assert qdq.export_onnx(model, stored["input"], tmp_path / "model.onnx").max_difference < 1e-5


@pytest.mark.parametrize(
    "file",
    sorted(path for name in GRAPHS for path in ROOT.glob(f"tests/stored/*/{name}.pt")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_graphs_and_integer_models(file):
    stored, fresh = torch.load(file, weights_only=False), GRAPHS[file.stem]()
    x, models, states = stored["input"], stored["models"], stored["state_dicts"]
    fresh.load_state_dict(states["refined"])
    integer = qdq.convert(fresh)
    integer.load_state_dict(states["integer"])
    for model in models["refined"], fresh:
        torch.testing.assert_close(model(x), stored["outputs"]["refined"])
    for model in models["integer"], qdq.convert(models["refined"]), integer:
        assert_same_bits([model(x)], [stored["outputs"]["integer"]])
    models["refined"].train()(x).sum().backward()


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("tests/stored/*/refined.pt")), ids=lambda path: path.parent.name
)
def test_refined_models(file):
    pytest.importorskip("peft", reason="needs the examples extra")
    stored = torch.load(file, weights_only=False)
    x, found = stored["input"], set()
    for name, fresh in refinable().items():
        model, state = stored["models"][name], stored["state_dicts"][name]
        in_shards = copy.deepcopy(fresh)
        fresh.load_state_dict(state)
        for of_weights in True, False:
            shard = {k: v for k, v in state.items() if ("weight_quantizer" in k) == of_weights}
            in_shards.load_state_dict(shard, strict=False)
        for each in model, copy.deepcopy(model), fresh, in_shards:
            torch.testing.assert_close(each(x), stored["outputs"][name], msg=name)
        assert model.state_dict().keys() == fresh.state_dict().keys()
        assert qdq.report(model, [x]).damage == pytest.approx(qdq.report(fresh, [x]).damage)
        found |= refinements(model)
    assert found >= {"input_factors", "column_factors", "row_factors", "offsets"}


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("tests/stored/*/small_floats.pt")), ids=lambda path: path.parent.name
)
def test_small_floats(file):
    stored, fresh = torch.load(file, weights_only=False), small_floats()
    fresh.load_state_dict(stored["state_dict"])
    for model in stored["model"], fresh:
        torch.testing.assert_close(model(stored["input"]), stored["output"])
    assert stored["spec"] == qdq.WeightSpec(format="mxfp4", scale_rounding="RCEIL")


@pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("tests/stored/*/pretrained")), ids=lambda path: path.parent.name
)
def test_folders_of_transformers(folder):
    transformers = pytest.importorskip("transformers", reason="needs the examples extra")
    stored = torch.load(folder / "expected.pt")
    assert sorted(stored["logits"]) == ["llama", "mixtral"]
    for name, logits in stored["logits"].items():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / name)
        torch.testing.assert_close(model(stored["input"]).logits, logits)


@pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("tests/stored/*/packed")), ids=lambda path: path.parent.name
)
def test_converted_models(folder):
    transformers = pytest.importorskip("transformers", reason="needs the examples extra")
    stored = torch.load(folder / "expected.pt", weights_only=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "mixtral")
    torch.testing.assert_close(model(stored["tokens"]).logits, stored["logits"])
    fresh = packed_encoder(stored["input"])
    fresh.load_state_dict(stored["state_dict"])
    for model in stored["model"], fresh:
        torch.testing.assert_close(model(stored["input"]), stored["output"])


@pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("tests/stored/*/grids")), ids=lambda path: path.parent.name
)
def test_refined_grids_of_language_models(folder):
    transformers = pytest.importorskip("transformers", reason="needs the examples extra")
    stored = torch.load(folder / "expected.pt", weights_only=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "llama")
    torch.testing.assert_close(model(stored["tokens"]).logits, stored["logits"])
    assert {"gains", "offsets", "row_factors"} <= refinements(model)
    torch.testing.assert_close(stored["layer"](stored["input"]), stored["output"])


@pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("tests/stored/*/small_floats")), ids=lambda path: path.parent.name
)
def test_folders_with_small_floats(folder):
    transformers = pytest.importorskip("transformers", reason="needs the examples extra")
    stored = torch.load(folder / "expected.pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(model(stored["tokens"]).logits, stored["logits"])


@each_version
def test_reports_and_specs(folder):
    stored = torch.load(folder / "results.pt", weights_only=True)
    assert stored["specs"] == SPECS
    assert type(stored["report"]) is qdq.Report
    later = {"quantized_share": None, "bytes": None}
    assert dataclasses.asdict(stored["report"]) == later | stored["report_fields"]
    assert all(layer.name in str(stored["report"]) for layer in stored["report"].layers)
    assert stored["verification"].max_difference == 0.5


@each_version
def test_state_dict_of_a_grouped_transposed_convolution(folder):
    model, stored = grouped_transposed(), torch.load(folder / "transposed_state_dict.pt")
    gains = stored["weight_quantizer.log_gain"]
    model.load_state_dict(stored)
    assert model.weight_quantizer.log_gain.tolist() == gains.tolist() * (4 // len(gains))
    assert stored["weight_quantizer.log_gain"] is gains


@each_version
def test_state_dict(folder):
    model, stored = every_module(), torch.load(folder / "state_dict.pt")
    expected = torch.load(folder / "expected.pt")
    # Loading forgives a quantizer that is missing.
    assert {key for key in stored.keys() ^ model.state_dict() if ".refinement." not in key} == set()
    model.load_state_dict(stored)
    torch.testing.assert_close(model(expected["input"]), expected["modules"])


@each_version
def test_exported_program(folder):
    program, expected = (
        torch.export.load(folder / "program.pt2"),
        torch.load(folder / "expected.pt"),
    )
    assert_same_bits(program.module()(expected["input"]), expected["ops"])
