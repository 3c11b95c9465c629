"""torch.func and forward-mode AD, for every op."""

import itertools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import torch_qdq as qdq
from models import perceptron, quantized
from op_table import DIFFERENTIABLE_OPS, each_op, each_op_and_dtype
from support import as_tuple, assert_same_bits, assert_values

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit.script"),
    pytest.mark.filterwarnings("error:There is a performance drop"),  # vmap's slow fallback.
]
SHAPE = (3, 5, 4)


def samples_of(op, dtype, device):
    by_axis = op.samples(dtype, SHAPE, axis=-2) if op.grouping else []
    for sample in *op.typical_samples(dtype, SHAPE), *by_axis, *op.samples(dtype, ()):
        yield sample.to(device)


def as_function(op, sample, positions):
    """Of the arguments at `positions`."""

    def function(*tensors):
        replaced = dict(enumerate(sample.args)) | dict(zip(positions, tensors, strict=True))
        return op.function(*replaced.values(), **sample.kwargs)

    return function


def differentiable(op, dtype, device):
    """Yields a function and its arguments, all finite so that sums can be compared."""
    for sample in samples_of(op, dtype, device):
        sample = op.requiring_grad(
            sample.map(lambda t: t.nan_to_num(0, 9, -9) if t.is_floating_point() else t)
        )
        positions = [i for i, arg in enumerate(sample.args) if getattr(arg, "requires_grad", False)]
        yield as_function(op, sample, positions), tuple(sample.args[i] for i in positions)


