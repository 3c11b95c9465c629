"""What `refine` has found comes through each loader whole, or is refused."""

import copy
import itertools
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import torch_qdq as qdq
from models import Forward, assert_state_is, report, state_of
from refinable import (
    KINDS,
    LanguageModel,
    correlated,
    error_of,
    lopsided,
    prepared,
    refinements,
    tokens,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
LOUD = torch.tensor([80] + [1] * 15)


def two_readers():
    layers = {name: nn.Linear(16, 16) for name in ("gate", "up", "down")}
    for name in "gate", "up":
        layers[name].weight.data /= LOUD
    return Forward(lambda m, x: m.down(m.gate(x).sigmoid() * m.up(x)), **layers)


def new(kind, x, **options):
    """With other weights and no ranges, as in a process that is about to load a checkpoint."""
    example = [x] * (kind == "prepare_graph")
    return getattr(qdq, kind)(two_readers(), *example, **{"weights": 5} | options)


@pytest.fixture(scope="module", params=KINDS)
def models(request):
    torch.manual_seed(0)
    model, x = two_readers(), correlated(512, 16) * LOUD
    plain = prepared(request.param, model, x, weights=5)
    refined = qdq.refine(copy.deepcopy(plain), x.split(128))
    assert refinements(refined) >= {"input_factors", "column_factors", "offsets"}
    return model, plain, refined, new(request.param, x), x


@pytest.fixture
def case(models):
    return copy.deepcopy(models)


def test_safetensors(case, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch", reason="needs the examples extra")
    *_, refined, fresh, x = case
    safetensors.save_file(refined.state_dict(), tmp_path / "plain")
    safetensors.save_model(refined, tmp_path / "model")
    safetensors.load_model(fresh, tmp_path / "model")
    assert fresh(x).equal(refined(x))


def test_accelerate(case, tmp_path):
    accelerate = pytest.importorskip("accelerate", reason="needs the examples extra")
    *_, refined, fresh, x = case
    saving, loading = accelerate.Accelerator(cpu=True), accelerate.Accelerator(cpu=True)
    saving.prepare(refined)
    saving.save_state(tmp_path)
    loading.prepare(fresh)
    loading.load_state(tmp_path)
    assert fresh(x).equal(refined(x))


@pytest.mark.parametrize("seed", range(6))
def test_shards_in_any_order(case, seed):
    _, plain, refined, fresh, x = case
    if seed % 2:  # Into a model that has a refinement of its own, and has run.
        fresh = qdq.refine(qdq.calibrate(fresh, [x]), x.split(128))
        fresh(x)
    for wanted in refined, plain:
        entries = list(state_of(wanted).items())
        random.Random(seed).shuffle(entries)
        for start in range(0, len(entries), seed + 1):
            fresh.load_state_dict(dict(entries[start : start + seed + 1]), strict=False)
        assert fresh(x).equal(wanted(x))


def test_any_entry_that_is_left_out_is_noticed(case):
    *_, refined, fresh, x = case
    state, blank = state_of(refined), state_of(fresh)
    keys = [key for key in state if ".refinement." in key and not key.endswith(".sample")]
    for key in (each for each in keys if each not in blank or not blank[each].equal(state[each])):
        rest, model = {k: v for k, v in state.items() if k != key}, copy.deepcopy(fresh)
        with pytest.raises(RuntimeError, match="Missing key"):
            model.load_state_dict(rest)
        with pytest.raises(RuntimeError, match="Only a part of what refine found"):
            model(x)


def test_distributed_checkpoint(case, tmp_path):
    _, plain, refined, fresh, x = case
    dcp.save(refined.state_dict(), checkpoint_id=tmp_path / "rounded")
    dcp.load(state := fresh.state_dict(), checkpoint_id=tmp_path / "rounded")
    with pytest.raises(RuntimeError, match="Only a part of what refine found"):
        fresh(x)
    with pytest.raises(RuntimeError, match=r"Missing key.*offsets"):
        fresh.load_state_dict(state)
    dcp_to_torch_save(tmp_path / "rounded", tmp_path / "state.pt")
    fresh.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert fresh(x).equal(refined(x))

    smoothed = qdq.refine(copy.deepcopy(plain), x.split(128), methods="smoothquant")
    dcp.save(smoothed.state_dict(), checkpoint_id=tmp_path / "smoothed")
    dcp.load(plain.state_dict(), checkpoint_id=tmp_path / "smoothed")
    assert plain(x).equal(smoothed(x))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_graph_notices_buffers_that_were_written_to(case):
    _, plain, refined, _, x = case
    compiled = torch.compile(plain, backend="aot_eager", fullgraph=True)
    compiled(x)
    for key, tensor in plain.state_dict().items():
        tensor.copy_(refined.state_dict()[key])
    with pytest.raises(RuntimeError, match="Only a part of what refine found"):
        compiled(x)
    plain.load_state_dict(refined.state_dict())
    torch.testing.assert_close(compiled(x), refined(x))


def test_the_same_float_weights_change_nothing(case):
    model, _, refined, _, x = case
    state, expected = state_of(refined), refined(x)
    refined.load_state_dict(model.state_dict())
    assert_state_is(refined, state)
    assert refined(x).equal(expected)


def test_other_float_weights_keep_the_factors_and_get_no_stale_rounding(case):
    *_, refined, _, x = case
    torch.manual_seed(1)
    other = two_readers()
    refined.load_state_dict(other.state_dict())
    assert refinements(refined) == {"input_factors", "column_factors"}
    assert error_of(qdq.calibrate(refined, [x]), other, x) < 0.2


def test_ranges_of_an_unrefined_model_in_the_earlier_format(case):
    _, plain, refined, _, x = case
    refined.load_state_dict({k: v for k, v in plain.state_dict().items() if "refinement" not in k})
    assert refined(x).equal(plain(x))


@pytest.mark.parametrize("kind", KINDS)
def test_one_layers_weights_after_equalization(kind):
    model = lopsided(lambda m, x: m.third(m.second(m.first(x).relu()).relu()))
    x = torch.randn(16, 3, 8, 8)
    refined = prepared(kind, model, x, weights=qdq.WeightSpec(per_channel=False))
    expected = qdq.refine(refined, [x], methods="equalization")(x)
    assert "row_factors" in refinements(refined)
    refined.second.load_state_dict(model.second.state_dict())
    assert refined(x).equal(expected)
    if kind == "prepare":  # The report's reference is the float model, whatever the factors are.
        refined.first.refinement.change(row_factors=None)
        true = float((refined(x) - model(x)).detach().square().mean())
        assert report(refined, x).damage == pytest.approx(true, rel=1e-3)


@pytest.mark.parametrize("weights", [4, qdq.WeightSpec(5, 8), qdq.WeightSpec(5, per_channel=False)])
def test_state_for_another_grid_is_refused(case, weights):
    *_, refined, _, x = case
    kind = KINDS[hasattr(refined, "float_ops")]
    with pytest.raises(RuntimeError, match=r"refined with codes -15\.\.15 in channels"):
        new(kind, x, weights=weights).load_state_dict(refined.state_dict())


def test_bad_values_and_shapes_are_refused(case):
    *_, refined, fresh, _ = case
    changes = [
        torch.zeros_like,
        torch.neg,
        lambda t: t * torch.nan,
        lambda t: t[:1],
        lambda t: t[None],
    ]
    for name, change in itertools.product(["input_factors", "column_factors"], changes):
        state = state_of(refined)
        key = next(each for each in state if each.endswith(name))
        with pytest.raises(RuntimeError, match=f"{key} must be"):
            fresh.load_state_dict(state | {key: change(state[key])})
    key = next(each for each in state if each.endswith("offsets"))
    for offsets in state[key][:1], state[key].float(), state[key].flatten():
        with pytest.raises(RuntimeError, match=f"{key} must be"):
            fresh.load_state_dict(state | {key: offsets})


def test_the_codes_and_the_public_factors_give_the_layers_result():
    x = correlated(512, 16) * LOUD
    model = prepared("prepare", two_readers(), x, weights=5)
    assert model.gate.input_factors.equal(torch.ones(16))
    layer = qdq.refine(model, x.split(128)).gate
    weight, bias = (each.dequantize() for each in layer.integer_parameters())
    inputs = layer.input_quantizer(x * layer.input_factors)
    assert layer.input_factors[0] < 0.25
    assert nn.functional.linear(inputs, weight, bias).equal(layer(x))
    layer.input_quantizer.enabled = False
    assert layer.input_quantizer(x) is x


def test_a_model_that_was_prepared_without_data():
    model, x = two_readers(), torch.randn(4, 16)
    expected = qdq.prepare(model, activations=None)(x)
    for fill in lambda m: m.to_empty(device="cpu"), lambda m: m:
        empty = fill(qdq.prepare(copy.deepcopy(model).to("meta"), activations=None))
        empty.load_state_dict(model.state_dict(), assign=empty.gate.weight.is_meta)
        assert empty.cpu()(x).equal(expected)


def test_other_floats_straight_after_shards_drop_the_rounding(case):
    _, _, refined, loaded, _ = case
    state = refined.state_dict()
    for has_refinement in True, False:
        shard = {
            key: each for key, each in state.items() if ("refinement" in key) == has_refinement
        }
        loaded.load_state_dict(shard, strict=False)
    assert "offsets" in refinements(copy.deepcopy(loaded))
    torch.manual_seed(1)
    loaded.load_state_dict(two_readers().state_dict(), strict=False)
    assert "offsets" not in refinements(loaded)


def test_a_tied_weight_that_is_stored_under_its_other_name():
    x, other = tokens(256), LanguageModel().state_dict()
    model = qdq.refine(prepared("prepare", LanguageModel(), x, weights=4), x.split(64))
    assert "offsets" in refinements(model.head)
    del other["head.weight"]
    model = copy.deepcopy(model)
    model.load_state_dict(other, strict=False)
    assert "offsets" not in refinements(model.head)
    assert "offsets" in refinements(qdq.refine(qdq.calibrate(model, [x]), x.split(64)).head)


def test_half_of_an_equalized_pair_of_a_graph_is_refused():
    model, x = lopsided(lambda m, x: m.second(m.first(x).relu())), correlated(16, 3, 8, 8)
    plain = prepared("prepare_graph", model, x, weights=qdq.WeightSpec(8, per_channel=False))
    refined = qdq.refine(copy.deepcopy(plain), x.split(4), methods="equalization")
    first = {key: each for key, each in plain.state_dict().items() if key.startswith("first.")}
    refined.load_state_dict(first, strict=False)
    with pytest.raises(RuntimeError, match="Only a part of what refine found"):
        refined(x)


def test_ranges_without_any_refinement_are_those_of_an_unrefined_model():
    """As in format 0.2."""
    model, x = lopsided(lambda m, x: m.second(m.first(x).relu())), correlated(16, 3, 8, 8)
    del model.third
    plain = prepared("prepare", model, x, weights=qdq.WeightSpec(8, per_channel=False))
    refined = qdq.refine(copy.deepcopy(plain), x.split(4))
    assert "row_factors" in refinements(refined)
    refined.load_state_dict({k: v for k, v in plain.state_dict().items() if "refinement" not in k})
    assert refined(x).equal(plain(x))
