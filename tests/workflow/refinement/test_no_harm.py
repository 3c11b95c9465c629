"""`refine` never makes a model worse, and takes no more memory than the job needs."""

import copy
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import torch_qdq as qdq
from models import Forward, assert_state_is, calibrate, perceptron, report, state_of
from refinable import KINDS, correlated, error_of, lopsided, prepared, refinements
from support import run_python

each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.mark.parametrize("pieces", [1, 4])
def test_too_few_rows_are_not_overfitted(pieces):
    ratios = []
    for seed in range(10):
        torch.manual_seed(seed)
        x, unseen = torch.randn(32, 256), torch.randn(2048, 256)
        model = qdq.prepare(nn.Linear(256, 64), weights=4, activations=None)
        before = report(model, unseen, metric="kl").damage
        qdq.refine(model, x.chunk(pieces), metric="kl")
        ratios.append(report(model, unseen, metric="kl").damage / before)
    assert max(ratios) < 1.01


def outlier_model():
    """Its first input channel is loud in every batch, and the others only in some."""
    model = perceptron()
    model[0].weight.data[:, 0] /= 100
    batches = [torch.randn(64, 8) * loudness for loudness in torch.logspace(-1, 0.5, 16)]
    for each in batches:
        each[:, 0] = 100 + torch.randn(64)
    return model, batches


@each_kind
def test_quiet_batches_do_not_narrow_the_calibrated_ranges(kind):
    model, batches = outlier_model()
    quantized = calibrate(prepared(kind, model, batches[0]), *batches)
    before = report(quantized, *batches).damage
    found = report(qdq.refine(quantized, batches[:2]), *batches)
    assert "input_factors" in refinements(quantized)
    assert found.damage < before / 2
    # A balanced channel reaches the end of its grid, where a weight's rounding can take it over.
    assert all(each.clipped < 1e-4 for layer in found.layers for each in layer.tensors.values())


@pytest.mark.filterwarnings("error")
def test_a_grid_that_was_set_stays():
    model, batches = outlier_model()
    quantized = calibrate(qdq.prepare(model), *batches)
    quantized[0].input_quantizer.set_grid(0.5, 20)
    qdq.refine(quantized, batches)
    assert [each.item() for each in quantized[0].input_quantizer.grid()] == [0.5, 20]
    assert quantized[0].input_factors.eq(1).all()


def test_loaded_ranges_are_scaled_only_if_the_batches_give_them():
    model, batches = outlier_model()
    calibrated, loaded = calibrate(qdq.prepare(model), *batches), qdq.prepare(model)
    loaded.load_state_dict(calibrated.state_dict())
    with pytest.warns(UserWarning, match="Some ranges were loaded"):
        qdq.refine(loaded, batches[:2], methods="smoothquant")
    assert_state_is(loaded, state_of(calibrated))
    assert_state_is(qdq.refine(loaded, batches), state_of(qdq.refine(calibrated, batches)))


def trained(model, x, y):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(150):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    return model


@each_kind
def test_after_training_the_float_weights_are_no_reference(kind):
    teacher, x = perceptron(), torch.randn(512, 8)
    model = trained(prepared(kind, teacher, x, weights=2), x, teacher(x).detach())
    loaded = prepared(kind, teacher, x, weights=2)
    loaded.load_state_dict(model.state_dict())
    for each in model, loaded:
        with pytest.raises(ValueError, match=r"changed since prepare.*reference="):
            qdq.refine(each, [x])
    unseen = torch.randn(2048, 8)
    before = error_of(model, teacher, unseen)
    assert error_of(qdq.refine(model, [x], reference=teacher), teacher, unseen) <= before


def test_trained_adapters_are_no_reference():
    peft = pytest.importorskip("peft", reason="needs the examples extra")
    adapted = peft.get_peft_model(perceptron(), peft.LoraConfig(target_modules=["0"]))
    model, x = qdq.prepare(adapted, weights=2, activations=None), torch.randn(64, 8)
    qdq.refine(copy.deepcopy(model), [x])
    with pytest.raises(ValueError, match="changed since prepare"):
        qdq.refine(trained(model, x, x[:, :4]), [x])


def test_a_float_checkpoint_and_a_cast_are_no_training():
    model, x = qdq.prepare(perceptron(), weights=3, activations=None), correlated(2048, 8)
    model.load_state_dict(perceptron().state_dict())
    assert refinements(qdq.refine(model.bfloat16(), [x.bfloat16()]))


def with_a_head_for_training(m, x):
    hidden = m.first(x).relu()
    return m.third(hidden) if m.training else m.second(hidden)


@each_kind
def test_equalization_leaves_a_tensor_to_a_head_that_only_training_runs(kind):
    model, x = lopsided(with_a_head_for_training), torch.randn(16, 3, 8, 8)
    options = {"weights": qdq.WeightSpec(per_channel=False), "activations": None}
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore"
        )  # That the head sees no data, or the layer none in training.
        quantized = prepared(kind, model, x, **options)
    before = error_of(quantized.train(), model.train(), x)
    qdq.refine(quantized, [x])
    assert ("row_factors" in refinements(quantized)) == (kind == "prepare")
    assert error_of(quantized.train(), model.train(), x) < max(1.1 * before, 0.02)


