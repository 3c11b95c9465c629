"""Generated calls: valid ones against the plain reference, and hostile ones for a clear error."""

import os
import re
import time

import pytest
import torch

from op_table import OPS, Sample, each_op, random_data
from packed_cases import FORMATS, INPUTS, check_linear, random_weights
from support import (
    CODES,
    FLOATS,
    INF,
    NAN,
    as_tuple,
    assert_same_bits,
    gradients,
)
from torch_qdq._integration import DEFINITIONS

hypothesis = pytest.importorskip("hypothesis", reason="needs hypothesis")
st = hypothesis.strategies
ops = torch.ops.torch_qdq

generated = hypothesis.settings(
    max_examples=int(os.environ.get("TORCH_QDQ_EXAMPLES", "60")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
shapes = st.lists(st.sampled_from([1, 2, 3, 5, 8, 17, 33, 0]), max_size=4).filter(
    lambda shape: torch.Size(shape).numel() < 20_000
)


def laid_out(draw, tensor):
    """The same values, with any order of dimensions, gaps and storage offset."""
    strides, size = [0] * tensor.dim(), draw(st.sampled_from([1, 1, 2]))
    for dim in draw(st.permutations(range(tensor.dim()))):
        strides[dim] = size
        size *= max(tensor.size(dim), 1) + draw(st.sampled_from([0, 0, 0, 3]))
    offset = draw(st.integers(0, 9))
    return tensor.new_zeros(offset + size).as_strided(tensor.shape, strides, offset).copy_(tensor)


def drawn_options(draw, op, sample):
    """Wider choices than those of the op table."""
    if op.name == "quantize_and_dequantize":
        flags = {name: draw(st.booleans()) for name in ("signed_input", "narrow_range")}
        return flags | {"num_bits": draw(st.integers(1, 61))}
    if op.name == "quantize":
        return {"ensure_minimum_range": draw(st.sampled_from([0.0, 0.01, 1e30]))}
    if op.name == "fake_quantize_affine" and "quant_min" not in sample.kwargs:
        return {
            "quant_min": draw(st.integers(-(2**31), 0)),
            "quant_max": draw(st.integers(7, 2**31 - 1)),
        }
    return {}


def valid_call(draw, op):
    torch.manual_seed(draw(st.integers(0, 2**32)))
    shape, grouping = draw(shapes), {}
    if op.grouping and shape and draw(st.booleans()):
        grouping["axis"] = draw(st.integers(-len(shape), len(shape) - 1))
        if "block_size" in op.grouping and draw(st.booleans()):
            grouping["block_size"] = draw(st.sampled_from([1, 2, 3, 16, 32, 2**63 - 1]))
    samples = list(op.samples(draw(st.sampled_from(op.dtypes)), shape, **grouping))
    sample = samples[draw(st.integers(0, len(samples) - 1))]
    if op.name != "numeric_verify":
        size = draw(st.sampled_from([1, 1, 1e-30, 1e30]))
        sample = sample.map(
            lambda t: t * size if t.dtype.is_floating_point and t.dtype.itemsize > 2 else t
        )
    sample = Sample(sample.args, sample.kwargs | drawn_options(draw, op, sample))
    return sample.map(lambda tensor: laid_out(draw, tensor))


@each_op()
@generated
@hypothesis.given(data=st.data())
def test_valid_call(op, dtype, device, data):
    sample = valid_call(data.draw, op)
    hypothesis.note(sample)
    function = op.overload(sample) if data.draw(st.booleans()) else op.function
    tracked = op.requiring_grad(sample.to(device))
    before = sample.map(torch.clone)
    output = tracked(function)
    assert_same_bits(output, sample(op.reference))
    tensors = [[arg for arg in each.args if torch.is_tensor(arg)] for each in (tracked, before)]
    assert_same_bits(*tensors)
    if op.differentiable and sample.args[0].is_floating_point():
        grad = laid_out(data.draw, random_data(output.shape, output.dtype))
        expected = op.reference_gradients(grad, *sample.args, **sample.kwargs)
        assert_same_bits(gradients(output, tracked.args, grad.to(device))[0], expected[0])


@generated
@hypothesis.given(data=st.data())
def test_valid_packed_linear(device, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**32)))
    blocks = st.integers(1, 70).map(lambda units: 16 * units) | st.integers(1, 40)
    format = FORMATS[draw(st.sampled_from(list(FORMATS)))]
    format = format | {"groups": draw(st.sampled_from(["tensor", "row"]) | blocks)}
    options = INPUTS[draw(st.sampled_from(list(INPUTS)))]
    if "input_block_size" in options:
        options = options | {"input_block_size": draw(blocks)}
    rows, outputs, length = (draw(st.integers(1, most)) for most in (70, 70, 2200))
    x = torch.randn(rows, length).to(draw(st.sampled_from(FLOATS)))
    bias = torch.randn(outputs).to(x.dtype) if draw(st.booleans()) else None
    weights = random_weights(outputs, length, **format)
    check_linear(device, x, weights, options, bias, format, lambda t: laid_out(draw, t))


def hostile_tensors():
    plain = torch.ones(3, 4)
    return [
        *(torch.ones(shape) for shape in [(), (0,), (1,), (7,), (4, 3), (3, 4, 1), (1,) * 9]),
        *(plain.to(each) for each in [*CODES, *FLOATS, torch.bool, torch.int64, torch.complex64]),
        *(torch.tensor(each) for each in [NAN, INF, -1.0, 0.0, 2**62, -(2**63), True, 1j]),
        plain.to(torch.float8_e4m3fn),
        plain.to_sparse(),
        plain.to_sparse_csr(),
        plain.to("meta"),
        torch.nested.nested_tensor([plain, plain[:1]]),
        torch.nested.nested_tensor([plain, plain[:1]], layout=torch.jagged),
        torch.quantize_per_tensor(plain, 1.0, 0, torch.qint8),
    ]


