"""The instruction set is chosen once in a process, so the others are tested in their own."""

import platform

import pytest
import torch

from support import files_named, run_python
from torch_qdq._extension import native

VALUE_TESTS = ["golden", "published", "edge_values", "requantize", "small_floats"]
VALUE_TESTS += ["kernels", "streaming", "out", "packed", "refined", "codebook"]


def test_default_instruction_set():
    if (capability := torch.backends.cpu.get_cpu_capability()).startswith("AVX"):
        assert native.cpu_kernels == capability.lower()
    elif platform.machine() in ("aarch64", "arm64"):
        assert "CPU kernels   neon" in run_python("-m", "torch_qdq", ATEN_CPU_CAPABILITY="").stdout
    else:
        assert native.cpu_kernels == "baseline"


HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
each_other_set = pytest.mark.parametrize(
    ("capability", "kernels"),
    [
        ("default", "baseline"),
        pytest.param(
            "avx2",
            "avx2",
            marks=pytest.mark.skipif(
                not HAS_AVX512, reason="needs AVX-512, or AVX2 is the default"
            ),
        ),
    ],
)


@each_other_set
@pytest.mark.slow
def test_same_values(capability, kernels):
    environment = {"ATEN_CPU_CAPABILITY": capability, "CUDA_VISIBLE_DEVICES": ""}
    assert f"CPU kernels   {kernels}" in run_python("-m", "torch_qdq", **environment).stdout
    files = files_named(*VALUE_TESTS)
    result = run_python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "not tracer", *files, **environment
    )
    assert result.returncode == 0, result.stdout[-5000:]


SCALE_GRADIENT = """
import numpy, torch, torch_qdq
x, grad = torch.from_numpy(numpy.random.default_rng(0).normal(size=(2, 301, 1003)))
for axis, shape in (None, ()), (0, 301), (1, 1003):
    scale = torch.ones(shape, dtype=x.dtype).div(30).requires_grad_()
    torch_qdq.fake_quantize_affine(x, scale, axis=axis).backward(grad)
    print(scale.grad.tolist())
"""


@each_other_set
@pytest.mark.long
def test_sums_in_the_same_order(capability, kernels):
    vector = run_python("-c", SCALE_GRADIENT)
    assert vector.returncode == 0, vector.stderr
    assert run_python("-c", SCALE_GRADIENT, ATEN_CPU_CAPABILITY=capability).stdout == vector.stdout
