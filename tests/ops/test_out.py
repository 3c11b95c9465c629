"""`out=`, with torch's rules."""

import pytest
import torch

import torch_qdq as qdq
from layout_table import LARGE, SMALL, samples_in
from op_table import OPS, Sample, each_op, each_op_and_dtype
from packed_cases import PACKED_OPS
from support import MEMORY_LAYOUTS, as_tuple, assert_same_bits, column_major
from torch_qdq._integration import DEFINITIONS


def called(function, sample, outs):
    out = outs[0] if len(outs) == 1 else tuple(outs)
    return as_tuple(function(*sample.args, **sample.kwargs, out=out))


def zeros_like(results):
    return [torch.zeros_like(each) for each in as_tuple(results)]


@each_op()
@pytest.mark.parametrize("layout", [*MEMORY_LAYOUTS, "empty"])
def test_result_is_written_to_out(op, dtype, layout, device):
    for sample in op.typical_samples(dtype):
        sample = sample.to(device)
        expected, lay_out = (
            sample(op.function),
            MEMORY_LAYOUTS.get(layout, lambda t: t.new_empty(0)),
        )
        outs = [lay_out(each) for each in zeros_like(expected)]
        versions = [each._version for each in outs]
        results = called(op.function, sample, outs)
        assert all(result is out for result, out in zip(results, outs, strict=True))
        assert all(out._version > old for out, old in zip(outs, versions, strict=True))
        assert_same_bits(outs, expected, sample)


@each_op_and_dtype([op for op in OPS if op.name != "quantize"])
def test_in_place(op, dtype, device):
    """The loops write past the end of a short row, which here would spoil the next one's input."""
    checked = 0
    for layout in *SMALL, *list(LARGE)[:: 1 if dtype == torch.float32 else 7]:
        for sample in samples_in(layout, op, dtype):
            sample = sample.to(device)
            expected = as_tuple(sample(op.function))
            if expected[0].dtype == dtype:
                input = sample.args[0].clone()
                outs = [input, *zeros_like(expected[1:])]
                called(op.function, Sample((input, *sample.args[1:]), sample.kwargs), outs)
                assert_same_bits(outs, expected, sample)
                checked += 1
    assert checked or op.name.endswith(("quantize", "quantize_affine", "verify"))


def test_only_the_packed_ops_have_no_out():
    names = {op.name().partition("::")[2] for op, each in DEFINITIONS.items() if not each.out_op}
    assert {name for name in names if name[0] != "_"} == set(PACKED_OPS)


def test_out_is_written_with_no_other_tensor():
    x, out = torch.randn(1000), torch.empty(1000)
    with torch.profiler.profile(profile_memory=True) as profile:
        qdq.quantize_and_dequantize(x, -1, 1, out=out)
    assert max(abs(each.cpu_memory_usage) for each in profile.events()) < 100


def test_raw_overloads():
    x, out, ops = torch.randn(9), torch.empty(9), torch.ops.torch_qdq
    assert ops.quantize_and_dequantize(x, out=out) is out
    assert_same_bits(out, qdq.quantize_and_dequantize(x))
    ops.quantize_and_dequantize.tensor_bits_out(x, num_bits=torch.tensor(3), out=out)
    assert_same_bits(out, qdq.quantize_and_dequantize(x, num_bits=3))


def test_resizing_keeps_the_memory_format_and_warns_unless_empty():
    x = column_major(torch.randn(3, 4))
    assert qdq.quantize_and_dequantize(x, out=torch.empty(0)).stride() == x.stride()
    with pytest.warns(UserWarning, match="was resized"):
        assert qdq.quantize_and_dequantize(x, out=torch.empty(5)).shape == (3, 4)


def test_negative_bit_views():
    x, out = torch.randn(9), torch._neg_view(torch.zeros(9))
    qdq.quantize_and_dequantize(torch._neg_view(-x), out=out)
    assert_same_bits(out, qdq.quantize_and_dequantize(x))


