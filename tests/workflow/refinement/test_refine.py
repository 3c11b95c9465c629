"""`refine` as a whole: what it keeps, what it leaves alone, and what its result can do."""

import copy
import io

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import assert_state_is, calibrate, perceptron, quantized, report, state_of
from refinable import KINDS, LanguageModel, prepared, refinements, tokens
from support import assert_same_bits
from torch_qdq.algorithms.refinement import gathering, gptq, refine

each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module", params=KINDS)
def refined(request):
    torch.manual_seed(0)
    model, batch = LanguageModel().eval(), tokens(32)
    before = prepared(request.param, model, batch, weights=4)
    return model, before, qdq.refine(copy.deepcopy(before), batch.split(16)), batch


def test_damage_falls_and_the_float_model_stays(refined):
    model, before, after, _ = refined
    other = tokens(32)
    assert report(after, other).damage < 0.2 * report(before, other).damage
    assert {"input_factors", "column_factors", "offsets"} <= refinements(after)
    torch.testing.assert_close(dict(after.named_parameters()), dict(model.named_parameters()))
    assert after.head.weight is after.embedding.weight
    off = copy.deepcopy(after)
    for each in off.modules():
        each.enabled = False
    assert_same_bits([off(other)], [model(other)])


def test_saving_and_loading(refined):
    model, before, after, batch = refined
    file, fresh = io.BytesIO(), copy.deepcopy(before)
    torch.save({"model": after, "state": after.state_dict()}, file)
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    fresh.load_state_dict(stored["state"])
    assert_same_bits([fresh(batch), stored["model"](batch)], [after(batch)] * 2)

    fresh.load_state_dict({"norm.bias": model.norm.bias}, strict=False)
    assert refinements(fresh) == refinements(after)
    fresh.load_state_dict(before.state_dict())
    assert refinements(fresh) == set()
    assert_same_bits([fresh(batch)], [before(batch)])


def test_training_goes_on(refined):
    *_, after, batch = refined
    model = copy.deepcopy(after).train()
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(batch).mT, batch.roll(1, 1)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert all(each.grad.any() for each in model.parameters())


@pytest.mark.usefixtures("fresh_compiler")
def test_compile(refined):
    *_, after, batch = refined
    compiled = torch.compile(after, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(batch), after(batch))


@pytest.mark.long
def test_onnx(refined, tmp_path):
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    *_, after, batch = refined
    checked = qdq.export_onnx(after, batch, tmp_path / "model.onnx")
    assert max(checked.optimized.tensors.values()) < 1e-4


@pytest.mark.long
def test_convert_and_litert(tmp_path):
    support = pytest.importorskip("litert_support")
    batch, path = tokens(32), tmp_path / "model.tflite"
    model = prepared("prepare_graph", LanguageModel().eval(), batch, target="litert")
    qdq.export_litert(model, batch, path)
    multiplications = support.op_names(path).count("MUL")
    qdq.export_litert(qdq.refine(model, [batch], methods="smoothquant"), batch, path)
    assert refinements(model)
    assert support.op_names(path).count("MUL") == multiplications  # All have gone into the norms.
    assert (qdq.convert(model)(batch) - model(batch)).std() < 0.01 * model(batch).std()


@each_kind
def test_a_method_that_does_harm_is_undone(kind, monkeypatch):
    batch = tokens(8)
    model = prepared(kind, LanguageModel().eval(), batch)
    monkeypatch.setattr(gptq._Rows, "offsets", lambda rows, _: torch.full(rows._shape, 9).char())
    before = state_of(model)
    assert_state_is(qdq.refine(model, [batch], methods="gptq"), before)


@each_kind
def test_an_interruption_changes_nothing(kind, monkeypatch):
    def interrupt(runner, example):
        assert refinements(runner.model)
        raise KeyboardInterrupt

    batch = tokens(8)
    model = prepared(kind, LanguageModel().eval(), batch, learn_ranges=True).train()
    for name, parameter in model.named_parameters():
        parameter.data += 0.01 * name.endswith("log_gain")
    monkeypatch.setitem(refine._METHODS, "bias_correction", interrupt)
    before, expected = state_of(model), model(batch)
    with pytest.raises(KeyboardInterrupt):
        qdq.refine(model, [batch])
    assert_state_is(model, before)
    assert model.training
    assert_same_bits([model(batch)], [expected])


