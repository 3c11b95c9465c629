"""Each op in ONNX Runtime, bit for bit."""

import inspect

import numpy as np
import pytest
import torch

import torch_qdq as qdq
from golden_cases import CASES, decode
from onnx_support import export, onnx, op_types, run
from op_table import OPS, Sample, each_op_and_dtype
from support import as_tuple, assert_same_bits
from torch_qdq._integration import DEFINITIONS
from torch_qdq._integration.onnx.translate import translate
from torch_qdq._integration.onnx.values import ONNX_DTYPES, Value

each_route = pytest.mark.parametrize("raw", [False, True], ids=["functions", "raw_ops"])

EXPORTED = [op for op in OPS if op.name not in ("requantize", "fake_quantize_microscaled")]
OPS_BY_NAME = {op.name: op for op in EXPORTED}
OPSETS = {"affine": (18, 21), "dynamic": (18, 21), "float": (19, 21)}  # By how a name ends.


def is_refused(name, options):
    if name == "numeric_verify":
        return not options.get("debug_mode")
    return name not in OPS_BY_NAME or options.get("format", "e4m3") not in ("e4m3", "e5m2")


ACCEPTED = [case for case in CASES if not is_refused(case["op"], case["kwargs"])]


class PlainGraph:
    """Holds a translation without the exporter, which takes a second or more for each."""

    def __init__(self, opset_version):
        self.opset_version, self.nodes = opset_version, []

    def constant(self, values, dtype):
        tensor = onnx.numpy_helper.from_array(torch.tensor(values, dtype=dtype).numpy())
        return self.node("Constant", [], {"value": tensor})

    def node(self, op_type, inputs, attributes, dtype=None, shape=None):
        name = f"v{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [name], **attributes))
        return name


def as_tensor(name, value):
    if name.endswith(("_range", "input_min", "input_max", "scale", "zero_point")):
        is_number = type(value) in (int, float, list) and name != "ensure_minimum_range"
        return torch.from_numpy(np.array(value)) if is_number else value
    return value


def translated(op, sample, opset_version):
    """A model, and its inputs. Every tensor is an input, so that nothing is folded."""
    bound = inspect.signature(op.function).bind(*sample.args, **sample.kwargs)
    bound.apply_defaults()
    del bound.arguments["out"]
    arguments = {name: as_tensor(name, value) for name, value in bound.arguments.items()}
    tensors = {name: each for name, each in arguments.items() if isinstance(each, torch.Tensor)}
    graph = PlainGraph(opset_version)
    values = {name: Value(graph, name, each.dtype, each.shape) for name, each in tensors.items()}
    outputs = as_tuple(translate(DEFINITIONS[op.overload(sample)], arguments | values))
    make = onnx.helper
    model = make.make_model(
        make.make_graph(
            graph.nodes,
            op.name,
            [
                make.make_tensor_value_info(n, ONNX_DTYPES[t.dtype], t.shape)
                for n, t in tensors.items()
            ],
            [make.make_empty_tensor_value_info(each) for each in outputs],
        ),
        opset_imports=[make.make_opsetid("", opset_version)],
        ir_version=10,
    )
    return model, tensors.values()


def check(op, sample, expected):
    for opset_version in OPSETS.get(op.name.rpartition("_")[2], (18,)):
        model, inputs = translated(op, sample, opset_version)
        for optimized in False, True:
            actual = run(model, *inputs, optimized=optimized)
            assert_same_bits(actual, expected, f"{sample}, opset {opset_version}, {optimized=}")


@pytest.mark.parametrize("case", ACCEPTED, ids=lambda case: case["id"])
@pytest.mark.long
def test_golden(case):
    sample = Sample(tuple(decode(case, "args")), decode(case, "kwargs"))
    check(OPS_BY_NAME[case["op"]], sample, decode(case, "expect"))


