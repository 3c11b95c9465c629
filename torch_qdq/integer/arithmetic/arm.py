"""What the aarch64 builds of the runtimes round in another way."""

from torch_qdq.integer.arithmetic.onnxruntime import OnnxRuntime
from torch_qdq.integer.arithmetic.xnnpack import Xnnpack


class ArmXnnpack(Xnnpack):
    pass


class ArmOnnxRuntime(OnnxRuntime):
    pass
