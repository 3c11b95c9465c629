"""Exports calls of the ops, and runs ONNX files."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_qdq as qdq
from support import map_tensors

onnx = pytest.importorskip("onnx", reason="needs the onnx extra")
onnxruntime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


def export(function, *inputs, raw=False, opset_version=None, **options):
    if raw:
        options["custom_translation_table"] = qdq.onnx_translation_table(opset_version or 18)
    model = Calling(function).eval()
    program = torch.onnx.export(
        model, (inputs,), dynamo=True, verbose=False, opset_version=opset_version, **options
    )
    onnx.checker.check_model(program.model_proto, full_check=True)
    return program.model_proto


def session_of(model, *, optimized=True, save_to=None):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if save_to:
        options.optimized_model_filepath = str(save_to)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


def run(model, *inputs, optimized=True):
    session = session_of(model, optimized=optimized)
    arrays = tree_leaves(map_tensors(torch.Tensor.numpy, inputs))
    feeds = {each.name: array for each, array in zip(session.get_inputs(), arrays, strict=True)}
    return [torch.from_numpy(each) for each in session.run(None, feeds)]


def optimized_graph(path):
    saved = path.with_name("optimized.onnx")
    session_of(path, save_to=saved)
    return onnx.load(saved)


def optimized_op_types(path):
    return op_types(optimized_graph(path))


def op_types(model):
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    return [node.op_type for node in model.graph.node]
