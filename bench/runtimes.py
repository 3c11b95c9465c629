"""Small ONNX Runtime and LiteRT models to time. Their inputs are loaded before the timing."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
import onnxruntime
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from onnx import helper, numpy_helper

from timing import Call

Array = np.ndarray[Any, Any]


def onnx_runtime(
    nodes: Sequence[tuple[str, list[str], dict[str, Any]]], x: Array, **constants: Array
) -> Call:
    """Each node is (type, inputs, attributes), where the input "x" is the previous result."""
    graph = helper.make_graph(
        [
            helper.make_node(
                kind,
                [f"x{i}" if name == "x" else name for name in inputs],
                [f"x{i + 1}"],
                **options,
            )
            for i, (kind, inputs, options) in enumerate(nodes)
        ],
        "row",
        [helper.make_tensor_value_info("x0", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info(f"x{len(nodes)}")],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (output,) = session.run(None, {"x0": x})
    binding = session.io_binding()
    binding.bind_cpu_input("x0", x)
    binding.bind_ortvalue_output(f"x{len(nodes)}", onnxruntime.OrtValue.ortvalue_from_numpy(output))

    def call() -> Array:
        session.run_with_iobinding(binding)
        return output

    return call


def litert(operators: Sequence[str], x: Array, tensors: Sequence[tuple[str, Array | None]]) -> Call:
    """A chain of operators. Each tensor is (type, scales along axis 0), with zero points of 0."""
    graph = schema.SubGraphT(tensors=[], operators=[], inputs=[0], outputs=[len(operators)])
    model = schema.ModelT(
        version=3, buffers=[schema.BufferT()], subgraphs=[graph], operatorCodes=[]
    )
    for kind, scales in tensors:
        tensor = schema.TensorT(shape=list(x.shape), type=getattr(schema.TensorType, kind))
        if scales is not None:
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales.flatten().tolist(), zeroPoint=[0] * scales.size
            )
        graph.tensors.append(tensor)
    for i, name in enumerate(operators):
        code = getattr(schema.BuiltinOperator, name)
        model.operatorCodes.append(
            schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code, version=1)
        )
        graph.operators.append(schema.OperatorT(opcodeIndex=i, inputs=[i], outputs=[i + 1]))
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")

    interpreter = Interpreter(
        model_content=bytes(builder.Output()), num_threads=torch.get_num_threads()
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)
    output = interpreter.tensor(len(operators))

    def call() -> object:
        interpreter.invoke()
        return output  # Read only for the check, as reading copies or locks the buffer.

    return call
