"""A prepared model in the rest of PyTorch, and how well it trains."""

import copy
import statistics

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_qdq as qdq
from models import assert_state_is, perceptron, quantized, state_of
from support import assert_same_bits, run_python

EVERYTHING = {"learn_ranges": True, "tables": True, "outputs": True}


@pytest.fixture
def x(device):
    return torch.randn(32, 8, device=device)


@pytest.fixture
def model(x):
    return quantized(perceptron(nn.GELU).to(x.device), x, **EVERYTHING)


def gradients_of(model, output):
    return torch.autograd.grad(output.float().square().sum(), list(model.parameters()))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("options", "backend"),
    [
        (EVERYTHING, "inductor"),
        ({"activations": 16, "tables": True, "target": "litert"}, "aot_eager"),
        (
            {"weights": qdq.WeightSpec(4, 3), "activations": qdq.ActivationSpec(per_token=True)},
            "aot_eager",
        ),
    ],
)
def test_compiles_as_one_graph(options, backend, x):
    layers = (
        qdq.nn.QuantizeAndDequantize(learn_range=True),
        perceptron(nn.GELU),
        qdq.nn.NumericVerify(),
    )
    model = quantized(nn.Sequential(*layers).to(x.device), x, **options)
    actual, expected = torch.compile(model, fullgraph=True, backend=backend)(x), model(x)
    torch.testing.assert_close(actual, expected)
    found, wanted = gradients_of(model, actual), gradients_of(model, expected)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(model, x, use_reentrant):
    state, expected = state_of(model), gradients_of(model, model(x.requires_grad_()))
    checkpoint(model, x, use_reentrant=use_reentrant).square().sum().backward()
    assert_same_bits([each.grad for each in model.parameters()], expected)
    assert_state_is(model, state)


def test_trains_under_autocast(model, x):
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(30):
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16):
            output = model(x)
            assert model[0].input_quantizer.grid()[0].dtype == torch.float32
        losses.append(output.float().square().mean())
        losses[-1].backward()
        optimizer.step()
    assert output.dtype == torch.bfloat16
    assert losses[-1] < losses[0] / 5


def test_bfloat16_model_keeps_float32_scales(model, x):
    expected = model(x)
    actual = model.to(torch.bfloat16)(x.bfloat16())
    dtypes = {each.dtype for name, each in model.state_dict().items() if "quantizer" in name}
    assert dtypes == {torch.float32, torch.int32, torch.int64, torch.bool}
    torch.testing.assert_close(actual, expected.bfloat16(), atol=0.03, rtol=0)


def test_survives_state_dict_and_deepcopy(model, x):
    fresh = qdq.prepare(perceptron(nn.GELU).to(x.device), **EVERYTHING)
    fresh.load_state_dict(model.state_dict())
    for other in fresh, copy.deepcopy(model):
        assert_same_bits(other(x), model(x))


@pytest.mark.long
def test_pickle_opens_in_a_new_process(model, x, tmp_path):
    torch.save((model, x, model(x).detach()), tmp_path / "model.pt")
    script = "import torch; m, x, y = torch.load(%r, weights_only=False); print(m(x).equal(y))"
    assert run_python("-c", script % str(tmp_path / "model.pt")).stdout == "True\n"


@pytest.mark.long
@pytest.mark.slow
def test_digits_at_two_bits():
    recipe = pytest.importorskip("digits_recipe", reason="needs scikit-learn")
    torch.set_num_threads(1)
    training, test = recipe.load()
    accuracies = {False: [], True: []}
    for seed in range(3):
        torch.manual_seed(seed)
        model = recipe.train(recipe.network(), training, 20, 5e-3)
        for learn, found in accuracies.items():
            options = {"weights": 2, "activations": 2, "learn_ranges": learn}
            prepared = quantized(model, training.images[:256], **options)
            found.append(recipe.accuracy(recipe.train(prepared, training, 10, 2e-3), test))
    fixed, learned = map(statistics.mean, accuracies.values())
    print(f"Trained: {fixed:.1%}, and with learned ranges {learned:.1%}")
    assert fixed >= 0.94
    assert learned >= 0.95
