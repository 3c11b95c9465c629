"""Which nvcc setup.py takes or asks for, and which GPUs it builds for.

nvcc and torch's CUDA build are faked, so it runs anywhere.
"""

import importlib.util
import os
import runpy
import shutil
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch
from torch.utils import cpp_extension

from support import ROOT

setuptools = pytest.importorskip("setuptools", minversion="77", reason="setup.py needs setuptools")

CUDA_12 = "50 52 53 60 61 62 70 72 75 80 86 87 89 90"
CUDA_13 = "75 80 86 87 88 89 90 100 110 103 120 121"
FAKE_NVCC = """#!/bin/sh
case $* in
  --list-gpu-arch) printf 'compute_%s\\n' {architectures} ;;
  *"-ccbin gcc-99"*) echo 'host_config.h:137:2: error: unsupported GNU version!' >&2; exit 1 ;;
  *) echo '#$ gcc -D__CUDACC_VER_MAJOR__={major} ' >&2 ;;
esac
"""
COMPILER = "cuda-toolkit[nvcc,cccl]==13.0.*"
IN_PACKAGES = "site/nvidia/cu13"


@pytest.fixture
def toolkit(tmp_path):
    def install(folder, major=13, architectures=CUDA_13):
        nvcc = tmp_path / folder / "bin" / "nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(FAKE_NVCC.format(major=major, architectures=architectures))
        nvcc.chmod(0o755)
        return str(tmp_path / folder)

    return install


@pytest.fixture
def setup(tmp_path, monkeypatch):
    """Runs setup.py, which sees only the toolkits in `tmp_path`, and gives what it has decided."""
    which, find_spec = shutil.which, importlib.util.find_spec
    site = str(tmp_path / "site")

    def run(cuda="13.0", hip=None, place="isolated", system="linux", gpus=(False, ""), **variables):
        def find_torch_in_its_place(name, *args):
            is_visible = place == "visible" or (place == "isolated" and site in sys.path)
            return find_spec(name, *args) if name != "torch" or is_visible else None

        def which_of_ours(name, path):
            return which(name, path=path) if path.startswith(str(tmp_path)) else None

        decided = SimpleNamespace(environment={"PATH": f"{tmp_path}/system/bin"} | variables)
        with monkeypatch.context() as patch:
            patch.chdir(ROOT)
            patch.setattr(os, "environ", decided.environment)
            patch.setattr(sys, "platform", system)
            patch.setattr(sys, "path", [*sys.path, site] if place == "visible" else [*sys.path])
            patch.setattr(sysconfig, "get_path", lambda name: site)
            patch.setattr(importlib.util, "find_spec", find_torch_in_its_place)
            patch.setattr(shutil, "which", which_of_ours)
            patch.setattr(torch.version, "cuda", cuda)
            patch.setattr(torch.version, "hip", hip)
            patch.setattr(torch.cuda, "is_available", lambda: gpus[0])
            patch.setattr(torch._C, "_cuda_getArchFlags", lambda: gpus[1], raising=False)
            patch.setattr(cpp_extension, "CUDAExtension", cpp_extension.CppExtension)
            patch.setattr(setuptools, "setup", vars(decided).update)
            runpy.run_path("setup.py")
        return decided

    return run


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Runs the build's command with a fake compiler. Gives the reason that it has recorded."""

    def run(decided, cuda_fails=False):
        def compile_them(command):
            if cuda_fails and has_cuda(decided):
                raise RuntimeError("Error compiling objects for extension")

        distribution = setuptools.Distribution({"ext_modules": decided.ext_modules})
        command = decided.cmdclass["build_ext"](distribution)
        command.build_lib = str(tmp_path)
        command.ensure_finalized()
        (tmp_path / "torch_qdq").mkdir(exist_ok=True)
        with monkeypatch.context() as patch:
            patch.chdir(ROOT)
            patch.setenv("TORCH_QDQ_CUDA", decided.environment.get("TORCH_QDQ_CUDA", ""))
            patch.setattr(cpp_extension.BuildExtension, "build_extensions", compile_them)
            command.run()
        stamp = (tmp_path / "torch_qdq" / "_built_for.txt").read_text()
        version, _, reason = stamp.partition("\n")
        assert version == str(torch.__version__)
        assert has_cuda(decided) == (not reason)
        return reason

    return run


def has_cuda(decided):
    return any(each.endswith(".cu") for each in decided.ext_modules[0].sources)


@pytest.mark.parametrize("wanted", ["", "1"])
def test_pip_is_asked_for_a_compiler_which_the_next_run_uses(wanted, setup, toolkit, build):
    toolkit("system", major=12)
    assert setup(TORCH_QDQ_CUDA=wanted).setup_requires == [COMPILER]
    home = toolkit(IN_PACKAGES)
    decided = setup(TORCH_QDQ_CUDA=wanted)
    assert (decided.environment["CUDA_HOME"], decided.setup_requires) == (home, [])
    assert build(decided) == ""


