"""Depth costs linear time, and a replay gives what whole runs do."""

import collections
import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import torch_qdq as qdq
from models import Forward, assert_state_is, report, state_of
from refinable import KINDS, correlated, prepared, refinements
from torch_qdq.algorithms.refinement import gathering
from torch_qdq.nn.uses import listening
from torch_qdq.run import runner

WEIGHTS = {"weights": 3, "activations": None}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x, notes=None):
        if notes is not None:
            x = x + 0.1 * notes.last
            notes.last = x
        return x + self.down(self.up(x).relu_()) / 2


def stack(depth):
    return nn.Sequential(*(Block() for _ in range(depth)))


def chain(m, x):
    for block in m.blocks:
        x = block(x)
    return x


def with_sums_between(m, x):
    for block in m.blocks:
        x = x + block(x) / 2
    return x


def with_writes_between(m, x):
    for block in m.blocks:
        x = block(x).mul_(0.9)
    return x


def with_skips(m, x):
    first = m.blocks[0](x)
    return m.blocks[3](m.blocks[2](m.blocks[1](first)) + first)


def twice(m, x):
    return chain(m, chain(m, x))


class Notes:
    last = 0


def with_an_object_between(m, x):
    notes = Notes()
    for block in m.blocks:
        x = block(x, notes)
    return x + notes.last


def under_autocast(m, x):
    with torch.autocast("cpu"):
        return chain(m, x).float()


def with_a_call_past_its_block(m, x):
    return chain(m, m.blocks[3].up(x))


SHAPES = [
    *(chain, with_sums_between, with_writes_between, with_skips, twice),
    *(with_an_object_between, under_autocast, with_a_call_past_its_block),
]


def most_uses(function, *args, **options):
    """Of any one weight, and of all."""
    counts = collections.Counter()
    with listening(lambda use: counts.update([use.place])):
        function(*args, **options)
    return max(counts.values()), counts.total()


@pytest.mark.parametrize("kind", KINDS)
def test_gptq_runs_each_block_equally_often_at_any_depth(kind, monkeypatch):
    monkeypatch.setattr(gathering, "_MOST_STATISTICS", 3 * 16 * 16)
    x = correlated(512, 16)
    models = [prepared(kind, stack(depth), x, **WEIGHTS) for depth in (4, 16)]
    shallow, deep = (most_uses(qdq.refine, each, x.split(128), methods="gptq") for each in models)
    assert deep[0] == shallow[0]
    assert all(refinements(each) == {"offsets"} for each in models)


@pytest.mark.parametrize("function", SHAPES)
def test_a_replay_gives_what_whole_runs_do(function, monkeypatch):
    x = correlated(512, 16)
    model = qdq.prepare(Forward(function, blocks=nn.ModuleList(stack(4))), **WEIGHTS)
    found = report(model, x)
    chosen = qdq.choose_precision(model, [x], max_bytes=1500)
    expected = state_of(qdq.refine(copy.deepcopy(model), x.split(128), methods="gptq"))
    monkeypatch.setattr(gathering, "_MOST_STATISTICS", 16 * 16)
    monkeypatch.setattr(runner, "_LEAST_TRIALS_TO_SKIP", 999)
    assert report(model, x) == found
    assert qdq.choose_precision(model, [x], max_bytes=1500) == chosen
    assert_state_is(qdq.refine(model, x.split(128), methods="gptq"), expected)
    assert refinements(model)


@pytest.mark.parametrize("kind", KINDS)
def test_trials_start_from_the_block_that_they_change(kind):
    x = correlated(32, 16)
    model = prepared(kind, stack(12), x, weights=4)
    for function, options in (qdq.report, {}), (qdq.choose_precision, {"max_bytes": 5000}):
        _, uses = most_uses(function, model, [x], **options)
        with mock.patch.object(runner, "_LEAST_TRIALS_TO_SKIP", 999):
            _, of_whole_runs = most_uses(function, model, [x], **options)
        assert uses < 0.7 * of_whole_runs


def test_a_language_model_with_its_cache_and_padding(monkeypatch):
    from held_models import language_model, tokens

    ids, real = tokens(32), torch.arange(16) < torch.randint(8, 17, (32, 1))
    pieces = zip(ids.chunk(4), real.chunk(4), strict=True)
    batches = [{"input_ids": each, "attention_mask": mask} for each, mask in pieces]
    model = qdq.prepare(language_model("llama", num_hidden_layers=6, use_cache=True), **WEIGHTS)
    found, whole = report(model, batches[0]), copy.deepcopy(model)
    fewest, _ = most_uses(qdq.refine, whole, batches, methods="gptq")
    _, skipping = most_uses(report, model, batches[0])
    monkeypatch.setattr(gathering, "_MOST_STATISTICS", 8500)
    monkeypatch.setattr(runner, "_LEAST_TRIALS_TO_SKIP", 999)
    assert report(model, batches[0]) == found
    assert skipping < 0.7 * most_uses(report, model, batches[0])[1]
    assert most_uses(qdq.refine, model, batches, methods="gptq")[0] == fewest + len(batches)
    assert_state_is(model, state_of(whole))


class Sharing(Block):
    def forward(self, x, shared):
        y = super().forward(x)
        return y + shared.setdefault("first", y) / 4


def with_a_dict_between(m, x):
    shared = {}
    for block in m.sharing:
        x = block(x, shared)
    return x


def with_a_relu_in_place(m, x):
    x = m.blocks[0](x)
    for block in m.blocks[1:]:
        x = block(m.relu(x)) + x
    return m.sharing[0](x, {})


@pytest.mark.parametrize("function", [with_a_dict_between, with_a_relu_in_place, chain])
def test_a_block_that_does_more_than_return_is_not_skipped(function, monkeypatch):
    blocks, sharing = nn.ModuleList(stack(5)), nn.ModuleList(Sharing() for _ in range(5))
    model = Forward(function, blocks=blocks, sharing=sharing, relu=nn.ReLU(inplace=True))
    model, x, taps = qdq.prepare(model, **WEIGHTS), correlated(32, 16), {}
    if function is chain:
        model.blocks[1].up.register_forward_hook(lambda *call: taps.update(output=call[-1]))

    def damages():
        options = {"forward": lambda m, x: (m(x), taps.get("output"))}
        return {each.name: each.damage for each in report(model, x, **options).layers}

    found = damages()
    monkeypatch.setattr(runner, "_LEAST_TRIALS_TO_SKIP", 999)
    assert damages() == found


def test_a_pruned_layer_is_no_state_that_prevents_a_replay(monkeypatch):
    monkeypatch.setattr(gathering, "_MOST_STATISTICS", 3 * 16 * 16)
    x, uses = correlated(512, 16), set()
    for depth in 4, 12:
        model = qdq.prepare(stack(depth), **WEIGHTS)
        prune.l1_unstructured(model[0].up, "weight", 0.5)
        uses.add(most_uses(qdq.refine, model, x.split(128), methods="gptq")[0])
    assert len(uses) == 1
