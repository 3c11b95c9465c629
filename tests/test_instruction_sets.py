"""The instruction set is chosen once in a process, so the baseline is tested in another."""

import platform

import torch

from support import run_python
from torch_qdq._extension import native

VALUE_TESTS = ["golden", "published", "edge_values", "kernels"]


def test_best_instruction_set_is_in_use():
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert native.cpu_kernels == "avx2"
    elif platform.machine() in ("aarch64", "arm64"):
        assert "CPU kernels   neon" in run_python("-m", "torch_qdq", ATEN_CPU_CAPABILITY="").stdout
    else:
        assert native.cpu_kernels == "baseline"


def test_baseline_gives_the_same_values():
    baseline = {"ATEN_CPU_CAPABILITY": "default", "CUDA_VISIBLE_DEVICES": ""}
    assert "CPU kernels   baseline" in run_python("-m", "torch_qdq", **baseline).stdout
    files = [f"tests/test_{name}.py" for name in VALUE_TESTS]
    result = run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, **baseline)
    assert result.returncode == 0, result.stdout[-5000:]


SCALE_GRADIENT = """
import numpy, torch, torch_qdq
x, grad = torch.from_numpy(numpy.random.default_rng(0).normal(size=(2, 301, 1003)))
for axis, shape in (None, ()), (0, 301), (1, 1003):
    scale = torch.ones(shape, dtype=x.dtype).div(30).requires_grad_()
    torch_qdq.fake_quantize_affine(x, scale, axis=axis).backward(grad)
    print(scale.grad.tolist())
"""


def test_baseline_sums_in_the_same_order():
    vector = run_python("-c", SCALE_GRADIENT)
    assert vector.returncode == 0, vector.stderr
    assert run_python("-c", SCALE_GRADIENT, ATEN_CPU_CAPABILITY="default").stdout == vector.stdout
