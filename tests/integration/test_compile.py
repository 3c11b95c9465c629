"""opcheck, torch.compile and torch.export."""

import numpy as np
import pytest
import torch

import torch_qdq as qdq
from op_table import DIFFERENTIABLE_OPS, each_op, each_op_and_dtype, random_data
from support import assert_same_bits, assert_values, column_major, gradients, with_gaps

ops = torch.ops.torch_qdq
pytestmark = pytest.mark.usefixtures("fresh_compiler")


def finite(tensor):
    # opcheck takes NaN for a difference.
    return tensor.nan_to_num(0, 9, -9) if tensor.is_floating_point() else tensor


class Calls(torch.nn.Module):
    """Makes all the calls of a list of samples, on the tensors that it is given."""

    def __init__(self, function, samples):
        super().__init__()
        self.function = function
        self.options = [
            ([arg for arg in sample.args if isinstance(arg, torch.dtype)], sample.kwargs)
            for sample in samples
        ]

    def forward(self, tensors):
        return [
            self.function(*each, *dtype, **kwargs)
            for each, (dtype, kwargs) in zip(tensors, self.options, strict=True)
        ]


def tensors_of(samples):
    return [[arg for arg in sample.args if isinstance(arg, torch.Tensor)] for sample in samples]


def tracked_samples(op, dtype, device, shape=(3, 5, 7)):
    return [op.requiring_grad(sample.to(device)) for sample in op.typical_samples(dtype, shape)]


def assert_like_eager(op, traced, samples):
    outputs = traced(tensors_of(samples))
    for output, sample in zip(outputs, samples, strict=True):
        assert_same_bits(output, sample(op.function), sample)
    if not op.differentiable:
        return
    grads = [torch.randn_like(output) for output in outputs]
    tracked = [tensor for each in tensors_of(samples) for tensor in each if tensor.requires_grad]
    expected = [
        gradient
        for sample, grad in zip(samples, grads, strict=True)
        for gradient in gradients(sample(op.function), sample.args, grad).values()
    ]
    assert_same_bits(torch.autograd.grad(outputs, tracked, grads), expected)


@each_op()
def test_opcheck(op, dtype, device):
    samples = tracked_samples(op, dtype, device)
    for sample, lay_out in zip(samples, [column_major, with_gaps] * len(samples), strict=False):
        sample = op.requiring_grad(sample.map(lambda t, f=lay_out: f(finite(t.detach()))))
        torch.library.opcheck(op.overload(sample), sample.args, sample.kwargs)


@each_op_and_dtype()
def test_opcheck_without_gradients(op, dtype, device):
    sample = next(op.typical_samples(dtype)).to(device).map(finite)
    torch.library.opcheck(op.overload(sample), sample.args, sample.kwargs)


def test_opcheck_of_backward_ops(device):
    grad, x = torch.randn(3, 4, device=device), column_major(torch.randn(3, 4, device=device))
    scale = column_major(torch.rand(3, 2, device=device) + 0.1)
    fake_options = (None, -8, 7, 1, 2, "HALF_UP", False)
    for op, args in [
        (ops._quantize_and_dequantize_backward, (grad, x, -scale, scale, 1, 2)),
        (ops._dequantize_affine_backward, (grad, x.to(torch.int8), scale, None, 1, 2)),
        (ops._fake_quantize_affine_backward, (grad, x, scale, *fake_options, True)),
        (ops._fake_quantize_affine_backward, (grad, x, scale, *fake_options, False)),
    ]:
        torch.library.opcheck(op.default, args)


@each_op()
def test_compile(op, dtype, device):
    samples = tracked_samples(op, dtype, device)
    assert_like_eager(op, torch.compile(Calls(op.function, samples), fullgraph=True), samples)


@each_op()
def test_compile_once_for_dynamic_shapes(op, dtype, device):
    samples = tracked_samples(op, dtype, device)
    compiled = torch.compile(Calls(op.function, samples), fullgraph=True, dynamic=True)
    assert_like_eager(op, compiled, samples)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(op, compiled, tracked_samples(op, dtype, device, (6, 11, 9)))


@each_op(DIFFERENTIABLE_OPS)
def test_compiled_raw_op_is_differentiable(op, dtype, device):
    samples = tracked_samples(op, dtype, device)
    compiled = torch.compile(Calls(op.packet, samples), fullgraph=True, backend="aot_eager")
    assert_like_eager(op, compiled, samples)


@each_op()
@pytest.mark.parametrize("strict", [False, True])
def test_export_has_one_node_per_call_and_stays_trainable(op, dtype, strict, device):
    samples = tracked_samples(op, dtype, device)
    program = torch.export.export(
        Calls(op.function, samples), (tensors_of(samples),), strict=strict
    )
    targets = [node.target for node in program.graph.nodes if "torch_qdq" in str(node.target)]
    assert targets == [op.overload(sample) for sample in samples]
    assert_like_eager(op, program.module(), samples)


