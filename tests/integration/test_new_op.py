"""An op that the package has never seen joins torch through one record."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad

from support import assert_same_bits
from torch_qdq._groups import spread
from torch_qdq._integration import DEFINITIONS, Derivative, OnnxForm, OpDefinition, register
from torch_qdq.ops import onnx_steps

LIBRARY = torch.library.Library("throwaway", "DEF")


@pytest.fixture(scope="module")
def snap():
    """Rounds down to a multiple of each group's step. Only positive inputs pass a gradient."""

    def kernel(input, step, *, axis=None):
        steps = spread(step, input, axis, None)
        return torch.empty_like(input).copy_((input / steps).floor() * steps)

    LIBRARY.define("snap(Tensor input, Tensor step, *, int? axis=None) -> Tensor")
    LIBRARY.impl("snap", kernel, "CompositeExplicitAutograd")

    def fused(fusion, input, step, **options):
        if fusion.count_groups(input, [step], options) is None:
            return None
        ir = fusion.ops
        return fusion.elementwise(
            lambda x, step: ir.floor(ir.truediv(x, step)) * step, input, [step], options["axis"]
        )

    def in_onnx(input, step, *, axis):
        steps = onnx_steps.spread(step, input, axis)
        return (input / steps).node("Floor") * steps

    definition = OpDefinition(
        torch.ops.throwaway.snap.default,
        parameters=("step",),
        derivative=Derivative(
            backward=lambda ctx, grad: (grad * (ctx.saved_tensors[0] > 0),),
            tangent=lambda ctx, saved, of_input, of_step: of_input * (saved[0] > 0),
        ),
        inductor=fused,
        onnx=OnnxForm(in_onnx),
    )
    call = register(definition)
    yield lambda input, step, *, axis=None: call(input, step, axis)
    del DEFINITIONS[definition.op]


@pytest.fixture(params=["function", "raw_op"])
def function(request, snap):
    return snap if request.param == "function" else torch.ops.throwaway.snap


STEPS = torch.tensor([0.5, 0.25, 2.0])


def expected(x, steps=STEPS):
    return (x / steps[..., None]).floor() * steps[..., None]


def test_autograd(function):
    x = torch.randn(3, 5, requires_grad=True)
    y, slope = function(x, STEPS, axis=0), (x > 0).float()
    assert_same_bits(y, expected(x))
    assert_same_bits(torch.autograd.grad(y.sum(), x), slope)
    assert_same_bits(torch.func.grad(lambda x: function(x, STEPS, axis=0).sum())(x), slope)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), torch.ones(3, 5))
        assert_same_bits(forward_ad.unpack_dual(function(dual, STEPS, axis=0)).tangent, slope)


@pytest.mark.parametrize("batches_steps", [False, True])
def test_vmap_is_one_call(function, batches_steps):
    x, steps = torch.randn(4, 3, 5), torch.rand(4, 3) + 0.1 if batches_steps else STEPS
    batched = torch.vmap(lambda x, s: function(x, s, axis=0), (0, 0 if batches_steps else None))
    with torch.profiler.profile() as profile:
        result = batched(x, steps)
    assert_same_bits(result, expected(x, steps))
    assert sum(event.name == "aten::floor" for event in profile.events()) == 1


@pytest.mark.usefixtures("fresh_compiler")
def test_compile(function):
    x = torch.randn(3, 5, requires_grad=True)
    compiled = torch.compile(lambda x: function(x * 2, STEPS, axis=0), fullgraph=True)
    y, (code, *_) = run_and_get_code(compiled, x)
    assert "= torch.ops.throwaway" not in code
    assert_same_bits(y, expected(x * 2))
    assert_same_bits(torch.autograd.grad(y.sum(), x), (x > 0) * 2.0)


@pytest.mark.long
def test_onnx(function):
    from onnx_support import export, run

    x = torch.randn(3, 5)
    model = export(lambda x: function(x, STEPS, axis=0), x, raw=True)
    assert_same_bits(run(model, x), expected(x))
