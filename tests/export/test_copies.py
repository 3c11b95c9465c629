"""The exports and `convert` work on the CPU, and take no memory on the model's device."""

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import quantized_graph
from torch_qdq.run.models import float32_copy_on_cpu


class Elsewhere(torch.Tensor):
    """Stands for a tensor on a device that is full."""

    is_cpu = False

    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()

    def clone(self, *args, **kwargs):
        raise torch.OutOfMemoryError

    __deepcopy__ = clone


def test_tensors_go_straight_to_the_cpu_and_stay_tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight, buffer = (torch.randn(2, 2).as_subclass(Elsewhere) for _ in range(2))
    weight = nn.Parameter(weight)
    for layer in model:
        layer.weight, layer.computed = weight, weight * 2
        layer.register_buffer("buffer", buffer)
    first, second = float32_copy_on_cpu(model)
    assert (type(first.weight), type(first.buffer)) == (nn.Parameter, torch.Tensor)
    assert first.weight is second.weight
    assert first.buffer is second.buffer
    assert first.computed.is_cpu
    assert first.weight.tolist() == weight.tolist()
    assert model[0].weight is weight


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_exports_take_no_cuda_memory(path, tflite):
    for package in "onnxscript", "ai_edge_litert":
        pytest.importorskip(package)
    x = torch.randn(4, 1024, device="cuda")
    model = quantized_graph(nn.Linear(1024, 1024, device="cuda"), x, target="litert")
    integer = qdq.convert(model)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    qdq.export_onnx(model, x, path, verify=False)
    for each in model, integer:
        qdq.export_litert(each, x, tflite, verify=False)
    assert torch.cuda.max_memory_allocated() - before < 2**18
