import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torch_qdq as qdq
from models import Forward, calibrate, quantized, report, switched_off

BLOCKS = qdq.WeightSpec(4, block_size=4)
TOKENS = qdq.ActivationSpec(4, per_token=True)


def rounded(weight, inputs=-1, block_size=None):
    axis = inputs % weight.dim()
    options = {"axis": axis, "block_size": block_size or weight.size(axis)}
    return qdq.fake_quantize_dynamic(weight, quant_min=-7, quant_max=7, symmetric=True, **options)[
        0
    ]


def per_token(x, dim=-1):
    options = {"axis": dim, "block_size": x.size(dim)}
    return qdq.fake_quantize_dynamic(x, quant_min=0, quant_max=15, **options)[0]


def owner(function, *shape):
    return Forward(lambda self, x: function(x, self.w), w=nn.Parameter(torch.randn(shape)))


# Each has the weight's axis of inputs. All sizes are 8, so that no shape gives that away.
PRODUCTS = {
    "linear": (lambda x, w: functional.linear(x, w[1]), -1),
    "keywords": (lambda x, w: functional.linear(input=x, weight=w.select(0, 1)), -1),
    "matmul": (lambda x, w: x @ w[torch.tensor(1)], -2),
    "transposed": (lambda x, w: x @ w[1].T, -1),
    "twice transposed": (lambda x, w: x.matmul(w.mT.contiguous().transpose(1, 2)), -2),
    "on the left": (lambda x, w: (w @ x.mT).mT, -1),
    "vector": (lambda x, w: w[0] @ x[0, 0], -1),
    "bmm": (lambda x, w: torch.bmm(x, w.double().float()), -2),
    "gathered": (lambda x, w: torch.bmm(x, w[torch.arange(8) // 2].permute(0, 2, 1)), -1),
    "index_select": (lambda x, w: x @ w.index_select(0, torch.tensor([3])), -2),
    "unbound": (lambda x, w: sum(x @ each for each in w.unbind()), -2),
    "halves": (lambda x, w: x @ w[0].chunk(2)[1].t(), -1),
    "flattened": (lambda x, w: functional.linear(x, w.view(64, 8)), -1),
    "addmm": (lambda x, w: torch.addmm(torch.ones(8), x[0], w[2]), -2),
    "einsum": (lambda x, w: torch.einsum("eti,eio->eto", x, w), -2),
    "einsum, turned": (lambda x, w: torch.einsum("eoi, ...i -> ...eo", [w, x]), -1),
    "grouped": (
        lambda x, w: functional.grouped_mm(x[0], w.mT, offs=torch.arange(1, 9).int()),
        -1,
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("weights", [qdq.WeightSpec(4), BLOCKS], ids=["channels", "blocks"])
def test_ranges_follow_the_axis_that_the_product_sums_over(name, weights):
    (function, inputs), x = PRODUCTS[name], torch.randn(8, 8, 8)
    model = owner(function, 8, 8, 8)
    prepared = qdq.prepare(model, all_weights=True, weights=weights, activations=TOKENS)
    expected = function(per_token(x), rounded(model.w, inputs, weights.block_size))
    torch.testing.assert_close(prepared(x), expected, rtol=1e-6, atol=1e-5)
    prepared(x).backward(grad := torch.randn_like(expected))
    torch.testing.assert_close(prepared.w.grad, torch.autograd.grad(expected, model.w, grad)[0])


def test_a_sum_over_two_axes():
    model, x = owner(lambda x, w: torch.einsum("bhk,hkd->bd", x, w), 3, 4, 5), torch.randn(2, 3, 4)
    expected = x.flatten(1) @ rounded(model.w.flatten(0, 1), 0)
    prepared = qdq.prepare(model, all_weights=True, weights=4, activations=None)
    torch.testing.assert_close(prepared(x), expected)


@pytest.mark.parametrize(
    ("kind", "cls"), [("conv1d", nn.Conv1d), ("conv_transpose1d", nn.ConvTranspose1d)]
)
def test_a_convolution_is_quantized_as_its_layer_would_be(kind, cls):
    model, layer, x = (
        owner(getattr(functional, kind), 4, 4, 3),
        cls(4, 4, 3, bias=False),
        torch.randn(2, 4, 9),
    )
    layer.weight = model.w
    options = {"weights": 4, "activations": TOKENS}
    expected = qdq.prepare(layer, **options)(x)
    torch.testing.assert_close(qdq.prepare(model, all_weights=True, **options)(x), expected)


@pytest.mark.parametrize("format", ["e4m3", "mxfp4", "nvfp4"])
def test_small_floats(format):
    model, x = owner(lambda x, w: x @ w[0], 1, 40, 6), torch.randn(5, 40)
    layer = nn.Linear(40, 6, bias=False)
    layer.weight = nn.Parameter(model.w[0].T)
    options = {"weights": format, "activations": format}
    expected = quantized(layer, x, **options)(x)
    torch.testing.assert_close(quantized(model, x, all_weights=True, **options)(x), expected)


@pytest.mark.parametrize(
    "options", [{}, {"outputs": True}, {"weights": None, "activations": "mxfp4"}]
)
def test_a_layer_gives_the_same_whether_it_is_called_or_read(options):
    def read(self, x):
        return functional.linear(x, self.layers[0].weight, self.layers[0].bias)

    layers, x = nn.ModuleList([nn.Linear(8, 4)]), torch.randn(64, 8)
    expected = quantized(layers[0], x, **options)(x)
    for function in read, lambda self, x: self.layers[0](x):
        model = quantized(Forward(function, layers=layers), x, all_weights=True, **options)
        assert model(x).equal(expected)


def test_a_float_layer_stays_so_beside_a_tied_one():
    model = Forward(lambda self, x: self.b(x), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    model.b.weight, x = model.a.weight, torch.randn(2, 8)
    assert qdq.prepare(model, all_weights=True, overrides={"b": None})(x).equal(model(x))


def test_a_layer_with_a_forward_of_its_own():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = Doubled(8, 4), torch.randn(2, 8)
    prepared = qdq.prepare(layer, all_weights=True, weights=4, activations=None)
    assert prepared(x).equal(2 * functional.linear(x, rounded(layer.weight), layer.bias))


def test_a_list_of_parameters():
    model = Forward(
        lambda self, x: x @ self.w[0] @ self.w[1], w=nn.ParameterList([*torch.randn(2, 8, 8)])
    )
    x = torch.randn(2, 8)
    prepared = qdq.prepare(
        model, all_weights=True, weights=4, activations=None, overrides={"w.1": None}
    )
    torch.testing.assert_close(prepared(x), x @ rounded(model.w[0], 0) @ model.w[1])
    assert [layer.name for layer in report(prepared, x).layers] == ["w.0"]


def test_other_uses_of_a_weight_see_the_float_one():
    model, x = owner(lambda x, w: x @ functional.normalize(w) + w[0], 8, 8), torch.randn(2, 8)
    prepared = qdq.prepare(model, all_weights=True, activations=None)
    assert prepared(x).equal(model(x))
    found = report(prepared, x)
    assert (found.skipped[0].name, found.quantized_share) == ("w", 0)
    assert "entered no product" in found.skipped[0].reason


def test_names_and_shapes_keep_no_weight_in_float():
    members = {"gate": nn.Linear(8, 8), "cls_token": nn.Parameter(torch.randn(1, 1, 8))}
    members["token_mixer"] = nn.Parameter(torch.randn(8, 8))
    model = Forward(lambda m, x: m.gate(x + m.cls_token) @ m.token_mixer, **members)
    x = torch.randn(2, 4, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = report(quantized(model, x, all_weights=True), x)
    assert {layer.name for layer in found.layers} == {"gate", "token_mixer"}
    assert [layer.name for layer in found.skipped] == ["cls_token"]
    with pytest.warns(UserWarning, match="stay in float.*'token_mixer'"):
        qdq.prepare(model)
    with pytest.raises(ValueError, match="matches no layer"):
        qdq.prepare(model, overrides={"token_mixer": 8})


def test_calibrate_names_a_large_weight_that_enters_no_product():
    model = owner(lambda x, w: x @ functional.normalize(w), 8, 8)
    with pytest.warns(UserWarning, match="saw no data: 'w'"):
        quantized(model, torch.randn(2, 8), all_weights=True, activations=None)


ATTENTIONS = {
    "self": ({}, lambda x, y: (x, x, x)),
    "cross": ({"batch_first": True}, lambda x, y: (x, y, y)),
    "three inputs": ({"add_bias_kv": True, "add_zero_attn": True}, lambda x, y: (x, y, -y)),
    "other widths": ({"kdim": 4, "vdim": 4}, lambda x, y: (x, y[..., :4], y[..., 4:])),
}


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_quantizes_the_input_of_each_projection(name, need_weights):
    (options, arrange), x, y = ATTENTIONS[name], torch.randn(5, 5, 8), torch.randn(5, 5, 8)
    attention = nn.MultiheadAttention(8, 2, **options).eval()
    prepared = qdq.prepare(attention, all_weights=True, weights=4, activations=TOKENS)
    out_proj, inner = attention.out_proj.weight.detach().clone(), copy.deepcopy(attention)
    for weight in (each for each in inner.parameters() if each.dim() == 2):
        weight.data = rounded(weight.data)
    inner.out_proj.weight.data = torch.eye(8)
    with torch.no_grad():
        mixed = inner(*map(per_token, arrange(x, y)))[0]
        actual = prepared(*arrange(x, y), need_weights=need_weights)[0]
    torch.testing.assert_close(actual, per_token(mixed) @ rounded(out_proj).T, atol=1e-5, rtol=0)


def test_padding_counts_in_no_projection_and_real_tokens_do():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x, padding = torch.randn(2, 6, 8), torch.arange(6) >= torch.tensor([[6], [2]])
    x[1, 2:], x[0, 5] = 1000, 9
    batch = {"src": x, "src_key_padding_mask": padding}
    attention = calibrate(qdq.prepare(layer, all_weights=True), batch).self_attn
    assert attention.in_proj_weight_quantizers.input_quantizer(
        torch.tensor([1e3])
    ).item() == pytest.approx(9, abs=0.1)


@pytest.mark.parametrize(
    "module",
    [
        nn.LSTM(8, 6, 2, bidirectional=True, proj_size=4),
        nn.GRU(8, 6),
        nn.RNN(8, 6, nonlinearity="relu"),
        nn.LSTMCell(8, 6),
        nn.GRUCell(8, 6),
    ],
    ids=lambda each: type(each).__name__,
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_weights(module):
    prepared, expected = qdq.prepare(module, all_weights=True, weights=4), copy.deepcopy(module)
    for weight in (each for each in expected.parameters() if each.dim() == 2):
        weight.data = rounded(weight.data)
    inputs = [torch.randn(5, 8)]
    if isinstance(module, nn.RNNBase):
        inputs.append(nn.utils.rnn.pack_sequence([torch.randn(5, 8), torch.randn(2, 8)]))
    for x in inputs:
        assert prepared(x)[0].data.equal(expected(x)[0].data)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(2, 8, 6))
        self.attention = nn.MultiheadAttention(6, 2)

    def forward(self, x, scale=1.0):
        x = scale * x @ self.up[0] + functional.linear(x, self.up.mT[1])
        return self.attention(x, x, x)[0]


@pytest.fixture
def experts():
    x = torch.randn(64, 8)
    return quantized(Experts(), x, all_weights=True, weights=4, learn_ranges=True), x


def test_the_module_keeps_its_name_signature_and_parameters(experts):
    model, x = experts
    assert isinstance(model, Experts)
    assert type(model).__name__ == "Experts"
    assert model.load_state_dict(Experts().state_dict()).missing_keys == []
    with pytest.raises(TypeError, match="cannot take a batch"):
        calibrate(model, {"y": x})
    with pytest.raises(ValueError, match="prepared already"):
        qdq.prepare(model)


def test_switched_off_it_is_the_float_model():
    model, x = Experts(), torch.randn(4, 8)
    assert switched_off(qdq.prepare(model, all_weights=True))(x).equal(model(x))


def test_copies_threads_and_transforms_give_the_same(experts):
    model, x = experts
    x = torch.randn(512, 2) @ torch.randn(2, 8) / 3
    qdq.refine(calibrate(model, x), [x], methods="gptq", metric="mse", progress=False)
    fresh = qdq.prepare(Experts(), all_weights=True, weights=4, learn_ranges=True)
    fresh.load_state_dict(model.state_dict())
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(model, [x] * 8))
    outputs += [
        each(x) for each in (fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    ]
    outputs.append(torch.func.functional_call(model, copy.deepcopy(model.state_dict()), x))
    assert all(each.equal(model(x)) for each in outputs)
    assert fresh.up_quantizers.refinement.offsets is not None
    fresh.load_state_dict(Experts().state_dict())
    assert fresh.up_quantizers.refinement.offsets is None


@pytest.mark.long
def test_compile_export_and_checkpointing_give_the_same(experts):
    model, x = experts
    runs = [
        torch.compile(model, fullgraph=torch.__version__ >= (2, 14), backend="aot_eager"),
        torch.export.export(model, (x,)).module(),
        lambda x: checkpoint(model, x, use_reentrant=False),
    ]
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    for run in runs:
        torch.testing.assert_close(run(x), model(x), rtol=0, atol=1e-6)
        torch.testing.assert_close(
            torch.autograd.grad(run(x).sum(), list(model.parameters())), expected
        )


def test_an_interrupt_leaves_no_mode_behind():
    def interrupted(x, w):
        raise KeyboardInterrupt

    model = qdq.prepare(owner(interrupted, 8, 8), all_weights=True)
    with pytest.raises(KeyboardInterrupt):
        model(torch.ones(8))
    assert not torch.overrides.has_torch_function((model.w,))


def test_choose_precision_takes_them(experts):
    model, x = experts
    overrides = qdq.choose_precision(model, [x], max_bytes=200, metric="mse", progress=False)
    assert overrides.keys() == {"up", "attention.in_proj_weight", "attention.out_proj"}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        again = quantized(Experts(), x, all_weights=True, overrides=overrides)
    assert again.up_quantizers.weight_quantizer.num_bits == overrides["up"]["weights"].num_bits


@pytest.mark.parametrize(
    "rows_of", [lambda w: w.flatten(1), lambda w: w.transpose(1, 2).reshape(3, 20)[:, ::2]]
)
def test_axes_that_a_view_merges_share_a_range(rows_of):
    model = owner(lambda x, w: functional.linear(x, rows_of(w)), 3, 4, 5)
    expected = rows_of(rounded(model.w.flatten(1)).view(3, 4, 5))
    prepared = qdq.prepare(model, all_weights=True, weights=4, activations=None)
    assert prepared(torch.eye(expected.size(1))).T.equal(expected)


def test_a_parent_may_slice_its_childs_weight_and_pass_it_in():
    child, x = (
        Forward(lambda m, x, w: x @ w.t(), w=nn.Parameter(torch.randn(6, 8))),
        torch.randn(64, 8),
    )
    model = Forward(lambda m, x: m.child(x, m.child.w.view(2, 3, 8)[1]), child=child)
    prepared = qdq.prepare(model, all_weights=True, weights=4, activations=TOKENS)
    torch.testing.assert_close(prepared(x), per_token(x) @ rounded(child.w)[3:].T)


def test_nested_readers_quantize_an_input_once():
    inner, calls = owner(lambda x, w: x @ w, 8, 8), []
    prepared = qdq.prepare(Forward(lambda m, x: m.inner(x), inner=inner), all_weights=True)
    prepared.inner.w_quantizers.input_quantizer.register_forward_hook(lambda *_: calls.append(1))
    calibrate(prepared, torch.randn(2, 8))
    assert calls == [1]


@pytest.mark.long
def test_a_graph_break_changes_nothing():
    def forward(self, x):
        z = torch.fft.fft(x @ self.w)
        y = z.real - z.imag
        for _ in range(2):
            y = -y if y[0, 0].item() > 0 else y @ self.w.T
        return y

    model, x = Forward(forward, w=nn.Parameter(torch.randn(8, 8))), torch.randn(4, 8)
    prepared = qdq.prepare(model, all_weights=True, weights=4, activations=None)
    assert torch.compile(prepared, backend="eager")(x).equal(prepared(x))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_that_would_recompute_in_float_is_refused(use_reentrant):
    model = owner(lambda x, w: checkpoint(lambda x: x @ w, x, use_reentrant=use_reentrant), 8, 8)
    prepared, x = qdq.prepare(model, all_weights=True, activations=None), torch.randn(2, 8)
    with pytest.raises(NotImplementedError, match="Checkpoint a whole module"):
        prepared(x.requires_grad_())


def test_refine_keeps_the_float_function_of_a_layer_that_is_also_read_transposed():
    model = Forward(lambda m, x: m.layer(x).tanh() @ m.layer.weight, layer=nn.Linear(8, 6))
    x = torch.randn(256, 8) * torch.logspace(-1, 2, 8)
    refined = qdq.refine(quantized(model, x, all_weights=True), [x], metric="mse")
    assert switched_off(refined)(x).equal(model(x))


class Matrix(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        return x @ self.w


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("wrap", "reason"),
    [
        (lambda module: nn.utils.parametrizations.weight_norm(module, "w"), "parametrized"),
        (torch.jit.script, "out of reach"),
    ],
)
def test_a_weight_that_cannot_be_followed_is_named(wrap, reason):
    model = nn.Sequential(wrap(Matrix()), nn.Linear(8, 2))
    with pytest.warns(UserWarning, match="80% of the weights stay in float"):
        prepared = qdq.prepare(model, all_weights=True, activations=None)
    (skipped,) = report(prepared, torch.randn(3, 8)).skipped
    assert skipped.name == "0.w"
    assert reason in skipped.reason
