import random

import pytest
import torch

from torch_qdq.export.litert.flatbuffer import serialized
from torch_qdq.export.litert.graph import Graph, Operator, Value
from torch_qdq.integer.arithmetic.micro_functions import OUTPUTS, apply, refusal, softmax
from torch_qdq.integer.grid import Grid

pytest.importorskip("ai_edge_litert", reason="needs the litert extra")
runtime = pytest.importorskip(
    "tflite_micro.python.tflite_micro.runtime", reason="needs the tflite-micro package"
)

INT8, INT16 = torch.int8, torch.int16
IN_BOTH = "sigmoid", "tanh", "leaky_relu", "rsqrt", "abs"
KERNELS = [("hardswish", INT8), *((op, dtype) for op in IN_BOTH for dtype in (INT8, INT16))]


def grid(scale, zero_point, dtype):
    every = torch.iinfo(dtype)
    return Grid(torch.tensor(scale).item(), zero_point, every.min, every.max, dtype)


def grids(op, dtype, scale, ratio, zero_points=(0, 0)):
    """`ratio` is what the kernel multiplies by, if its output's grid is free."""
    free = (scale**-0.5 if op == "rsqrt" else scale) / ratio, zero_points[1]
    return grid(scale, zero_points[0], dtype), grid(*OUTPUTS.get((op, dtype), free), dtype)


def in_micro(op, codes, input, output, slope=0):
    x, y = (Value(tuple(codes.shape), each.dtype, grid=each) for each in (input, output))
    code = {"sigmoid": "LOGISTIC", "hardswish": "HARD_SWISH"}.get(op, op.upper())
    options = {"leaky_relu": {"alpha": slope}, "softmax": {"beta": 1.0}}.get(op, {})
    file = serialized(Graph({"x": x}, {"y": y}, [Operator(code, [x], y, options)]))
    interpreter = runtime.Interpreter.from_bytes(file, arena_size=2**19)
    interpreter.set_input(codes.numpy(), 0)
    interpreter.invoke()
    return torch.tensor(interpreter.get_output(0))


def check(op, input, output, slope=0):
    assert refusal(op, input, output, slope) is None
    codes = input.every_code()
    if op == "softmax":
        codes = codes.view(2, -1).T.contiguous()  # Each row has a distance of 2**15.
        found = softmax(codes, input.scale, -1)
    else:
        codes = codes[codes >= input.zero_point] if op == "rsqrt" else codes
        found = apply(op, codes, input, output, slope)
    torch.testing.assert_close(found, in_micro(op, codes, input, output, slope), rtol=0, atol=0)


@pytest.mark.parametrize(("op", "dtype"), KERNELS, ids=str)
def test_gives_the_bits_of_micro(op, dtype):
    draw, highest = random.Random(0), torch.iinfo(dtype).max
    for _ in range(12 if dtype == INT8 else 4):
        ratio = 2 ** draw.uniform(-2, 4) * (highest if op == "rsqrt" else 1)
        zero_points = [draw.randint(-128, 127) * (dtype == INT8) for _ in range(2)]
        pair = grids(op, dtype, 2 ** draw.uniform(-2, 6) / highest, ratio, zero_points)
        check(op, *pair, slope=draw.uniform(-1, 2))


@pytest.mark.parametrize("op", ["sigmoid", "tanh"])
@pytest.mark.parametrize("scale", [2**-12 * 0.9995, 2**-12 * 1.001, 2**-11 * 1.0005])
def test_scales_near_a_power_of_two(op, scale):
    check(op, *grids(op, INT16, scale, 1))


def test_hardswish_with_shifts_past_16_bits():
    check("hardswish", *grids("hardswish", INT8, 1e-8, 1e-3))


@pytest.mark.parametrize(("scale", "length"), [(1e-7, 4096), (1e-4, 64), (3e-4, 2), (0.02, 8)])
def test_softmax_gives_the_bits_of_micro(scale, length):
    input, output = grids("softmax", INT16, scale, 1)
    order = torch.randperm(2**16, generator=torch.Generator().manual_seed(0))
    codes = input.every_code()[order].view(-1, length)
    assert softmax(codes.T, input.scale, 0).T.equal(in_micro("softmax", codes, input, output))


@pytest.mark.parametrize(
    ("op", "dtype", "inside", "outside"),
    [
        ("sigmoid", INT8, (2**-28, 1), (2**-28.1, 1)),
        ("tanh", INT8, (7.99, 1), (8, 1)),
        ("sigmoid", INT16, (3.8e-14, 1), (3.7e-14, 1)),
        ("tanh", INT16, (5.33, 1), (5.34, 1)),
        ("softmax", INT16, (5, 1), (5.01, 1)),
        ("hardswish", INT8, (1, 127.9), (1, 128)),
        ("hardswish", INT8, (2.5e7, 1), (2.6e7, 1)),
        ("leaky_relu", INT8, (1, 2**23.9), (1, 2**24)),
        ("leaky_relu", INT16, (1, 2**15.9), (1, 2**16)),
        ("abs", INT16, (1, 2**14.9), (1, 2**15)),
        ("rsqrt", INT8, (1, 2**-12), (1, 2**-12.1)),
        ("rsqrt", INT16, (1, 2**29.9), (1, 2**30)),
    ],
    ids=str,
)
def test_limits_of_the_scales(op, dtype, inside, outside):
    check(op, *grids(op, dtype, *inside), slope=0.1)
    assert "out of range" in refusal(op, *grids(op, dtype, *outside), slope=0.1)


@pytest.mark.parametrize(("op", "dtype"), [("exp", INT8), ("exp", INT16), ("hardswish", INT16)])
def test_refuses_kernels_that_micro_lacks(op, dtype):
    input, output = grids(op, dtype, 0.01, 1)
    assert "has no" in refusal(op, input, output)
    with pytest.raises(RuntimeError):
        in_micro(op, input.every_code(), input, output)


def test_refuses_other_grids():
    assert "one type" in refusal("abs", grid(1, 0, INT8), grid(1, 0, INT16))
    assert "zero point of 0" in refusal("abs", grid(1, 3, INT16), grid(1, 0, INT16))
    assert "1/128" in refusal("tanh", grid(1, 0, INT8), grid(1 / 127, 0, INT8))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
def test_any_shape(shape):
    for op, dtype in [*KERNELS, ("softmax", INT16)]:
        codes, pair = torch.ones(shape, dtype=dtype), grids(op, dtype, 0.01, 1)
        found = softmax(codes, 0.01, -1) if op == "softmax" else apply(op, codes, *pair)
        assert (found.shape, found.dtype) == (shape, dtype)


def test_traces_again_for_other_grids():
    compiled = torch.compile(apply, backend="eager", fullgraph=True)
    for each in (2, 3):
        input, output = grids("leaky_relu", INT8, each / 1000, each, (each, -each))
        arguments = "leaky_relu", input.every_code(), input, output, 1 / each
        assert compiled(*arguments).equal(apply(*arguments))
