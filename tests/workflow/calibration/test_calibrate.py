"""The ranges that calibrate finds, and the batches that it takes."""

import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_qdq as qdq
from models import Residual, assert_state_is, calibrate, perceptron, quantized, state_of
from support import INF, NAN, assert_same_bits
from torch_qdq.nn import FakeQuantize, QuantizeAndDequantize

each_method = pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])


def range_of(*batches, num_bits=8, **options):
    module = calibrate(QuantizeAndDequantize(num_bits).to(batches[0].device), *batches, **options)
    return module.input_min.item(), module.input_max.item()


def test_minmax_ignores_values_that_are_not_finite(device):
    batches = [[-1.5, INF], [NAN, NAN], [], [-INF, 4]]
    assert range_of(*(torch.tensor(each, device=device) for each in batches)) == (-1.5, 4)


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_percentile_is_the_quantile(size, device):
    x = (torch.randn(200_000, device=device) + 1) * size
    expected = x.cpu().quantile(torch.tensor([0.01, 0.99])).tolist()
    spoiled = torch.cat([x, x.new_tensor([NAN, INF] * 9999)])
    found = range_of(spoiled, method="percentile", percentile=99)
    assert found == pytest.approx(expected, rel=0.005, abs=0)
    assert range_of(x, method="percentile", percentile=100) == (x.min().item(), x.max().item())


@pytest.mark.parametrize("num_bits", [2, 4, 8])
def test_mse_is_as_good_as_a_search(num_bits):
    x = torch.distributions.Laplace(0.5, 1).sample([50_000])

    def error(module):
        return (module(x) - x).square().mean()

    fractions = torch.linspace(0.1, 1, 19)
    candidates = ((x.min() * a, x.max() * b) for a in fractions for b in fractions)
    best = min(error(FakeQuantize(num_bits).set_range(*each)) for each in candidates)
    assert error(calibrate(FakeQuantize(num_bits), x, method="mse")) < best * 1.03


@each_method
def test_order_and_size_of_batches_do_not_matter(method):
    x = torch.randn(3000) ** 3
    assert range_of(x, method=method) == range_of(*x.sort().values.split(70), method=method)


@each_method
def test_each_channel_has_its_own_range(method, device):
    x = torch.randn(500, 3, 2, device=device) * torch.tensor([[1], [0], [50]], device=device)
    module = calibrate(QuantizeAndDequantize(axis=1, range_shape=3).to(device), x, method=method)
    found = list(zip(module.input_min.tolist(), module.input_max.tolist(), strict=True))
    assert found == [range_of(x[:, channel], method=method) for channel in range(3)]


@each_method
def test_no_batch_is_kept(method):
    alive = []

    def batches():
        for _ in range(6):
            assert sum(each() is not None for each in alive) <= 2
            batch = torch.randn(4, 8)
            alive.append(weakref.ref(batch))
            yield batch

    qdq.calibrate(qdq.prepare(perceptron()), batches(), method=method, progress=False)
    assert len(alive) == 6


def test_kinds_of_batch_agree():
    model, x = perceptron(), torch.randn(6, 8)
    expected = state_of(quantized(model, x))
    for batches in [(x,)], [{"input": x}], DataLoader(x, 6), DataLoader(TensorDataset(x), 6):
        assert_state_is(qdq.calibrate(qdq.prepare(model), batches, progress=False), expected)
    labelled = DataLoader(TensorDataset(x, torch.arange(6)), 6)
    with pytest.raises(TypeError, match=r"forward=lambda model, batch: model\(batch\[0\]\)"):
        qdq.calibrate(qdq.prepare(model), labelled)
    prepared = qdq.calibrate(qdq.prepare(model), labelled, forward=lambda m, batch: m(batch[0]))
    assert_state_is(prepared, expected)


def test_labels_taken_for_a_second_argument_get_the_advice():
    model = nn.Sequential(FakeQuantize())
    model.forward = lambda x, mask=None: model[0](x * mask)
    with pytest.raises(RuntimeError, match="forward=lambda"):
        calibrate(model, (torch.ones(2, 3), torch.ones(2)))


def test_only_ranges_change():
    model = qdq.prepare(Residual())
    model.head.eval()
    before = state_of(model)
    calibrate(model, torch.randn(2, 3, 4, 4))
    changed = [name for name, now in model.state_dict().items() if not now.equal(before[name])]
    assert changed
    assert all("input_quantizer" in name for name in changed)
    assert (model.stem_norm.training, model.head.training) == (True, False)


