"""The kernels for CPUs that this one is not: under qemu, or with stand-ins for what that lacks.

Needs Debian's qemu-user and g++-aarch64-linux-gnu, on x86-64 with AVX2.
"""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cuda_shim.compiling import CSRC, build_package
from support import ROOT, files_named, run_python

pytestmark = pytest.mark.emulated
EMULATION = ROOT / "tests" / "csrc" / "emulation"
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]


def build_worker(folder, compiler, csrc, loops):
    """`loops` are the source and the further flags of each instruction set."""
    driver = ["launch.cpp", "schedule.cpp", "packed/launch.cpp"]
    units = [*loops, [EMULATION / "worker.cpp"], *([csrc / "cpu" / each] for each in driver)]
    command = [*compiler, "-std=c++20", "-ffp-contract=off", "-Wno-psabi", f"-I{csrc}"]

    def compile_unit(number, unit):
        subprocess.run([*command, *unit, "-c", "-o", folder / f"{number}.o"], check=True)
        return folder / f"{number}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_unit, range(len(units)), units))
    subprocess.run([*command, *objects, "-o", folder / "worker"], check=True)
    return folder / "worker"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    build_package(folder, EMULATION / "device.cpp", [])
    assert "CPU kernels   emulated" in run_python("-m", "torch_qdq", cwd=folder).stdout
    return folder


def check_worker(package, folder, command, kernels, names):
    """Runs the test files of those names on the worker, which must say that it has `kernels`."""
    fifos = {f"WORKER_{name.upper()}": str(folder / name) for name in ("requests", "results")}
    for fifo in fifos.values():
        os.mkfifo(fifo)
    redirected = ["sh", "-c", 'exec "$@" <requests >results 2>log', "sh", *command]
    with subprocess.Popen(redirected, cwd=folder) as worker:
        try:
            files = files_named(*names)
            result = run_python(*PYTEST, *files, cwd=package, CUDA_VISIBLE_DEVICES="", **fifos)
        finally:
            worker.kill()
    log = (folder / "log").read_text()
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:] + log[:5000]
    assert log == f"{kernels}\n"


@pytest.fixture(scope="module")
def neon_worker(tmp_path_factory):
    compiler = ["aarch64-linux-gnu-g++", "-O3", "-static"]
    loops = [[CSRC / "cpu/simd/neon.cpp"]]
    return build_worker(tmp_path_factory.mktemp("neon"), compiler, CSRC, loops)


def test_neon(package, neon_worker, tmp_path):
    names = "golden", "published", "edge_values", "requantize", "small_floats", "kernels", "packed"
    command = ["qemu-aarch64", "-cpu", "max", neon_worker]
    check_worker(package, tmp_path, command, "neon+dot", [*names, "refined", "codebook"])


def test_neon_without_dot_products(package, neon_worker, tmp_path):
    """With the golden cases too, in case a newer instruction has got into the other loops."""
    command = ["qemu-aarch64", "-cpu", "cortex-a53", neon_worker]
    check_worker(package, tmp_path, command, "neon", ["golden", "packed"])


# What a header cannot replace. The operands of the instruction stay as the source has them.
EDITS = {
    r'target\("avx512[^"]*"\)': 'target("avx2,fma,f16c")',
    r'asm\(\s*"[^"]*vpdpbusd %2, %1, %0"\s*: "\+."\((\w+)\)\s*: "."\((\w+)\), "."\((\w+)\)\)': (
        r"\1 = stand_in::vpdpbusd(\1, \2, \3)"
    ),
    r'asm\("" : "\+v"\(\w+\)\);': "",  # A hint that needs the vector to fit one register.
    r"loops_for<\w+>,\s+look_up[\w<>]+,": "nullptr, nullptr,",
}


@pytest.fixture(scope="module")
def x86_worker(tmp_path_factory):
    """The packed loops of each set, with stand-ins, under ASan and UBSan."""
    folder = tmp_path_factory.mktemp("x86")
    csrc = shutil.copytree(CSRC, folder / "csrc")
    for pattern, replacement in EDITS.items():
        sources = {path: path.read_text() for path in csrc.glob("cpu/*/*")}
        assert any(re.search(pattern, text) for text in sources.values()), pattern
        for path, text in sources.items():
            path.write_text(re.sub(pattern, replacement, text))
    stand_ins = ["-mavx2", "-mfma", "-mf16c", "-include", EMULATION / "stand_ins.h"]
    others = ["-DkBaselineKernels=kOtherKernels", "-O0", "-g0", "-fno-sanitize=all"]
    loops = [
        *([csrc / f"cpu/simd/{name}.cpp", *stand_ins] for name in ("avx512", "avx2")),
        [csrc / "cpu/simd/baseline.cpp"],
        [CSRC / "cpu/simd/baseline.cpp", *others],
    ]
    compiler = ["g++", "-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    # With these checks, or with any inlined, the unrolled loops take minutes to compile.
    compiler += ["-fno-sanitize-address-use-after-scope", "-fno-sanitize=null,object-size"]
    compiler += ["--param=asan-instrumentation-with-call-threshold=0"]
    return build_worker(folder, compiler, csrc, loops)


@pytest.mark.parametrize("kernels", ["baseline", "avx2", "avx2+dot", "avx512", "avx512+dot"])
def test_packed_loops_of_x86(kernels, package, x86_worker, tmp_path):
    name, _, has_vnni = kernels.partition("+")
    command = ["env", f"WORKER_SET={name}", *["WORKER_VNNI=1"] * bool(has_vnni)]
    # Older sanitizers cannot place their shadow memory among fully randomised addresses.
    command += ["setarch", "--addr-no-randomize", x86_worker]
    check_worker(package, tmp_path, command, kernels, ["packed"])


def test_baseline_on_a_cpu_without_avx():
    """The real library, in case the linker kept an AVX copy of a function that all share."""

    def run(*args):
        command = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable, *args]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert "CPU kernels   baseline" in run("-m", "torch_qdq").stdout
    result = run(*PYTEST, *files_named("golden", "packed"), "-k", "golden or edges_of_panels")
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]
