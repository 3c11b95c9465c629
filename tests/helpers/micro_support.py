"""Runs files in LiteRT Micro as firmware would. Importing this skips without its interpreter."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_qdq as qdq
from litert_support import assert_every_tensor_agrees, model_in, schema
from models import quantized_graph
from support import assert_same_bits

runtime = pytest.importorskip(
    "tflite_micro.python.tflite_micro.runtime",
    reason="needs the litert-micro extra, which only x86 Linux has",
)
BUILTINS = {number: name for name, number in vars(schema.BuiltinOperator).items()}


def for_micro(model, inputs, **options):
    return quantized_graph(model.eval(), inputs, target="litert-micro", **options)


def run_in_micro(path, *inputs, arena_bytes=2**27):
    interpreter = runtime.Interpreter.from_file(str(path), arena_size=arena_bytes)
    for index, each in enumerate(inputs):
        interpreter.set_input((each.int() if each.dtype == torch.int64 else each).numpy(), index)
    interpreter.invoke()
    count = len(model_in(path).subgraphs[0].outputs)
    return [torch.tensor(interpreter.get_output(index)) for index in range(count)]


def builtins_in(path):
    file = model_in(path)
    operators = file.subgraphs[0].operators
    return [BUILTINS[file.operatorCodes[each.opcodeIndex].builtinCode] for each in operators]


def assert_exact_in_micro(quantized, path, *inputs):
    """The outputs, and all that leads to them. Only the file's ends have floats."""
    integer = qdq.convert(quantized)
    qdq.export_litert(integer, inputs, path, verify=False)
    expected = [
        each if each.is_floating_point() else each.int() for each in leaves(integer(*inputs))
    ]
    assert_same_bits(run_in_micro(path, *(each.contiguous() for each in inputs)), expected)
    assert_every_tensor_agrees(integer, *inputs)
    assert integer.float_ops == []
    assert builtins_in(path).count("DEQUANTIZE") <= len(expected)
    return integer


def leaves(outputs):
    return [each.detach() for each in tree_leaves(outputs)]


def error_of(outputs, expected):
    """As a share of the spread."""
    ours, theirs = (
        torch.cat([t.flatten().float() for t in leaves(x)]) for x in (outputs, expected)
    )
    return float((ours - theirs).square().mean().sqrt() / theirs.std())