def inference_tensor(*shape):
    with torch.inference_mode():
        return torch.ones(shape)


@pytest.mark.parametrize(
    ("make_out", "error", "message"),
    [
        (lambda x, scale: torch.ones(8).double(), TypeError, "out must have the result's dtype"),
        (lambda x, scale: torch.ones(3).half(), TypeError, "out must have the result's dtype"),
        (lambda x, scale: torch.ones(1).expand(8), ValueError, "out must have memory for each"),
        (lambda x, scale: x._base[1:], ValueError, "out must not share memory with input unless"),
        (lambda x, scale: scale, ValueError, "out must not share memory with scale"),
        (lambda x, scale: torch.ones(8, requires_grad=True), RuntimeError, "out requires a grad"),
        (lambda x, scale: inference_tensor(8), RuntimeError, "out is an inference tensor"),
    ],
)
def test_bad_out_is_named_and_left_as_it_was(make_out, error, message):
    x, scale = torch.randn(9)[:8], torch.ones(8)
    out = make_out(x, scale)
    before = out.clone()
    with pytest.raises(error, match=message):
        qdq.fake_quantize_affine(x, scale, axis=0, out=out)
    assert_same_bits(out, before)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, out: qdq.quantize_and_dequantize(x, 1, -1, out=out), ValueError, "Invalid"),
        (lambda x, out: qdq.numeric_verify(x.char(), x + 9, out=out), RuntimeError, "Mismatch"),
        (lambda x, out: qdq.quantize_and_dequantize(x, out=[out]), TypeError, "out must be a"),
        (lambda x, out: qdq.fake_quantize_dynamic(x, out=out), TypeError, "a tuple of 3 tensors"),
        (
            lambda x, out: qdq.fake_quantize_dynamic(x, out=(out, torch.ones(()), torch.ones(()))),
            TypeError,
            "zero_point must have",
        ),
        (
            lambda x, out: qdq.quantize_and_dequantize(x.requires_grad_(), out=out),
            RuntimeError,
            "input requires a gradient",
        ),
        (
            lambda x, out: qdq.quantize_and_dequantize(x.to("meta"), out=out),
            ValueError,
            "out must be on the input's device",
        ),
    ],
)
def test_call_that_fails_leaves_out_as_it_was(call, error, message):
    out = torch.ones(8)
    with pytest.raises(error, match=message):
        call(torch.randn(8), out)
    assert_same_bits(out, torch.ones(8))


def test_parameter_is_written_under_no_grad_and_autograd_notices():
    weight = torch.nn.Parameter(torch.randn(8))
    loss, expected = weight.square().sum(), qdq.quantize_and_dequantize(weight)
    with torch.no_grad():
        qdq.quantize_and_dequantize(weight, out=weight)
    assert_same_bits(weight, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Writing(torch.nn.Module):
    def forward(self, x, out):
        codes = qdq.quantize_affine(x, 0.1, out=torch.empty_like(x, dtype=torch.int8))
        qdq.dequantize_affine(codes, 0.1, out=out)
        return torch.ops.torch_qdq.quantize_and_dequantize.out(out + 1, out=torch.empty_like(x))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "tracer",
    [
        lambda model, args: torch.compile(model, fullgraph=True),
        lambda model, args: torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"),
        lambda model, args: torch.export.export(model, args).module(),
        lambda model, args: torch.export.export(model, args).run_decompositions().module(),
        lambda model, args: torch.func.functionalize(model),
        lambda model, args: torch.vmap(model),
    ],
    ids=["inductor", "dynamic", "export", "decomposed", "functionalize", "vmap"],
)
def test_under_a_tracer(tracer):
    x, outs = torch.randn(1, 8), [torch.zeros(1, 8) for _ in range(3)]
    assert_same_bits(tracer(Writing(), (x, outs[0]))(x, outs[1]), Writing()(x, outs[2]))
    assert_same_bits(outs[1], outs[2])
