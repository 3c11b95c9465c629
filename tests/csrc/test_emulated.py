"""The kernels for CPUs that this one is not, under qemu.

Needs Debian's qemu-user and g++-aarch64-linux-gnu, on x86-64.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cuda_shim.compiling import CSRC, build_package
from support import ROOT, files_named, run_python

pytestmark = pytest.mark.emulated
EMULATION = ROOT / "tests" / "csrc" / "emulation"
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]


def test_neon(tmp_path):
    sources = [
        EMULATION / "worker.cpp",
        *(CSRC / f"cpu/{each}.cpp" for each in ("launch", "schedule", "simd/neon")),
    ]
    compiler = [
        "aarch64-linux-gnu-g++",
        "-std=c++20",
        "-O3",
        "-ffp-contract=off",
        "-Wno-psabi",
        "-static",
    ]
    with ThreadPoolExecutor() as pool:
        package = pool.submit(build_package, tmp_path, EMULATION / "device.cpp", [])
        subprocess.run([*compiler, f"-I{CSRC}", *sources, "-o", tmp_path / "worker"], check=True)
        package.result()
    assert "emulated neon" in run_python("-m", "torch_qdq", cwd=tmp_path).stdout

    fifos = {f"WORKER_{name.upper()}": str(tmp_path / name) for name in ("requests", "results")}
    for fifo in fifos.values():
        os.mkfifo(fifo)
    command = ["sh", "-c", "exec qemu-aarch64 worker <requests >results"]
    with subprocess.Popen(command, cwd=tmp_path) as worker:
        try:
            files = files_named(
                "golden", "published", "edge_values", "requantize", "small_floats", "kernels"
            )
            result = run_python(*PYTEST, *files, cwd=tmp_path, CUDA_VISIBLE_DEVICES="", **fifos)
        finally:
            worker.kill()
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]


def test_baseline_on_a_cpu_without_avx():
    """The real library, in case the linker kept an AVX copy of a function that all share."""

    def run(*args):
        command = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable, *args]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert "CPU kernels   baseline" in run("-m", "torch_qdq").stdout
    result = run(*PYTEST, *files_named("golden"))
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]