class WithPlainParameters(torch.nn.Module):
    scales = np.array([0.1, 0.2, 0.3])

    def forward(self, x):
        codes = qdq.quantize_affine(x, [0.1, 0.2, 0.3], [1, 2, 3], axis=1)
        return (
            qdq.quantize_and_dequantize(x, -1, 0.7),
            qdq.fake_quantize_affine(x, 0.1, 3),
            qdq.dequantize_affine(codes, self.scales, 2, axis=1, dtype=torch.float64),
            qdq.numeric_verify(codes, x, debug_mode=True),
            *qdq.quantize(x, -0.3, [1, 2, 3], torch.uint8, axis=1),
        )


@pytest.mark.parametrize("dynamic", [False, True])
def test_numbers_lists_and_arrays_compile(dynamic, device):
    model, x = WithPlainParameters(), random_data((4, 3), torch.float64).to(device)
    assert_same_bits(torch.compile(model, fullgraph=True, dynamic=dynamic)(x), model(x))


def test_export_with_plain_parameters_and_a_dynamic_batch(device):
    model, x = WithPlainParameters(), random_data((9, 3), torch.float64).to(device)
    program = torch.export.export(model, (x[:4],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert_same_bits(program.module()(x), model(x))


def test_compiled_function_follows_a_changing_number(device):
    compiled = torch.compile(qdq.fake_quantize_affine, fullgraph=True)
    x = torch.randn(50, dtype=torch.float64, device=device) * 20
    for zero_point in range(1, 13):  # More than the limit on recompiles.
        scale = zero_point / 10
        expected = qdq.fake_quantize_affine(x, scale, zero_point)
        assert_same_bits(compiled(x, scale, zero_point), expected)


def test_compiled_number_keeps_the_sign_of_zero():
    def step_of(zero):
        codes = torch.ones(1, dtype=torch.uint8)
        return qdq.dequantize(codes, zero, zero, mode="SCALED", narrow_range=False)

    assert_values(torch.compile(step_of, fullgraph=True)(-0.0), [-0.0])


def test_strict_export_refuses_an_array():
    with pytest.raises(Exception, match="scale must be a tensor, a number or a list"):
        torch.export.export(WithPlainParameters(), (torch.ones(4, 3),), strict=True)


def test_range_of_a_trained_weight_compiles():
    def model(weight):
        return weight * 2, *qdq.quantize(weight, weight.min(), weight.max(), torch.int8)

    weight = torch.tensor([1.0, 3.0], requires_grad=True)
    compiled = torch.compile(model, fullgraph=True)
    compiled(weight)[0].sum().backward()
    assert_values(weight.grad, [2, 2])
    with pytest.raises(NotImplementedError, match="not differentiable in min_range"):
        compiled(weight)[3].backward()


def test_compiled_graph_still_checks_values():
    compiled = torch.compile(qdq.fake_quantize_affine, fullgraph=True)
    with pytest.raises(ValueError, match="scale must be positive"):
        compiled(torch.ones(2), torch.tensor(-1.0))


class Verified(torch.nn.Module):
    def forward(self, codes, x):
        qdq.numeric_verify(codes, x * 2)
        return x + 1


def exported(model, *args):
    return torch.export.export(model, args).run_decompositions().module()


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    "trace", [lambda model, *args: torch.compile(model, fullgraph=True), exported]
)
def test_unused_verify_still_runs(trace, requires_grad, device):
    codes = torch.zeros(2, dtype=torch.int8, device=device)
    x = torch.ones(2, device=device, requires_grad=requires_grad)
    traced = trace(Verified(), codes, x)
    assert_values(traced(codes, x), [2, 2])
    with pytest.raises(RuntimeError, match="Mismatch"):
        traced(codes + 99, x)


@pytest.mark.parametrize(
    ("options", "is_one_graph"),
    [
        ({"num_bits": np.int64(4)}, True),
        ({"axis": np.int64(1), "block_size": np.int64(3)}, True),
        # Dynamo does not know the values of these types while it traces.
        ({"num_bits": np.int32(4), "narrow_range": np.bool_(True)}, False),
    ],
)
def test_numpy_scalars_as_options(options, is_one_graph):
    def quantize(x):
        return qdq.quantize_and_dequantize(x, **options)

    x = torch.randn(4, 8)
    compiled = torch.compile(quantize, fullgraph=is_one_graph, backend="aot_eager")
    assert_same_bits(compiled(x), quantize(x))
    options = {
        name: type(value)(value + 1 - 2 * (name == "axis")) for name, value in options.items()
    }
    assert_same_bits(compiled(x), quantize(x))