def test_smoothing_does_not_overflow_float16():
    model, x = nn.Linear(8, 8), torch.randn(256, 8)
    model.weight.data[:, 0], x[:, 0] = 3000 * torch.randn(8).sign(), x[:, 0] * 3
    model.weight.data[:, 1], x[:, 1] = 3000, 0
    x[:, 2:] /= 1e4
    refined = qdq.refine(qdq.prepare(model, weights=4, activations=None), [x])
    assert (model.weight * refined.refinement.column_factors).half().isfinite().all()
    assert refined.half()(x.half()).isfinite().all()


@each_kind
def test_equalization_does_not_overflow_float16(kind):
    model, x = perceptron(), torch.randn(256, 8)
    model[0].weight.data[0], model[0].bias.data[0] = 1e-3, 2000
    model[0].weight.data[1:] *= 20
    model[2].weight.data[:, 0] = 10
    options = {"weights": qdq.WeightSpec(per_channel=False), "activations": None}
    refined = qdq.refine(prepared(kind, model, x, **options), [x], methods="equalization")
    assert "row_factors" in refinements(refined)
    assert error_of(refined.half(), model.half(), x.half()) < 0.01


@pytest.mark.parametrize("weights", [4, qdq.WeightSpec(4, block_size=16, symmetric=False)])
def test_pruned_weights_stay_zero(weights):
    layer, x = nn.Linear(64, 64), correlated(1024, 64)
    quads = layer.weight.data.view(-1, 4)
    quads.scatter_(1, quads.abs().argsort(1)[:, :2], 0)
    model = qdq.refine(qdq.prepare(layer, weights=weights, activations=None), [x])
    assert "offsets" in refinements(model)
    assert not model.integer_parameters()[0].dequantize()[layer.weight == 0].any()


PEAK = """
import re, torch, torch_qdq as qdq
from torch import nn
from torch.nn.utils import prune

def megabytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1000

def peak_of(model, batches):
    model = qdq.prepare(model, weights=4, activations=None)
    open("/proc/self/clear_refs", "w").write("5")
    before = megabytes("VmRSS")
    qdq.refine(model, batches)
    return megabytes("VmHWM") - before

peak_of(nn.Linear(600, 8), [torch.randn(64, 600)])
head = nn.Conv2d(3, 16, 3, padding=1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36864, 10)
print(peak_of(nn.Linear(4096, 10), [torch.randn(256, 4096)]))
print(peak_of(nn.Sequential(*head), [torch.randn(16, 3, 96, 96)]))
print(peak_of(nn.Conv2d(64, 64, 7, padding=3, groups=64), [torch.randn(1, 64, 224, 224)]))
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.slow
def test_memory():
    result = run_python("-c", PEAK)
    print(result.stdout, result.stderr)
    assert len(peaks := [float(each) for each in result.stdout.split()]) == 3
    assert max(peaks) < 200


def test_chunks_of_a_wide_layer_still_gain():
    layer, basis = nn.Linear(5000, 4), torch.randn(8, 5000)
    x, unseen = (torch.randn(256, 8) @ basis for _ in range(2))
    model = qdq.prepare(Forward(lambda m, x: m.layer(x), layer=layer), weights=4, activations=None)
    before = error_of(model, layer, unseen)
    assert error_of(qdq.refine(model, [x], methods="gptq"), layer, unseen) < before / 3


def test_the_tokens_of_one_sample_are_not_many_samples():
    def sequences(count):
        return torch.randn(count, 1, 256) + 0.1 * torch.randn(count, 32, 256)

    for seed in range(6):
        torch.manual_seed(seed)
        model, unseen = qdq.prepare(nn.Linear(256, 10), weights=4, activations=None), sequences(200)
        before = report(model, unseen).damage
        qdq.refine(model, sequences(4).split(1))
        assert report(model, unseen).damage < 1.02 * before


def test_a_weight_that_is_pruned_after_refine_stays_zero():
    layer = qdq.prepare(nn.Linear(32, 64), weights=4, activations=None)
    assert "offsets" in refinements(qdq.refine(layer, correlated(512, 32).split(128)))
    prune.l1_unstructured(layer, "weight", 0.5)
    assert not layer.integer_parameters()[0].dequantize()[layer.weight == 0].any()


def test_a_sure_classifier_is_judged_by_its_blocks_too():
    """Its KL is that of the one or two samples that are near the boundary."""

    def classify(m, x):
        for block in m.blocks:
            x = x + block(x)
        return {"logits": 20 * m.head(x.mean(1))}

    for seed in range(6):
        torch.manual_seed(seed)
        blocks = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))
        model = Forward(classify, blocks=blocks, head=nn.Linear(16, 2))
        model = qdq.prepare(model, weights=4, activations=None, overrides={"head": None})
        x, unseen = correlated(16, 32, 16), correlated(512, 32, 16)
        before = report(model, unseen, metric="mse").damage
        qdq.refine(model, x.split(4), methods="gptq")
        assert report(model, unseen, metric="mse").damage < 0.8 * before
