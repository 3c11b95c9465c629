"""Ops between elementwise neighbours, which Inductor may fuse."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import torch_qdq as qdq
from op_table import OPS, each_op, random_data
from support import assert_same_bits, column_major, run_python

pytestmark = pytest.mark.usefixtures("fresh_compiler")

FUSED = ["quantize_and_dequantize", "fake_quantize_affine", "dequantize_affine"]


def compile_and_run(function, *args, **options):
    """The result, and the names of our ops that the generated code still calls."""
    result, codes = run_and_get_code(torch.compile(function, fullgraph=True, **options), *args)
    return result, set(re.findall(r"= torch\.ops\.torch_qdq\.([a-z]\w+)", "".join(codes)))


@each_op([op for op in OPS if op.name in FUSED])
@pytest.mark.parametrize("grouping", [{}, {"axis": 0}, {"axis": -1}], ids=str)
def test_same_bits_whether_fused_or_not(op, dtype, grouping):
    samples = [each.map(column_major) for each in op.samples(dtype, (37, 1003), **grouping)]

    def negated():
        return [-sample(op.function) for sample in samples]

    assert_same_bits(compile_and_run(negated)[0], negated())


QUANTIZERS = {
    "range": lambda x, s: qdq.quantize_and_dequantize(x, -3.0, 3.0),
    "range_per_row": lambda x, s: qdq.quantize_and_dequantize(
        x, -s, s, axis=0, round_mode="HALF_UP"
    ),
    "affine": lambda x, s: qdq.fake_quantize_affine(x, 0.1, 3),
    "affine_per_row": lambda x, s: qdq.fake_quantize_affine(x, s, axis=0, reciprocal=True),
    "dequantize": lambda x, s: qdq.dequantize_affine((x > 1).to(torch.int8), s, 1, axis=0),
}


@pytest.mark.parametrize("name", QUANTIZERS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_fuses_with_eagers_bits(name, dynamic):
    def model(x, scales):
        return QUANTIZERS[name](x * 3, scales) + x

    x, scales = random_data((37, 1003), torch.float32), torch.rand(37) + 0.01
    scales[0] = 1e-40  # Its reciprocal overflows, and it is too small for a grid.
    result, kept = compile_and_run(model, x, scales, dynamic=dynamic)
    assert kept == set()
    assert_same_bits(result, model(x, scales))


@pytest.mark.parametrize("name", ["range_per_row", "affine_per_row"])
def test_fused_graph_has_eagers_gradients(name):
    def model(x, scales):
        return QUANTIZERS[name](x * 2, scales) * 4

    leaves = torch.randn(5, 40, requires_grad=True), torch.rand(5, requires_grad=True)
    results = [f(*leaves).sum() for f in (torch.compile(model, fullgraph=True), model)]
    assert_same_bits(*(torch.autograd.grad(result, leaves) for result in results))


@pytest.mark.parametrize(
    ("scales", "words"),
    [
        (torch.tensor([1.0, -1.0]), "scale must be positive"),
        (torch.ones(3), "scale must be 0-d or"),
    ],
)
def test_bad_parameters_still_raise(scales, words):
    compiled = torch.compile(lambda x: QUANTIZERS["affine_per_row"](x, scales) + 1, fullgraph=True)
    with pytest.raises(ValueError, match=words):
        compiled(torch.ones(2, 5))


def test_kernel_is_kept_alone_for_half_types_and_with_inexact_compiler_flags():
    def alone(x):
        return qdq.quantize_and_dequantize(x, -3.0, 3.0)

    x, kept = torch.randn(100), {"quantize_and_dequantize"}
    assert compile_and_run(alone, x)[1] == kept
    assert compile_and_run(lambda x: alone(x) + x, x.bfloat16())[1] == kept
    contracted = {"cpp.enable_floating_point_contract_flag": "fast"}
    assert compile_and_run(lambda x: alone(x) + x, x, options=contracted)[1] == kept


def test_importing_the_package_does_not_import_inductor():
    program = "import sys, torch_qdq; print('torch._inductor.lowering' in sys.modules)"
    assert run_python("-c", program).stdout == "False\n"
