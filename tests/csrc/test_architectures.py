"""Which GPUs setup.py builds for. nvcc and torch's CUDA build are faked, so it runs anywhere."""

import os
import runpy

import pytest
import torch
from torch.utils import cpp_extension

from support import ROOT

setuptools = pytest.importorskip("setuptools", minversion="77", reason="setup.py needs setuptools")

CUDA_12 = "50 52 53 60 61 62 70 72 75 80 86 87 89 90"
CUDA_13 = "75 80 86 87 88 89 90 100 110 103 120 121"
FAKE_NVCC = """#!/bin/sh
case $1 in
  --list-gpu-arch) printf 'compute_%s\\n' {} ;;
  *) echo '-D__CUDACC_VER_MAJOR__=13 ' >&2 ;;
esac
"""


@pytest.fixture
def architectures(tmp_path, monkeypatch):
    def after_setup(of_nvcc, of_torch, has_gpu=False, **environment):
        nvcc = tmp_path / "bin" / "nvcc"
        nvcc.parent.mkdir()
        nvcc.write_text(FAKE_NVCC.format(of_nvcc))
        nvcc.chmod(0o755)
        environment |= {"CUDA_HOME": str(tmp_path), "TORCH_QDQ_CUDA": "1"}
        with monkeypatch.context() as patch:
            patch.chdir(ROOT)
            patch.setattr(os, "environ", environment)
            patch.setattr(torch.version, "cuda", "13.0")
            patch.setattr(torch.cuda, "is_available", lambda: has_gpu)
            patch.setattr(torch._C, "_cuda_getArchFlags", lambda: of_torch, raising=False)
            patch.setattr(cpp_extension, "CUDAExtension", cpp_extension.CppExtension)
            patch.setattr(setuptools, "setup", dict)
            runpy.run_path("setup.py")
        return environment.get("TORCH_CUDA_ARCH_LIST")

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
