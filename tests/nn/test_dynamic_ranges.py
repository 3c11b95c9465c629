"""FakeQuantize with a range for each call, which is one fused kernel."""

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import quantized
from support import assert_same_bits
from torch_qdq.nn import FakeQuantize, QuantizeAndDequantize

GROUPINGS = {
    "tensor": {"per_call": True},
    "channel": {"per_call": True, "axis": -1},
    "block": {"per_call": True, "axis": -1, "block_size": 4},
    "token": {"per_token": True},
}
each_grouping = pytest.mark.parametrize("grouping", GROUPINGS.values(), ids=GROUPINGS)


@each_grouping
def test_forward_is_one_op(grouping):
    module, x = FakeQuantize(**grouping), torch.randn(6, 10)
    with torch.profiler.profile() as profile:
        module(x)
    outermost = [each.name for each in profile.events() if each.cpu_parent is None]
    assert outermost == ["torch_qdq::fake_quantize_dynamic"]


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("symmetric", [False, True])
def test_calibrated_grid_has_the_same_bits(signed, symmetric, device):
    x, options = (
        torch.randn(999, 3, device=device),
        {"signed": signed, "symmetric": symmetric, "axis": 0},
    )
    static = qdq.calibrate(FakeQuantize(4, range_shape=999, **options).to(device), [x])
    dynamic = FakeQuantize(4, per_call=True, **options)
    assert_same_bits(static.grid()[0], dynamic.grid(x.cpu())[0])
    assert_same_bits(static(x), dynamic(x))


class Scales(nn.Module):
    def __init__(self):
        super().__init__()
        self.quantizer = FakeQuantize(4, axis=0, range_shape=4000, per_call=True, learn_range=True)
        self.quantizer.log_gain.data.uniform_(-1, 1)

    def forward(self, x):
        return self.quantizer.fitted(x)[:2]


@pytest.mark.usefixtures("fresh_compiler")
def test_learned_scale_has_the_same_bits_compiled_and_on_any_device(device):
    model, x = Scales(), torch.randn(4000, 3).bfloat16().float()
    expected = model(x)
    assert_same_bits(model.quantizer.grid(x)[0], expected[1])
    for each in model.to(device), torch.compile(model, fullgraph=True):
        assert_same_bits(each(x.to(device)), expected)


@pytest.mark.long
def test_learned_scale_has_the_same_bits_in_onnx_runtime():
    from onnx_support import run

    model, x = Scales().eval(), torch.randn(4000, 3).bfloat16().float()
    program = torch.onnx.export(model, (x,), verbose=False)
    assert_same_bits(run(program.model_proto, x), model(x))


@each_grouping
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.usefixtures("fresh_compiler")
def test_export_with_any_width(grouping, strict):
    module, sizes = (
        FakeQuantize(**grouping),
        {0: torch.export.Dim("rows"), 2: torch.export.Dim("width")},
    )
    program = torch.export.export(
        module, (torch.randn(5, 2, 12),), dynamic_shapes=(sizes,), strict=strict
    )
    for shape in (3, 2, 7), (2, 2, 3), (9, 2, 100):
        assert_same_bits(program.module()(x := torch.randn(shape)), module(x))


@pytest.mark.long
@each_grouping
def test_onnx_with_any_width(grouping):
    from onnx_support import run

    module, example = FakeQuantize(**grouping).eval(), (torch.randn(5, 2, 12),)
    options = {"dynamic_shapes": ({2: "width"},), "opset_version": 21, "verbose": False}
    model = torch.onnx.export(module, example, **options).model_proto
    for width in 3, 100:
        assert_same_bits(run(model, x := torch.randn(5, 2, width)), module(x))


@pytest.mark.usefixtures("fresh_compiler")
def test_tokens_of_any_width_are_compiled_once():
    module = FakeQuantize(per_token=True)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    compiled(torch.randn(5, 12, requires_grad=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        output = compiled(x := torch.randn(3, 7, requires_grad=True))
    assert_same_bits(output, module(x))
    assert torch.autograd.grad(output.sum(), x)[0].eq(1).all()


@each_grouping
@pytest.mark.usefixtures("fresh_compiler")
def test_export_with_rows_that_the_data_chooses(grouping):
    class Expert(nn.Sequential):
        def forward(self, x):
            return self[0](x[x[:, 0] > 0])

    model, x = Expert(FakeQuantize(**grouping)), torch.randn(9, 6)
    program = torch.export.export(model, (x,)).module()
    for each in x, -x.abs():
        assert_same_bits(program(each), model(each))


@pytest.mark.parametrize("cls", [FakeQuantize, QuantizeAndDequantize])
def test_huge_block_takes_no_memory(cls):
    x = torch.randn(2, 8)
    module = cls(axis=1, block_size=2**60, per_call=True, learn_range=True)
    assert_same_bits(module(x), cls(axis=0, per_call=True)(x))
    assert module.step_sizes(x).shape == x.shape


@pytest.mark.parametrize("per_channel", [False, True])
def test_layer_is_the_same_with_a_hook_on_its_weight_quantizer(per_channel):
    linear, x, seen = nn.Linear(8, 4), torch.randn(5, 8), []
    linear.weight.data[0] = 1e-12
    layer = quantized(linear, x, learn_ranges=True, weights=qdq.WeightSpec(4, None, per_channel))
    layer.weight_quantizer.log_gain.data.uniform_(-0.2, 0.2)
    fused = layer(x)
    layer.weight_quantizer.register_forward_hook(lambda *call: seen.append(call))
    assert_same_bits(hooked := layer(x), fused)
    assert len(seen) == 1
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), [*layer.parameters()]) for y in (fused, hooked))
    )


@pytest.mark.parametrize("method", ["grid", "fit_grid"])
@pytest.mark.parametrize("on_instance", [False, True])
def test_users_own_grid_is_used(method, on_instance):
    def powers_of_two(self, *args):
        scale, zero_point = getattr(FakeQuantize, method)(self, *args)
        return scale.log2().ceil().exp2(), zero_point

    module = type("Own", (FakeQuantize,), {} if on_instance else {method: powers_of_two})(
        per_call=True
    )
    if on_instance:
        setattr(module, method, powers_of_two.__get__(module))
    output = module(torch.tensor([0.0, 100.3, 200.0]))
    assert output.tolist() == [0, 100, 200]