def exportable(op, samples):
    """NumPy, and so ONNX Runtime's Python API, has no bfloat16."""
    for sample in samples:
        dtypes = [getattr(each, "dtype", each) for each in (*sample.args, *sample.kwargs.values())]
        refused = is_refused(op.name, sample.kwargs)
        if not refused and not any(each is torch.bfloat16 for each in dtypes):
            yield sample


@each_op_and_dtype(EXPORTED)
def test_every_option_and_shape(op, dtype):
    by_axis = op.samples(dtype, (4, 3, 2), axis=-2) if op.grouping else []
    odd_shapes = [*op.samples(dtype, ()), *op.samples(dtype, (2, 0))]
    if "block_size" in op.grouping:
        odd_shapes += op.samples(dtype, (3,), axis=0, block_size=4)
    samples = [*exportable(op, [*op.typical_samples(dtype), *by_axis, *odd_shapes])]
    if not samples:
        pytest.skip("ONNX Runtime's Python API takes no bfloat16")
    for sample in samples:
        check(op, sample, sample(op.function))


def test_minimum_range_that_overflows():
    args = torch.tensor([1.0, torch.inf]), -1e30, 1e30, torch.int8
    sample = Sample(args, {"mode": "SCALED", "ensure_minimum_range": 1e30})
    check(OPS_BY_NAME["quantize"], sample, sample(qdq.quantize))


def check_through_the_exporter(calls, expected, **options):
    """The inputs are the graph's, and the parameters are constants."""

    def function(*inputs):
        results = (
            f(x, *each.args[1:], **each.kwargs) for x, (f, each) in zip(inputs, calls, strict=True)
        )
        return [output for result in results for output in as_tuple(result)]

    inputs = [sample.args[0].clone() for _, sample in calls]
    model = export(function, *inputs, **options)
    assert {node.domain for node in model.graph.node} == {""}
    for optimized in False, True:
        assert_same_bits(run(model, *inputs, optimized=optimized), expected)


@each_route
@pytest.mark.long
def test_exporter_takes_every_op(raw):
    calls = []
    for op in EXPORTED:
        *_, sample = exportable(op, op.typical_samples(op.dtypes[-1 if "verify" in op.name else 2]))
        calls.append((op.overload(sample) if raw else op.function, sample))
    calls.append((qdq.quantize_and_dequantize, Sample((torch.randn(9).double(), -0.1, 0.7))))
    expected = [output for f, sample in calls for output in as_tuple(sample(f))]
    check_through_the_exporter(calls, expected, raw=raw, opset_version=19)


@pytest.mark.exhaustive
@pytest.mark.parametrize("first", range(0, len(ACCEPTED), 10))
def test_golden_through_the_exporter(first):
    calls, expected = [], []
    for case in ACCEPTED[first : first + 10]:
        op, kwargs = OPS_BY_NAME[case["op"]], decode(case, "kwargs")
        names = inspect.signature(op.function).parameters
        sample = Sample(tuple(map(as_tensor, names, decode(case, "args"))), kwargs)
        calls.append((op.overload(sample), sample))
        expected += decode(case, "expect")
    check_through_the_exporter(calls, expected, raw=True, opset_version=21)


@each_route
@pytest.mark.long
def test_affine_ops_are_the_standard_operators(raw):
    ops = torch.ops.torch_qdq if raw else qdq
    one, rows, blocks = torch.tensor(0.1), torch.rand(4) + 0.1, torch.rand(4, 3) + 0.1

    def function(x):
        return [
            ops.fake_quantize_affine(x, one),
            ops.fake_quantize_affine(x, rows, axis=0, quant_min=-7, quant_max=7),
            ops.fake_quantize_affine(x, blocks, axis=1, block_size=2),
            ops.fake_quantize_affine(x, one / 99, quant_min=-32768, quant_max=32767),
        ]

    x = torch.randn(4, 5) * 5
    with qdq.onnx_without_nan():
        model = export(function, x, raw=raw, opset_version=21)
    assert sorted(op_types(model)) == ["Clip", *["DequantizeLinear"] * 4, *["QuantizeLinear"] * 4]
    assert_same_bits(run(model, x), function(x))