@pytest.mark.parametrize(
    ("majors", "expected"),
    [
        ({"system": 13}, "system"),
        ({"system": 13, IN_PACKAGES: 13}, IN_PACKAGES),
        ({"home": 13, IN_PACKAGES: 13}, "home"),
        ({"home": 12, IN_PACKAGES: 13}, IN_PACKAGES),
    ],
)
def test_which_toolkit_comes_first(majors, expected, setup, toolkit):
    homes = {folder: toolkit(folder, major) for folder, major in majors.items()}
    decided = setup(place="visible", CUDA_HOME=homes.get("home", ""))
    assert decided.environment["CUDA_HOME"] == homes[expected]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"place": "visible"}, f"(there is none in PATH); run pip install '{COMPILER}'"),
        ({"cuda": "12.8"}, "install the CUDA 12 toolkit, or a torch for CUDA 13"),
        ({"system": "freebsd14"}, "install the CUDA 13 toolkit, and rebuild"),
        ({"cuda": None}, "torch is not a CUDA build"),
        ({"cuda": None, "hip": "7.1"}, "torch is a ROCm build"),
        ({"TORCH_QDQ_CUDA": "0"}, "TORCH_QDQ_CUDA was 0"),
    ],
)
def test_where_no_compiler_is_asked_for_the_build_says_why(options, reason, setup, build):
    decided = setup(**options)
    assert decided.setup_requires == []
    assert reason in build(decided)


def test_without_torch_the_compiler_comes_with_it(setup):
    assert setup(place=None).setup_requires == ["torch>=2.11", "numpy", "cuda-toolkit[nvcc,cccl]"]
    for options in {"TORCH_QDQ_CUDA": "0"}, {"system": "darwin"}:
        assert setup(place=None, **options).setup_requires == ["torch>=2.11", "numpy"]


def test_an_nvcc_that_will_not_do_is_named(setup, toolkit, build):
    home = toolkit("system")
    assert f"{home}/bin/nvcc is for CUDA 13" in build(setup(cuda="12.8"))
    reason = build(setup(CC="gcc-99"))
    assert 'fails with "unsupported GNU version!"' in reason
    assert reason.endswith("in CC and CXX")


def test_kernels_that_do_not_compile_leave_those_for_the_cpu(setup, toolkit, build):
    toolkit("system")
    assert "for 7.0 failed" in build(setup(TORCH_CUDA_ARCH_LIST="7.0"), cuda_fails=True)


def test_a_build_that_must_have_cuda_fails_without_it(setup, toolkit, build):
    with pytest.raises(SystemExit, match="TORCH_QDQ_CUDA is 1, but the build found no working"):
        build(setup(TORCH_QDQ_CUDA="1"))
    toolkit("system")
    with pytest.raises(RuntimeError, match="Error compiling"):
        build(setup(TORCH_QDQ_CUDA="1"), cuda_fails=True)
    with pytest.raises(SystemExit, match="must be 0 or 1, but got 'yes'"):
        setup(TORCH_QDQ_CUDA="yes")


@pytest.fixture
def architectures(setup, toolkit):
    def after_setup(of_nvcc, of_torch, has_gpu=False, **variables):
        toolkit("system", architectures=of_nvcc)
        decided = setup(gpus=(has_gpu, of_torch), **variables)
        return decided.environment.get("TORCH_CUDA_ARCH_LIST")

    return after_setup


@pytest.mark.parametrize(
    ("of_nvcc", "of_torch", "expected"),
    [
        (CUDA_13, "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120", "7.5+PTX;8.0+PTX"),
        (CUDA_12, "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", "5.0+PTX;8.0+PTX"),
        (CUDA_12, "sm_37 sm_70 sm_90", "7.0+PTX;8.0+PTX"),
        (CUDA_13, "sm_80 sm_90 sm_100", "8.0+PTX"),
        (CUDA_13, "sm_100a sm_120", "10.0+PTX"),
        (CUDA_13, None, "7.5+PTX;8.0+PTX"),
    ],
    ids=["turing", "maxwell", "too_old_for_nvcc", "ampere", "blackwell", "torch_does_not_say"],
)
def test_default_starts_at_the_oldest_shared_one(architectures, of_nvcc, of_torch, expected):
    assert architectures(of_nvcc, of_torch) == expected


def test_users_choice_is_kept(architectures):
    assert architectures(CUDA_13, "sm_75", TORCH_CUDA_ARCH_LIST="9.0") == "9.0"


def test_visible_gpus_are_left_to_torch(architectures):
    assert architectures(CUDA_13, "sm_75", has_gpu=True) is None
