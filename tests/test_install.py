"""Importing a build that does not fit, and installing outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

import torch_qdq
from support import ROOT, run_python
from torch_qdq import _extension
from torch_qdq.__main__ import main

USE_IT = "import torch, torch_qdq as q; print(q.quantize_affine(torch.ones(1), 0.5), q.__file__)"


@pytest.fixture
def package_copy(tmp_path):
    ignore = shutil.ignore_patterns("csrc", "__pycache__")
    return shutil.copytree(Path(torch_qdq.__file__).parent, tmp_path / "torch_qdq", ignore=ignore)


def test_another_torch_fails_before_the_library_loads(package_copy):
    (package_copy / "_built_for.txt").write_text("2.0.1+cu118")
    next(package_copy.glob("_C*.so")).write_bytes(b"would not load")
    error = run_python("-c", "import torch_qdq", cwd=package_copy.parent).stderr
    assert (
        f"ImportError: torch_qdq was built for torch 2.0.1+cu118, but torch {torch.__version__}"
        in error
    )
    assert "pip install --no-build-isolation --no-deps --no-cache-dir --force-reinstall" in error


def test_source_that_was_never_built_says_so(package_copy):
    (package_copy / "_built_for.txt").unlink()
    error = run_python("-c", "import torch_qdq", cwd=package_copy.parent).stderr
    assert "is not compiled" in error
    assert "pip install" in error


def test_main_says_what_was_built():
    report = run_python("-m", "torch_qdq").stdout
    for fact in torch_qdq.__version__, torch.__version__, "CPU kernels", "CUDA kernels":
        assert fact in report


@pytest.mark.parametrize(
    ("has_cuda", "stamp", "expected"),
    [
        (False, "2.14.1\nit rained; wait", "it rained; wait."),
        (False, "2.14.1", "the build left them out; rebuild with TORCH_QDQ_CUDA=1."),
        (True, "2.14.1", None),
    ],
)
def test_main_says_why_there_is_no_cuda(has_cuda, stamp, expected, tmp_path, monkeypatch, capsys):
    (tmp_path / "stamp").write_text(stamp)
    monkeypatch.setattr(_extension, "_STAMP", tmp_path / "stamp")
    monkeypatch.setattr(_extension.native, "has_cuda", has_cuda)
    expected = expected and f"torch_qdq has no CUDA kernels because {expected}"
    assert _extension.why_no_cuda() == expected
    main()
    lines = capsys.readouterr().out.splitlines()
    assert [each for each in lines if "because" in each] == ([expected] if expected else [])


@pytest.mark.parametrize("cuda", [None, "12.8", "13.0"])
def test_a_rebuild_gets_the_compiler_that_the_first_build_fetched(cuda, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    has_compiler = f"'cuda-toolkit[nvcc,cccl]=={cuda}.*'" in _extension.rebuild_instructions()
    assert has_compiler == (cuda == "13.0")


def run(*command, cwd):
    # The CUDA kernels would only add minutes.
    environment = os.environ | {"TORCH_QDQ_CUDA": "0"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def environment_with_our_torch(folder):
    """A new virtual environment whose site-packages link to what this one has installed."""
    venv.create(folder, with_pip=True)
    packages = Path(sysconfig.get_path("platlib", "venv", {"base": folder, "platbase": folder}))
    for installed in (entry for each in site.getsitepackages() for entry in Path(each).glob("*")):
        is_tooling = installed.name.startswith(("pip", "setuptools", "ninja"))
        if not (
            is_tooling or "torch_qdq" in installed.name or (packages / installed.name).exists()
        ):
            (packages / installed.name).symlink_to(installed)
    return folder / "bin" / "python"


@pytest.mark.slow
def test_sdist_builds_a_wheel_for_the_users_torch(tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "-n", "-o", tmp_path, ROOT, cwd=tmp_path)
    python = environment_with_our_torch(tmp_path / "environment")
    (sdist,) = tmp_path.glob("*.tar.gz")
    run(python, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        version, reason = archive.read("torch_qdq/_built_for.txt").decode().splitlines()
        assert version == str(torch.__version__)
        assert reason.startswith("TORCH_QDQ_CUDA was 0")
        assert all(name.startswith("torch_qdq") for name in archive.namelist())

    run(python, "-m", "pip", "install", "--no-deps", wheel, cwd=tmp_path)
    output = run(python, "-c", USE_IT, cwd=tmp_path)
    assert output.startswith(f"tensor([2], dtype=torch.int8) {tmp_path}")
