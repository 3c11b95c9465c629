"""The CUDA kernels and their launch selection, run on the host. These are not GPU tests."""

import platform
import shutil
import subprocess

import pytest

from cuda_shim.compiling import CSRC, SHIM, build_package, build_sanitized
from support import files_named, run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the shim needs glibc's ucontext"),
]


@pytest.fixture(scope="module")
def run_in_shim(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shim")
    build_package(folder)
    assert "cuda shim" in run_python("-m", "torch_qdq", cwd=folder).stdout

    def run(*files, **environment):
        command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
        result = run_python(*command, cwd=folder, CUDA_VISIBLE_DEVICES="", **environment)
        assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]

    return run


def test_with_parameters_on_the_host(run_in_shim):
    names = "golden", "published", "edge_values", "errors", "dynamic", "packed", "refined"
    run_in_shim(*files_named(*names, "codebook"))


def test_with_parameters_on_the_device(run_in_shim):
    files = files_named("golden", "autograd", "requantize", "small_floats", "packed", "codebook")
    run_in_shim(*files, SHIM_DEVICE_PARAMETERS="1")


@pytest.mark.exhaustive
def test_every_layout(run_in_shim):
    run_in_shim(*files_named("kernels", "out"), SHIM_DEVICE_PARAMETERS="1")


def test_launch_counts_and_assertions(run_in_shim):
    run_in_shim(SHIM / "launch_checks.py")


def run_sanitized(folder, sanitizers, csrc=CSRC):
    # Older sanitizers cannot place their shadow memory among fully randomised addresses.
    command = ["setarch", "--addr-no-randomize", build_sanitized(folder, sanitizers, csrc)]
    options = {"TSAN_OPTIONS": "halt_on_error=1", "PATH": "/usr/bin:/bin"}
    return subprocess.run(command, capture_output=True, text=True, env=options)


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_sanitizers_are_clean(sanitizers, tmp_path):
    result = run_sanitized(tmp_path, sanitizers)
    assert (result.returncode, result.stdout) == (0, "finished\n"), result.stderr[-5000:]


@pytest.mark.parametrize(
    ("file", "sound", "faulty", "sanitizers", "report"),
    [
        ("pack.cuh", "(end - element,", "(end + 1 - element,", "address", "heap-buffer-overflow"),
        ("runs.cuh", "__syncthreads();", "", "thread", "data race"),
    ],
    ids=["overrun", "missing_barrier"],
)
def test_planted_fault_is_caught(file, sound, faulty, sanitizers, report, tmp_path):
    csrc = shutil.copytree(CSRC, tmp_path / "csrc")
    source = (csrc / "cuda" / file).read_text()
    assert source.count(sound) == 1
    (csrc / "cuda" / file).write_text(source.replace(sound, faulty))
    assert report in run_sanitized(tmp_path, sanitizers, csrc).stderr
