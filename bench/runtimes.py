"""Small ONNX Runtime and LiteRT models, to time and to test against."""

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


def litert_tensor(
    kind: str, shape: Sequence[int], scales: Array | None = None, zero_points: Array | int = 0
) -> Any:
    """Several scales are along axis 0."""
    tensor = schema.TensorT(shape=list(shape), type=getattr(schema.TensorType, kind.upper()))
    if scales is not None:
        tensor.quantization = schema.QuantizationParametersT(
            scale=scales.flatten().tolist(),
            zeroPoint=np.broadcast_to(zero_points, scales.shape).flatten().tolist(),
        )
    return tensor


def litert_interpreter(
    tensors: Sequence[Any],
    operators: Sequence[tuple[str, list[int]]],
    custom_options: bytes = b"",
    **options: Any,
) -> Interpreter:
    """Each operator is (name, input tensors). They write the last tensors, one each."""
    first_output = len(tensors) - len(operators)
    inputs, outputs = list(range(first_output)), [len(tensors) - 1]
    graph = schema.SubGraphT(tensors=list(tensors), operators=[], inputs=inputs, outputs=outputs)
    model = schema.ModelT(
        version=3, buffers=[schema.BufferT()], subgraphs=[graph], operatorCodes=[]
    )
    for i, (name, reads) in enumerate(operators):
        code = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        model.operatorCodes.append(
            schema.OperatorCodeT(
                deprecatedBuiltinCode=min(code, 127), builtinCode=code, customCode=name, version=1
            )
        )
        graph.operators.append(
            schema.OperatorT(
                opcodeIndex=i,
                inputs=reads,
                outputs=[first_output + i],
                customOptions=list(custom_options),
            )
        )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = Interpreter(model_content=bytes(builder.Output()), **options)
    interpreter.allocate_tensors()
    return interpreter


def litert(operators: Sequence[str], x: Array, tensors: Sequence[tuple[str, Array | None]]) -> Call:
    """A chain of operators. Each tensor is (type, scales), with zero points of 0."""
    interpreter = litert_interpreter(
        [litert_tensor(kind, x.shape, scales) for kind, scales in tensors],
        [(name, [i]) for i, name in enumerate(operators)],
        num_threads=torch.get_num_threads(),
    )
    interpreter.set_tensor(0, x)
    output = interpreter.tensor(len(operators))

    def call() -> object:
        interpreter.invoke()
        return output  # Read only for the check, as reading copies or locks the buffer.

    return call
