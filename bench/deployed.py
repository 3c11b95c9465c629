"""Runs a file with one input in its runtime, on one thread and one sample at a time."""

import os
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch
from ai_edge_litert.interpreter import Interpreter
from torch import Tensor

# OpenVINO and NNCF send no usage statistics with these.
os.environ.update(CI="true", NNCF_CI="1")

Run = Callable[[Tensor], Tensor]  # Gives the first output for one sample.


def in_litert(path: Path) -> Run:
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    (input,), output = interpreter.get_input_details(), interpreter.get_output_details()[0]

    def run(sample: Tensor) -> Tensor:
        interpreter.set_tensor(input["index"], sample.numpy())
        interpreter.invoke()
        return torch.from_numpy(interpreter.get_tensor(output["index"]))

    return run


def in_onnx_runtime(path: Path) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda sample: torch.from_numpy(session.run(None, {name: sample.numpy()})[0])


def in_openvino(path: Path, shape: torch.Size) -> Run:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(list(shape))
    request = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 1}).create_infer_request()
    return lambda sample: torch.from_numpy(request.infer([sample.numpy()])[0])


def on_each(run: Run, samples: Tensor) -> Tensor:
    return torch.cat([run(each) for each in samples.split(1)])
