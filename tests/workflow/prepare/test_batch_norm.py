"""What fold_batch_norm folds, and what it must leave."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_qdq as qdq
from models import (
    Residual,
    assert_state_is,
    state_of,
    with_random_statistics,
)
from support import assert_same_bits


def test_batch_norm_folds():
    model, x = with_random_statistics(Residual()), torch.randn(2, 3, 6, 6)
    folded = qdq.fold_batch_norm(model.train(), x)
    assert [type(folded.stem_norm), type(folded.branch_norm)] == [nn.Identity] * 2
    assert folded.training
    torch.testing.assert_close(folded(x), model.eval()(x))


def test_batch_norm_folds_into_a_grouped_transposed_convolution():
    model = nn.Sequential(nn.ConvTranspose1d(4, 6, 3, groups=2), nn.BatchNorm1d(6))
    model, x = with_random_statistics(model), torch.randn(2, 4, 5)
    folded = qdq.fold_batch_norm(model, x)
    assert isinstance(folded[1], nn.Identity)
    torch.testing.assert_close(folded(x), model(x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m[1](y := m[0](x)) + y,
        lambda m, x: (m[1](y := m[0](x)), y),
        lambda m, x: m[1](m[0](x).relu_()),
        lambda m, x: m[1](m[0](x).add_(1)),
        lambda m, x: m[1](m[0](x)) + m[1](x),
        lambda m, x: m[1](m[0](x)) + m[0](x),
        lambda m, x: m[0](m[1](x)),
    ],
)
def test_batch_norm_that_is_not_the_only_reader_stays(forward):
    model = with_random_statistics(nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)))
    folded = qdq.fold_batch_norm(model, torch.randn(3, 2, 4), forward=forward)
    assert_state_is(folded, state_of(model))


def pair():
    return with_random_statistics(nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4)))


class Centred(nn.Conv1d):
    def _conv_forward(self, input, weight, bias):
        return super()._conv_forward(input, weight - weight.mean(), bias)


class AlwaysTraining(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(True)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda m: m[1].register_forward_hook(lambda _, args, y: y * 2),
        lambda m: m[1].register_forward_pre_hook(lambda _, args: args[0] + 1),
        lambda m: m[1].register_full_backward_hook(lambda *_: None),
        lambda m: m[0].register_forward_hook(lambda *_: None),
        lambda m: setattr(m[1], "forward", lambda x: nn.BatchNorm1d.forward(m[1], x).relu()),
        lambda m: m.__setitem__(0, Centred(3, 4, 3)),
        lambda m: m.__setitem__(1, AlwaysTraining(4)),
    ],
    ids=["hook", "pre_hook", "backward_hook", "convolution_hook", "forward", "centred", "training"],
)
def test_layers_that_do_more_than_usual_stay(spoil):
    model, x = pair(), torch.randn(2, 3, 6)
    spoil(model)
    expected = model(x)
    qdq.fold_batch_norm(model, x, inplace=True)
    assert isinstance(model[1], nn.BatchNorm1d)
    assert_same_bits(model(x), expected)


@pytest.mark.parametrize(
    ("convolution", "shape"), [(nn.Conv1d(3, 4, 3), (3, 6)), (nn.Conv2d(3, 4, 3), (3, 6, 9))]
)
def test_unbatched_input_stays(convolution, shape):
    model = with_random_statistics(nn.Sequential(convolution, nn.BatchNorm1d(4)))
    x = torch.randn(shape)
    assert_same_bits(qdq.fold_batch_norm(model, x)(x), model(x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: functional.conv_transpose1d(m(x), m[0].weight),
        lambda m, x: m(x) * m[1].weight[:, None],
        lambda m, x: (m(x), m[1].running_mean),
    ],
    ids=["tied_decoder", "gain", "statistics"],
)
def test_tensors_that_something_else_reads_stay(forward):
    model = pair()
    folded = qdq.fold_batch_norm(model, torch.randn(2, 3, 6), forward=forward)
    assert_state_is(folded, state_of(model))


def test_batch_norm_that_is_reached_through_a_plain_list():
    class Listed(nn.Sequential):
        def forward(self, x):
            return self.steps[1](self.steps[0](x)) * self[1].num_features

    model, x = Listed(*pair()).eval(), torch.randn(2, 3, 6)
    model.steps = list(model)
    folded = qdq.fold_batch_norm(model, x)
    assert list(folded.state_dict()) == ["0.weight", "0.bias"]
    torch.testing.assert_close(folded(x), model(x))


def test_weight_that_would_overflow_stays():
    model, x = pair().half(), torch.randn(2, 3, 6).half() / 1000
    model[0].weight.data.fill_(9000)
    model[1].running_var.fill_(1e-3)
    assert_same_bits(qdq.fold_batch_norm(model, x)(x), model(x))