def test_ordinary_variations_give_the_same_result(monkeypatch):
    x = torch.randn(64, 8) @ torch.randn(8, 8)
    model = quantized(perceptron(), x, weights=3)
    expected = state_of(qdq.refine(copy.deepcopy(model), [x]))
    assert_state_is(qdq.refine(copy.deepcopy(model), iter([{"input": x}])), expected)
    with torch.inference_mode(), torch.autocast("cpu"):
        result = qdq.refine(model, [(x, "label")], forward=lambda m, batch: m(batch[0]))
    assert_state_is(result, expected)
    result(x).sum().backward()


def test_statistics_of_one_layer_at_a_time_give_the_same_result(monkeypatch):
    x = torch.randn(64, 8) @ torch.randn(8, 8)
    model = quantized(perceptron(), x, weights=3)
    expected = state_of(qdq.refine(copy.deepcopy(model), [x]))
    monkeypatch.setattr(gathering, "_MOST_STATISTICS", 100)
    monkeypatch.setattr(gptq, "_MOST_WEIGHTS", 30)
    assert_state_is(qdq.refine(model, [x]), expected)
    assert "offsets" in refinements(model[2])


def test_padding_does_not_count():
    x, real = torch.randn(64, 6, 8) @ torch.randn(8, 8), torch.arange(6).expand(64, 6) < 4
    model = quantized(perceptron(), x, weights=3)
    states = [
        state_of(qdq.refine(copy.deepcopy(model), [each], mask=lambda batch: real))
        for each in (x, x.where(real[..., None], 1e4))
    ]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert states[0].keys() > model.state_dict().keys()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_and_devices(dtype, device):
    batch = tokens(32).to(device)
    model = prepared("prepare", LanguageModel().to(device, dtype).eval(), batch, weights=4)
    before = report(model, batch).damage
    assert report(qdq.refine(model, [batch]), batch).damage < 0.3 * before
    assert model(batch).dtype == dtype


def test_refining_again_does_no_harm(refined):
    *_, after, batch = refined
    again = qdq.refine(copy.deepcopy(after), [batch])
    assert report(again, batch).damage <= report(after, batch).damage


def test_widths_are_chosen_before_refining(refined):
    *_, after, batch = refined
    with pytest.raises(ValueError, match="choose first, and then refine"):
        qdq.choose_precision(after, [batch], max_damage=1)


def test_progress(capsys):
    x = torch.randn(16, 8)
    qdq.refine(quantized(perceptron(), x), [x])
    assert capsys.readouterr().err == ""
    qdq.refine(quantized(perceptron(), x), [x], progress=True)
    assert "GPTQ" in capsys.readouterr().err


def test_bad_arguments():
    x = torch.randn(16, 8)
    model = quantized(perceptron(), x)
    before = state_of(model)
    for error, message, arguments in [
        (ValueError, "model has no quantizers", {"model": perceptron()}),
        (ValueError, "no quantized weight", {"model": quantized(perceptron(), x, weights=None)}),
        (RuntimeError, "has no range yet", {"model": qdq.prepare(perceptron())}),
        (TypeError, "batches must hold batches", {"batches": x}),
        (ValueError, "batches is empty", {"batches": []}),
        (ValueError, "batches give a damage of NaN", {"batches": [x / 0]}),
        (ValueError, "methods must be 'equalization', ", {"methods": ["gptq", "awq"]}),
        (ValueError, "methods must be", {"methods": 3}),
        (ValueError, "methods is empty", {"methods": []}),
        (TypeError, "forward must be callable", {"forward": 1}),
        (ValueError, "metric must be", {"metric": "l1"}),
        (TypeError, "mask must be callable", {"mask": x}),
        (TypeError, "progress must be", {"progress": 1}),
        (TypeError, "reference must be an nn.Module", {"reference": x}),
        (ValueError, "reference must be a float model", {"reference": model}),
        (ValueError, "pass two batches or more", {"batches": [x[0]]}),
    ]:
        with pytest.raises(error, match=message):
            qdq.refine(**{"model": model, "batches": [x]} | arguments)
    with pytest.warns(UserWarning, match="suit no layer: equalization"):
        qdq.refine(model, [x], methods=["equalization"])
    assert_state_is(calibrate(model, x), before)
