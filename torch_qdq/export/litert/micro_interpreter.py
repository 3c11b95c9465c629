"""Runs a file in LiteRT Micro's interpreter."""

import math
import re
import subprocess
import sys

import torch
from torch import Tensor

from torch_qdq.export.litert.graph import Graph

# It prints its measurement from C++, where only another process can read it in safety.
_MEASURING = """
import sys
from tflite_micro.python.tflite_micro.runtime import Interpreter
Interpreter.from_bytes(sys.stdin.buffer.read(), arena_size=int(sys.argv[1])).print_allocations()
"""


def run_in_micro(graph: Graph, file: bytes, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    interpreter = Interpreter.from_bytes(file, arena_size=_ample_arena(graph))
    for index, (name, value) in enumerate(graph.inputs.items()):
        interpreter.set_input(inputs[name].to(value.dtype).contiguous().numpy(force=True), index)
    interpreter.invoke()
    return {name: torch.tensor(interpreter.get_output(at)) for at, name in enumerate(graph.outputs)}


def arena_bytes(graph: Graph, file: bytes) -> int:
    command = [sys.executable, "-c", _MEASURING, str(_ample_arena(graph))]
    printed = subprocess.run(command, input=file, capture_output=True, check=True).stderr
    return int(re.findall(rb"Arena allocation total (\d+) bytes", printed)[0])


def _ample_arena(graph: Graph) -> int:
    """With room for every tensor, and for a transposed convolution's sums in int64."""
    sizes = [math.prod(each.shape) * each.dtype.itemsize for each in graph.values()]
    return sum(sizes) + 8 * max(sizes) + 1024 * (len(sizes) + 16)
