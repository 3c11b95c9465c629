"""The aarch64 builds of the runtimes give the bits of `convert(cpu="arm64")`."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

import litert_support
import onnx_support
import onnx_tensors
import torch_qdq as qdq
from arm_host import as_arm_host
from models import calibrate
from networks import NETWORKS
from random_graphs import random_graph
from support import assert_same_bits
from tie_cases import TIE_CASES, tie_case
from torch_qdq.integer.arithmetic import this_cpu

pytestmark = pytest.mark.arm
TARGETS = "litert", "onnxruntime"
each_target = pytest.mark.parametrize("target", TARGETS)
needs_both_cpus = pytest.mark.skipif(this_cpu() == "arm64", reason="needs the x86 runtimes too")

# The cases whose bits are not x86's.
UNLIKE = {
    "litert": ["mul", "mean_of_rows", "softmax", "long_softmax", "silu", "hardswish"],
    "onnxruntime": ["add", "sub", "mul_by_a_column", "hardsigmoid", "affine"],
}
NO_KERNEL = {"onnxruntime": ["transposed", "softmax", "long_softmax", "bilinear", "aligned"]}
LAYERS = "linear", "linear_of_a_row", "conv", "pointwise", "depthwise", "transposed", "matmul"


def case(*values, in_ci):
    return pytest.param(*values, marks=[] if in_ci else [pytest.mark.emulated])


def checked_on_arm(quantized, inputs, path, **options):
    """Converts on this host. Without float ops, the file's own outputs must be equal too."""
    integer = qdq.convert(quantized, cpu="arm64")
    with as_arm_host():
        if integer.target_name == "onnxruntime":
            assert onnx_tensors.equal_tensors(quantized, integer, inputs, path, **options)
            outputs = onnx_support.run(path, *inputs)
        else:
            qdq.export_litert(quantized, inputs, path)
            litert_support.assert_every_tensor_agrees(integer, *inputs)
            outputs = litert_support.run(path, integer.target_name, *inputs)
    if not integer.float_ops:
        assert_same_bits(outputs, tree_leaves(integer(*inputs)))
    return integer


@pytest.mark.parametrize(
    ("target", "name"),
    [
        case(target, name, in_ci=name in UNLIKE[target])
        for target in TARGETS
        for name in TIE_CASES
        if name not in NO_KERNEL.get(target, ())
    ],
)
def test_ties(target, name, path):
    quantized, inputs = tie_case(name, 10, target=target)
    on_arm = checked_on_arm(quantized, inputs, path)
    assert not on_arm.float_ops or (target, name) == ("litert", "add_of_unlike_scales")
    if name in UNLIKE[target]:
        on_x86 = qdq.convert(quantized, cpu="x86_64")
        assert not all(map(torch.equal, on_arm(*inputs), on_x86(*inputs)))


@pytest.mark.emulated
@pytest.mark.parametrize("name", [each for each in TIE_CASES if "softmax" not in each])
@pytest.mark.parametrize(
    ("target", "bits"), [("litert", 16), ("litert-reference", 8), ("litert-reference", 16)]
)
def test_ties_outside_the_delegate(target, bits, name, path):
    checked_on_arm(*tie_case(name, 4, target=target, activations=bits), path)


@pytest.mark.emulated
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "options",
    [
        {"weights": 4},
        {"weights": qdq.WeightSpec(per_channel=False)},
        {"activations": qdq.ActivationSpec(symmetric=True)},
    ],
    ids=["int4", "per_tensor", "symmetric"],
)
@each_target
def test_ties_of_other_kernels_for_products(target, options, name, path):
    """ONNX Runtime has others for int8 weights, which this file keeps."""
    checked_on_arm(*tie_case(name, 4, target=target, **options), path, cpu="arm64")


@each_target
@pytest.mark.parametrize("name", [case(n, in_ci=n in ("efficientnet", "audio")) for n in NETWORKS])
def test_networks(name, target, path):
    model, shape = NETWORKS[name]()
    x, other = torch.randn(16, *shape), torch.randn(16, *shape)
    quantized = calibrate(qdq.prepare_graph(model, x[:1], target=target), x)
    integer = checked_on_arm(quantized, (other,), path)
    assert not integer.float_ops or (name, target) == ("unet", "onnxruntime")


@pytest.mark.emulated
@each_target
def test_mobilenet_v3_small(target, path):
    timm = pytest.importorskip("timm", reason="needs timm")
    try:
        model = timm.create_model("mobilenetv3_small_100.lamb_in1k", pretrained=True).eval()
    except OSError as error:
        pytest.skip(f"its weights cannot be loaded: {error}")
    x = torch.nn.functional.interpolate(torch.randn(12, 3, 28, 28), 224, mode="bicubic")
    quantized = calibrate(qdq.prepare_graph(model, x[:1], target=target), x[:8])
    assert not checked_on_arm(quantized, (x[8:],), path, cpu="arm64").float_ops


@each_target
@pytest.mark.parametrize("seed", [case(seed, in_ci=seed < 3) for seed in range(50)])
def test_random_graphs(seed, target, path):
    model, inputs = random_graph(seed)
    quantized = calibrate(qdq.prepare_graph(model, inputs(1 + seed % 3), target=target), inputs(16))
    checked_on_arm(quantized, inputs(24), path)


@needs_both_cpus
@each_target
@pytest.mark.parametrize(
    "name",
    [
        case(name, in_ci=name == "hardswish")
        for name in ("hardswish", "hardsigmoid", "silu", "gelu", "tanh", "affine", "constants")
    ],
)
def test_both_hosts_write_the_same_file(name, target, path):
    quantized, inputs = tie_case(name, 10, target=target)
    export, files = qdq.export_litert if target == "litert" else qdq.export_onnx, []
    for host in contextlib.nullcontext, as_arm_host:
        with host():
            export(quantized, inputs, path)
        files.append(path.read_bytes())
    assert files[0] == files[1]