def batch_of(tensor, dim):
    """Three different valid values."""
    if tensor.is_floating_point():
        return torch.stack([tensor, tensor * 2, tensor / 3], dim)
    return torch.stack([(tensor.long() // each).to(tensor.dtype) for each in (1, 2, 3)], dim)


def looped(function, tensors, dim):
    results = (
        as_tuple(function(*each)) for each in zip(*(t.unbind(dim) for t in tensors), strict=True)
    )
    return [torch.stack(each) for each in zip(*results, strict=True)]


def assert_near(actual, expected):
    for ours, theirs in zip(as_tuple(actual), as_tuple(expected), strict=True):
        precision = max(torch.finfo(theirs.dtype).eps * 4, 1e-5)
        torch.testing.assert_close(
            ours, theirs, rtol=precision, atol=precision * theirs.abs().max().item()
        )


@each_op()
def test_vmap_over_any_arguments(op, dtype, device):
    for sample in samples_of(op, dtype, device):
        tensors = [i for i, arg in enumerate(sample.args) if isinstance(arg, torch.Tensor)]
        for positions, dim in zip([tensors, *([i] for i in tensors)], itertools.cycle([0, -1])):
            function = as_function(op, sample, positions)
            batches = [batch_of(sample.args[i], dim) for i in positions]
            assert_same_bits(
                func.vmap(function, dim)(*batches), looped(function, batches, dim), sample
            )


@each_op()
def test_nested_vmap(op, dtype, device):
    for sample in samples_of(op, dtype, device):
        inner = func.vmap(as_function(op, sample, [0]))
        batches = batch_of(batch_of(sample.args[0], 0), 0)
        assert_same_bits(func.vmap(inner)(batches), looped(inner, [batches], 0), sample)


def test_vmap_is_one_call():
    x = torch.randn(8, 5)
    with torch.profiler.profile() as profile:
        func.vmap(qdq.quantize_and_dequantize)(x)
    assert sum(each.name == "torch_qdq::quantize_and_dequantize" for each in profile.events()) < 8


def test_vmap_over_bit_widths():
    x, widths = torch.randn(9), torch.tensor([2, 5])
    actual = func.vmap(lambda bits: qdq.quantize_and_dequantize(x, num_bits=bits))(widths)
    assert_same_bits(actual.unbind(), [qdq.quantize_and_dequantize(x, num_bits=n) for n in (2, 5)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": 1}, "axis 1 is out of range"),
        ({"axis": 0}, "scale must have shape"),
        ({"block_size": 0}, "block_size"),
    ],
)
def test_vmap_judges_shapes_per_sample(options, message):
    with pytest.raises(ValueError, match=message):
        func.vmap(lambda x: qdq.quantize_affine(x, [1.0], **options))(torch.ones(2, 3))


@each_op_and_dtype(DIFFERENTIABLE_OPS)
def test_vjp_is_the_gradient(op, dtype, device):
    for function, args in differentiable(op, dtype, device):
        output, pull_back = func.vjp(function, *args)
        grad = torch.randn_like(output)
        assert_same_bits(pull_back(grad), torch.autograd.grad(function(*args), args, grad))


@each_op(DIFFERENTIABLE_OPS)
def test_per_sample_gradients(op, dtype, device):
    for function, args in differentiable(op, dtype, device):
        gradient = func.grad(
            lambda *args, f=function: f(*args).float().sin().sum(), tuple(range(len(args)))
        )
        batches = [batch_of(each.detach(), 0) for each in args]
        assert_near(func.vmap(gradient)(*batches), looped(gradient, batches, 0))


def forward_mode(function, args, tangents):
    with forward_ad.dual_level():
        duals = (forward_ad.make_dual(a.detach(), t) for a, t in zip(args, tangents, strict=True))
        return forward_ad.unpack_dual(function(*duals))


@each_op(DIFFERENTIABLE_OPS)
@pytest.mark.parametrize("jvp", [func.jvp, forward_mode])
def test_tangent_is_the_transpose_of_the_gradient(op, dtype, jvp, device):
    for function, args in differentiable(op, dtype, device):
        for moving in range(len(args)):

            def of_one(arg, function=function, args=args, moving=moving):
                return function(*args[:moving], arg, *args[moving + 1 :])

            direction = torch.rand_like(args[moving])
            output, tangent = jvp(of_one, (args[moving],), (direction,))
            assert_same_bits(output, function(*args))
            grad = torch.rand_like(output) / 99
            (gradient,) = torch.autograd.grad(function(*args), args[moving], grad)
            terms = tangent.double() * grad
            precision = max(torch.finfo(each.dtype).eps for each in (output, gradient)) * 4 + 1e-6
            assert (
                abs(terms.sum() - (gradient.double() * direction).sum())
                <= terms.abs().sum() * precision
            )


@each_op(DIFFERENTIABLE_OPS)
def test_second_derivatives_agree_in_every_order(op, dtype, device):
    function, args = next(
        each
        for each in [*differentiable(op, dtype, device)][::-1]
        if each[1][0].dim()
        and len(each[1]) > (op.name != "dequantize_affine")
        and all(a.dtype.itemsize >= 4 for a in each[1])
    )
    every = tuple(range(len(args)))

    def loss(*args):
        return function(*args).double().square().sum() / 2

    # The ops are flat in their slopes, so the Hessian is the Jacobian's square.
    jacobians = [
        each.flatten(0, function(*args).dim() - 1).double()
        for each in func.jacrev(function, every)(*args)
    ]
    expected = [torch.tensordot(a, b, ([0], [0])) for a in jacobians for b in jacobians]
    hessians = [
        outer(inner(loss, every), every)(*args)
        for outer, inner in itertools.product([func.jacrev, func.jacfwd], repeat=2)
    ]
    for hessian in *hessians, torch.autograd.functional.hessian(loss, args):
        for block, wanted in zip(itertools.chain(*hessian), expected, strict=True):
            assert_near(block.float(), wanted.float())


def test_tangent_follows_the_gradients_mask():
    x = torch.tensor([0.3, -0.7, 5.0])
    _, tangent = func.jvp(lambda x: qdq.quantize_and_dequantize(x, -1, 1), (x,), (torch.ones(3),))
    assert_values(tangent, [1, 1, 0])


@pytest.mark.parametrize("transform", [func.jacfwd, func.jacrev, func.grad])
def test_derivative_of_a_range_is_refused(transform):
    codes = torch.ones((), dtype=torch.int8)
    with pytest.raises(NotImplementedError, match="not differentiable in min_range"):
        transform(lambda bound: qdq.dequantize(codes, -1, bound))(torch.ones(()))


def test_codes_have_no_tangent():
    def total(x):
        return qdq.quantize(x, -1, 1, torch.int8)[2] + qdq.quantize_affine(x, 0.1)

    assert_values(func.jvp(total, (torch.ones(()),), (torch.ones(()),))[1], 0)


@each_op()
def test_functionalize(op, dtype, device):
    sample = next(samples_of(op, dtype, device))
    assert_same_bits(sample(func.functionalize(op.function)), sample(op.function))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.long
def test_per_sample_gradients_of_a_prepared_model(compiled):
    x = torch.randn(4, 8)
    model = quantized(perceptron(torch.nn.Tanh), x, learn_ranges=True, tables=True)
    parameters = {name: each.detach() for name, each in model.named_parameters()}
    per_sample = func.vmap(
        func.grad(lambda p, x: func.functional_call(model, p, x).sum()), (None, 0)
    )
    if compiled:
        per_sample = torch.compile(per_sample, fullgraph=True, backend="aot_eager")
    found = [each.sum(0) for each in per_sample(parameters, x).values()]
    torch.testing.assert_close(
        found, list(torch.autograd.grad(model(x).sum(), [*model.parameters()]))
    )