HOSTILE = {
    "int": lambda: [0, -1, 1, 3, 64, -65, 2**31, -(2**31) - 1, 2**62, 2**63 - 1, -(2**63)],
    "float": lambda: [NAN, INF, -INF, -1.0, 1e308],
    "str": lambda: ["", "scaled", "\0", "é" * 999],
    "bool": lambda: [False, True],
    "Tensor": hostile_tensors,
}


def valid_arguments():
    """Yields each op, private ones too, with good arguments for an input of 3x4."""
    for op in OPS:
        for grouping in filter(op.takes, [{}, {"axis": 1}, {"axis": 1, "block_size": 2}]):
            *_, sample = op.samples(op.usual_dtype, (3, 4), **grouping)
            names = (each.name for each in op.packet.default._schema.arguments)
            yield op.overload(sample), dict(zip(names, sample.args, strict=False)) | sample.kwargs
    x, one, four = torch.randn(3, 4), torch.ones(()), torch.ones(4)
    yield ops.quantize_and_dequantize.tensor_bits, {"input": x, "num_bits": torch.tensor(4)}
    # Each has a value that is good only because of another argument.
    yield ops.quantize_and_dequantize.default, {"input": x, "num_bits": 62, "signed_input": False}
    yield ops.quantize_affine.default, {"input": x, "scale": one, "quant_min": -8}
    wide_codes = {"input": x.short(), "scale": one, "zero_point": torch.tensor(1000)}
    yield ops.dequantize_affine.default, wide_codes
    yield ops.numeric_verify.default, wide_codes | {"reference": x, "tolerance": 1e10}
    fit = -8, 7, 1, None, "HALF_UP", False, True
    for op, args in {
        ops._quantize_and_dequantize_backward: (x, x, -four, four, 1, None),
        ops._dequantize_affine_backward: (x, x.char(), four, None, 1, None),
        ops._fake_quantize_affine_backward: (
            x,
            x,
            four,
            None,
            -8,
            7,
            1,
            None,
            "HALF_UP",
            False,
            True,
        ),
        ops._fake_quantize_codebook_backward: (x, x, x[0], four, 1, None, True),
        ops._codebook_gradient: (x, x, x[0], four, 1, None),
        ops._fake_quantize_float_backward: (x, x, four, "e4m3", 1, None),
        ops._fake_quantize_refined: (x, x.char(), torch.ones(len(x)), four, None, None, *fit),
        ops._range_grid: (-one, four, 4, True, 8, False),
        ops._affine_grid: (four, None, 4, -8, 7),
    }.items():
        names = (each.name for each in op.default._schema.arguments)
        yield op.default, dict(zip(names, args, strict=True))
    yield from valid_packed_arguments(x)


def valid_packed_arguments(x):
    codes = torch.ones(3, 4, dtype=torch.int8)
    yield ops.pack_codes.default, {"codes": codes, "num_bits": 4}
    yield ops.unpack_codes.default, {"packed": codes, "num_bits": 4, "length": 7}
    sums = {"input": codes, "packed": codes, "zero_point": codes[:, 0], "input_zero_point": 1}
    yield ops._packed_sums.default, sums
    static = INPUTS["static_uint8"] | {"input_scale": x.std(), "input_zero_point": torch.tensor(9)}
    for format, options in ("uint4_zeros", {}), ("mxfp4", static), ("int8_rows", INPUTS["blocks"]):
        weights = random_weights(4, 4, **FORMATS[format]).arguments()
        yield ops.packed_linear.default, weights | options | {"input": x, "bias": x[0]}
    yield ops._packed_linear_backward.default, weights | {"grad": x, "length": 4}
    yield ops._dequantize_packed.default, weights | {"length": 4, "dtype": torch.float16}


def hostile_values(argument):
    if argument.name == "dtype":
        return [*CODES, *FLOATS, torch.bool, torch.int64, torch.complex64, torch.qint8]
    kind = str(argument.type).removeprefix("Optional[").removesuffix("]")
    return [*HOSTILE[kind](), *[None] * (kind != str(argument.type) or kind == "Tensor")]


def outcome(op, arguments):
    """The message of a refusal, or None."""
    start = time.process_time()
    try:
        for output in as_tuple(op(**arguments)):
            assert isinstance(output, torch.Tensor)
    except (TypeError, ValueError, RuntimeError) as error:
        assert "INTERNAL ASSERT" not in str(error)  # noqa: PT017
        return str(error)
    finally:
        assert time.process_time() - start < 10
    return None


CALLS = list(valid_arguments())
each_call = pytest.mark.parametrize(("op", "valid"), CALLS, ids=[str(op) for op, _ in CALLS])


def test_every_op_has_a_call():
    assert {op for op, _ in CALLS} >= set(DEFINITIONS)


@each_call
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_one_hostile_argument_is_named(op, valid):
    assert outcome(op, valid) is None
    for argument in op._schema.arguments:
        for value in hostile_values(argument):
            message = outcome(op, valid | {argument.name: value})
            is_named = message is None or re.search(rf"\b{argument.name}\b", message)
            assert is_named, f"{argument.name}={value!r}: {message[:300]}"


@each_call
@pytest.mark.filterwarnings("ignore::UserWarning")
@generated
@hypothesis.given(data=st.data())
def test_several_hostile_arguments_do_not_crash(op, valid, data):
    changes = {}
    for argument in data.draw(
        st.lists(st.sampled_from(op._schema.arguments), min_size=2, max_size=4)
    ):
        values = hostile_values(argument)
        changes[argument.name] = values[data.draw(st.integers(0, len(values) - 1))]
    assert outcome(op, valid | changes) != ""
