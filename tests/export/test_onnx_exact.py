"""ONNX Runtime gives the bits that `convert` does, or is within the bounds that the docs state."""

import pytest
import torch

import torch_qdq as qdq
from kernel_cases import KERNEL_CASES, kernel_case
from models import calibrate
from networks import NETWORKS
from onnx_support import run
from support import assert_same_bits

pytestmark = pytest.mark.long

IN_FLOAT = "transposed", "transposed_oddly", "softmax", "bilinear", "aligned"


@pytest.mark.parametrize("name", [each for each in KERNEL_CASES if each not in IN_FLOAT])
def test_kernels(name, path):
    quantized, inputs = kernel_case(name)
    integer = qdq.convert(quantized)
    qdq.export_onnx(quantized, tuple(inputs), path, verify=False)
    assert integer.float_ops == []
    assert_same_bits(run(path, *inputs), [integer(*inputs)])


@pytest.mark.parametrize(
    ("name", "bits", "per_channel"),
    [("linear", 8, True), ("linear", 3, True), ("conv2d", 8, False), ("embedding", 4, True)],
)
def test_asymmetric_weights(name, bits, per_channel, path):
    build, (shape,) = KERNEL_CASES[name]
    model, x = build(), torch.randn(shape) if isinstance(shape, tuple) else shape
    model.weight.data += model.weight.std()
    weights = qdq.WeightSpec(bits, per_channel=per_channel, symmetric=False)
    quantized = calibrate(qdq.prepare_graph(model, x, weights=weights), x[:5])
    integer = qdq.convert(quantized)
    qdq.export_onnx(quantized, x, path, verify=False)
    assert integer.float_ops == []
    assert_same_bits(run(path, x), [integer(x)])


def test_softmax_is_within_one_code(path):
    quantized, inputs = kernel_case("softmax")
    qdq.export_onnx(quantized, tuple(inputs), path, verify=False)
    steps = (run(path, *inputs)[0] - qdq.convert(quantized)(*inputs)).abs() * 256
    assert steps.max() <= 1
    assert steps.mean() < 1e-3


@pytest.mark.parametrize("name", [each for each in NETWORKS if each != "unet"])
def test_networks(name, path):
    model, shape = NETWORKS[name]()
    x, other = torch.randn(16, *shape), torch.randn(32, *shape)
    quantized = calibrate(qdq.prepare_graph(model, x[:1]), x)
    qdq.export_onnx(quantized, x[:1], path, verify=False)
    assert_same_bits(run(path, other), [qdq.convert(quantized)(other)])
