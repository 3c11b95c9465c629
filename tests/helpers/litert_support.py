"""Runs and reads .tflite files as a user would. Importing this skips without the litert extra."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_qdq as qdq
from support import assert_same_bits
from torch_qdq.export.litert.check import Check

litert = pytest.importorskip("ai_edge_litert.interpreter", reason="needs the litert extra")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")

RESOLVERS = {
    "litert": litert.OpResolverType.AUTO,
    "litert-reference": litert.OpResolverType.BUILTIN_REF,
}
each_target = pytest.mark.parametrize("target", RESOLVERS)


def interpreter_for(path, target="litert"):
    interpreter = litert.Interpreter(str(path), experimental_op_resolver_type=RESOLVERS[target])
    interpreter.allocate_tensors()
    return interpreter


def run(path, target, *inputs):
    """The outputs in the file's order."""
    interpreter = interpreter_for(path, target)
    names = [each["name"] for each in interpreter.get_input_details()]
    arrays = dict(zip(names, (each.contiguous().numpy() for each in inputs), strict=True))
    outputs = interpreter.get_signature_runner()(**arrays)
    return [torch.as_tensor(outputs[each["name"]]) for each in interpreter.get_output_details()]


def op_names(path):
    return [
        each["op_name"] for each in interpreter_for(path, "litert-reference")._get_ops_details()
    ]


def undelegated(path):
    """The ops that a run with the default delegate reaches, from the outputs back."""
    interpreter = interpreter_for(path)
    # The delegate's nodes come last, and stand for those that they have replaced.
    producers = {out: op for op in interpreter._get_ops_details() for out in op["outputs"]}
    pending, found = [each["index"] for each in interpreter.get_output_details()], {}
    while pending:
        op = producers.get(pending.pop())
        if op is not None and op["index"] not in found:
            found[op["index"]] = op["op_name"]
            pending.extend(op["inputs"])
    return sorted(set(found.values()) - {"DELEGATE"})


def model_in(path):
    return schema.ModelT.InitFromPackedBuf(path.read_bytes())


def tensor_types(path):
    names = {number: name for name, number in vars(schema.TensorType).items()}
    return {names[each.type] for each in model_in(path).subgraphs[0].tensors}


def assert_every_tensor_agrees(integer, *inputs):
    Check(integer, (inputs, {})).follow()


def assert_exact(quantized, path, *inputs):
    """Exports with the check off, and then compares the outputs and all that leads to them."""
    integer = qdq.convert(quantized)
    assert qdq.export_litert(quantized, inputs, path, verify=False) is None
    assert_same_bits(run(path, integer.target_name, *inputs), tree_leaves(integer(*inputs)))
    assert_every_tensor_agrees(integer, *inputs)
    return integer