def test_calibrating_again_starts_afresh():
    module = calibrate(FakeQuantize(learn_range=True), torch.tensor([100.0]))
    module.log_gain.data += 1
    assert calibrate(module, torch.tensor([255.0])).grid()[0] == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_failure_changes_nothing(error):
    x = torch.randn(4, 8)
    model = quantized(perceptron(), x)
    state, output = state_of(model), model(x)

    def batches():
        yield x * 9
        raise error

    with pytest.raises(error):
        qdq.calibrate(model, batches())
    assert_state_is(model, state)
    assert_same_bits(model(x), output)
    assert all(each.training and not each._forward_hooks for each in model.modules())


def test_layer_that_saw_no_data_is_named_and_raises():
    model = qdq.prepare(nn.ModuleDict({"used": nn.Linear(2, 2), "spare": nn.Linear(2, 2)}))
    with pytest.warns(UserWarning, match=r"saw no data: 'spare'\."):
        calibrate(model, torch.ones(2), forward=lambda m, x: m["used"](x))
    with pytest.raises(RuntimeError, match="layer 'spare' has no range"):
        model["spare"](torch.ones(2))


def test_output_that_only_a_relu_reads_has_the_next_inputs_grid():
    x = torch.randn(2, 3, 6, 6)
    model = quantized(qdq.fold_batch_norm(Residual(), x), x, outputs=True)
    assert_same_bits(model.stem.output_quantizer.grid(), model.branch.input_quantizer.grid())
    assert model.branch.output_quantizer.zero_point > 0


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: types.SimpleNamespace(logits=(y := m[0](x)), other=y.relu()),
        lambda m, x: m[0](x).relu() if len(x) == 9 else m[0](x) + 1,
        lambda m, x: m(x).relu().sum(),
    ],
    ids=["returned", "read_in_a_later_batch", "returned_to_forward"],
)
def test_output_that_more_than_a_relu_reads_keeps_its_negative_codes(forward):
    model = qdq.prepare(nn.Sequential(nn.Linear(8, 8)), outputs=True)
    calibrate(model, torch.randn(9, 8), torch.randn(5, 8), forward=forward)
    assert model[0].output_quantizer.zero_point > 50


def test_layer_that_saw_only_zeros_is_named():
    model = perceptron()
    model[0].bias.data.fill_(-99)
    with pytest.warns(UserWarning, match="saw only zeros: '2'"):
        quantized(model, torch.randn(4, 8))


class Auxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        y = self.body(x)
        return (y, self.head(y)) if self.training else y


def test_head_that_runs_only_in_training():
    model, x = qdq.prepare(Auxiliary()), torch.randn(64, 8) * 3
    with pytest.warns(UserWarning, match="saw no data: 'head'.*train_mode=True.*overrides"):
        calibrate(model, x)
    with pytest.raises(
        RuntimeError, match=r"layer 'head' has no range.*train_mode=True.*overrides"
    ):
        model(x)
    model.body[0].reset_running_stats()
    body, random_state = state_of(model.body), torch.get_rng_state()
    calibrate(model, x, train_mode=True)
    assert_state_is(model.body, body)
    assert torch.get_rng_state().equal(random_state)
    assert model(x)[1].shape == (64, 2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": perceptron()}, ValueError, "model has no quantizers"),
        ({"model": FakeQuantize(axis=0, range_shape=2)}, ValueError, "has 3 channels along axis 0"),
        ({"model": FakeQuantize().to("meta")}, ValueError, "on the meta device"),
        ({"batches": []}, ValueError, "batches is empty"),
        ({"batches": torch.ones(3)}, TypeError, r"pass \[batch\]"),
        ({"batches": 3}, TypeError, "batches must be iterable"),
        ({"batches": ["text"]}, TypeError, "batches has a str"),
        ({"batches": [torch.arange(3)]}, TypeError, "needs floats"),
        ({"batches": [torch.tensor([NAN])]}, ValueError, "no finite value"),
        ({"method": "entropy"}, ValueError, "method must be 'minmax', 'percentile' or 'mse'"),
        ({"percentile": 0.999}, ValueError, "percentile must be over 50"),
        ({"forward": "call"}, TypeError, "forward must be callable"),
    ],
)
def test_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        qdq.calibrate(**{"model": FakeQuantize(), "batches": [torch.ones(3)]} | arguments)