@pytest.mark.long
def test_fp8_is_the_standard_operators_at_the_default_opset():
    def function(x):
        return [
            qdq.fake_quantize_float(x, 0.01),
            qdq.fake_quantize_float(x, [0.1, 1e-5], format="e5m2", axis=0),
        ]

    x = torch.tensor([[0.3, -0.0, -1e-9, 99], [torch.nan, torch.inf, -torch.inf, 0.3]])
    model = export(function, x)
    assert sorted(op_types(model)) == [*["DequantizeLinear"] * 2, "Max", *["QuantizeLinear"] * 2]
    assert_same_bits(run(model, x), function(x))
    with pytest.raises(torch.onnx.OnnxExporterError, match="'e4m3' needs an opset_version of 19"):
        export(function, x, opset_version=18)


@each_route
@pytest.mark.long
def test_dynamic_sizes_and_bfloat16(raw):
    ops = torch.ops.torch_qdq if raw else qdq

    def function(x):
        scale = x[:, ::4].abs() + 0.1
        return [
            ops.fake_quantize_affine(x, scale, axis=1, block_size=4, round_mode="HALF_UP"),
            ops.quantize_and_dequantize(x.bfloat16(), axis=1, block_size=4).float(),
        ]

    dynamic = torch.export.Dim.DYNAMIC
    model = export(
        function, torch.randn(3, 9), raw=raw, dynamic_shapes=[({0: dynamic, 1: dynamic},)]
    )
    x = torch.randn(5, 14)
    assert_same_bits(run(model, x), function(x))


@each_route
@pytest.mark.long
def test_codebook_as_a_constant_and_as_an_input(raw):
    ops = torch.ops.torch_qdq if raw else qdq
    entries, scale = torch.arange(7.0, -9, -1) if raw else [*range(7, -9, -1)], torch.tensor(-0.3)

    def function(x, codebook):
        return [ops.fake_quantize_codebook(x, each, scale) for each in (entries, codebook)]

    dynamic = {0: torch.export.Dim.DYNAMIC}
    examples = torch.randn(3, 9), torch.randn(4)
    model = export(function, *examples, raw=raw, dynamic_shapes=[(dynamic, dynamic)])
    inputs = torch.randn(5, 9), torch.randn(40) * 3
    assert_same_bits(run(model, *inputs), function(*inputs))


@pytest.mark.long
def test_factor_that_is_almost_one_is_kept():
    codes = torch.tensor([100], dtype=torch.int32)
    model = export(lambda codes: qdq.dequantize_affine(codes, 1.000001, 1), codes)
    assert_same_bits(run(model, codes), qdq.dequantize_affine(codes, 1.000001, 1))


@each_route
@pytest.mark.long
def test_refusals(raw):
    ops, x, one = torch.ops.torch_qdq if raw else qdq, torch.randn(4, 6), torch.tensor(1.0)
    for function, message in [
        (lambda x: ops.numeric_verify(x.char(), x), "debug_mode=False cannot be exported"),
        (lambda x: ops.quantize_affine(x, one, round_mode="up"), "round_mode must be"),
        (lambda x: ops.requantize(x.int(), one), "requantize.default has no ONNX form"),
        (lambda x: ops.pack_codes(x.char(), 4), r"\bpack_codes.default has no ONNX form"),
        (lambda x: ops.unpack_codes(x.char(), 4), "unpack_codes.default has no ONNX form"),
        (
            lambda x: ops.packed_linear(x, x.char(), one, num_bits=8),
            "packed_linear.default has no ONNX form",
        ),
        (lambda x: ops.fake_quantize_float(x, format="e2m1"), "'e2m1' cannot be exported"),
        (lambda x: ops.fake_quantize_microscaled(x), "'mxfp4' cannot be exported"),
    ]:
        with pytest.raises(torch.onnx.OnnxExporterError, match=message):
            export(function, x, raw=raw)


def test_translation_table_checks_its_opset():
    with pytest.raises(ValueError, match="opset_version must be in 18"):
        qdq.onnx_translation_table(13)
