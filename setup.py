"""Compiles torch_qdq._C against the torch that the user already has."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import setup

CSRC = Path("torch_qdq/csrc")

COMPILE_FLAGS = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-ffp-contract=off",  # A fused multiply-add would change the bits.
    "-fvisibility=hidden",
    "-Wno-psabi",  # About passing wide vectors between functions that are always inlined.
    # Without OpenMP, at::parallel_for is a serial loop. The runtime is torch's own.
    *(["-Xpreprocessor"] if sys.platform == "darwin" else []),
    "-fopenmp",
]

# For `make test-sanitized`. With -O3, the instrumented loops take too long to compile.
SANITIZER_FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g1"]

NVCC_FLAGS = ["-std=c++20", "-O3", "--fmad=false"]


class NoCudaError(Exception):
    """Says why the CUDA kernels cannot be built."""


def find_toolkit(torch_cuda: str | None) -> str:
    if torch_cuda is None:
        raise NoCudaError("torch is not a CUDA build")
    home = os.environ.get("CUDA_HOME")
    places = [f"{home}/bin"] if home else [*os.get_exec_path(), "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(places))
    if nvcc is None:
        raise NoCudaError(f"there is no nvcc in {places[0] if home else 'PATH'}")
    # nvcc may be a wrapper script, so its own path says nothing about the toolkit's.
    dry_run = [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]
    settings = subprocess.run(dry_run, capture_output=True, text=True).stderr
    major = torch_cuda.split(".")[0]
    top = re.search(r"^#\$ TOP=(.*)$", settings, re.MULTILINE)
    if f"__CUDACC_VER_MAJOR__={major} " not in settings:
        raise NoCudaError(f"{nvcc} is not a working nvcc of CUDA {major}, which torch uses")
    return os.path.normpath(top[1]) if top else str(Path(nvcc).parent.parent)


def choose_cuda(torch_cuda: str | None) -> tuple[str | None, str]:
    """The toolkit's folder, or None and the reason."""
    wanted = os.environ.get("TORCH_QDQ_CUDA", "")
    if wanted not in ("", "0", "1"):
        sys.exit(f"TORCH_QDQ_CUDA must be 0 or 1, but got {wanted!r}")
    if wanted == "0":
        return None, "TORCH_QDQ_CUDA is 0"
    try:
        return find_toolkit(torch_cuda), ""
    except NoCudaError as reason:
        if wanted == "1":
            sys.exit(f"TORCH_QDQ_CUDA is 1, but {reason}")
        return None, str(reason)


def default_architectures(toolkit: str, torch_flags: str) -> str:
    """For a build with no GPU in sight: enough to run on every card that torch runs on.

    Each architecture is compiled separately, so there are at most two. The oldest reaches all
    later cards through its PTX, which the driver compiles on first use. 8.0 spares Ampere and
    Ada cards that wait.
    """
    command = [f"{toolkit}/bin/nvcc", "--list-gpu-arch"]
    nvcc_flags = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    of_nvcc, of_torch = (
        {int(number) for number in re.findall(r"_(\d+)", flags)}
        for flags in (nvcc_flags, torch_flags)
    )
    oldest = min(of_nvcc & of_torch or of_nvcc)
    return ";".join(f"{each // 10}.{each % 10}+PTX" for each in sorted({oldest, max(oldest, 80)}))


def find_torch() -> bool:
    if importlib.util.find_spec("torch") is None:
        # pip's build isolation hides the user's packages, but still runs their interpreter.
        sys.path.append(sysconfig.get_path("platlib"))
    return importlib.util.find_spec("torch") is not None


def extension_arguments() -> dict[str, object]:
    import torch

    if torch.__version__ < "2.11.0.dev0":
        sys.exit(f"torch_qdq needs torch 2.11 or newer, but found {torch.__version__}")

    toolkit, why_not = choose_cuda(torch.version.cuda)
    summary = f"CPU kernels only, because {why_not}"
    if toolkit:
        os.environ["CUDA_HOME"] = toolkit  # Read when cpp_extension is imported.
        if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
            # Without a GPU, torch 2.11's torch.cuda.get_arch_list() is empty.
            torch_flags = torch._C._cuda_getArchFlags() or ""
            os.environ["TORCH_CUDA_ARCH_LIST"] = default_architectures(toolkit, torch_flags)
        architectures = os.environ.get("TORCH_CUDA_ARCH_LIST") or "the visible GPUs"
        summary = f"CPU kernels, and CUDA kernels for {architectures}"

    from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

    class Build(BuildExtension):
        def finalize_options(self) -> None:
            super().finalize_options()
            # ninja knows what is out of date; setuptools would overlook a change of torch.
            self.force = True
            self.build_temp = f"build/objects-torch-{torch.__version__}"

        def run(self) -> None:
            print(f"torch_qdq for torch {torch.__version__}: building {summary}", flush=True)
            super().run()
            library = Path(self.get_ext_fullpath("torch_qdq._C"))
            library.with_name("_built_for.txt").write_text(torch.__version__)

    sanitizers = SANITIZER_FLAGS if os.environ.get("TORCH_QDQ_SANITIZE") == "1" else []
    sources = [*CSRC.rglob("*.cpp"), *CSRC.rglob("*.cu")]
    extension = (CUDAExtension if toolkit else CppExtension)(
        "torch_qdq._C",
        sources=sorted(str(path) for path in sources if toolkit or "cuda" not in path.parts),
        define_macros=[("QDQ_WITH_CUDA", None)] if toolkit else [],
        include_dirs=[str(CSRC.resolve())],
        extra_compile_args={"cxx": COMPILE_FLAGS + sanitizers, "nvcc": NVCC_FLAGS},
        extra_link_args=sanitizers,
        py_limited_api=True,
    )
    if toolkit:
        # The toolkit from PyPI has no libcudart.so, only the name with a version.
        runtime = f":libcudart.so.{torch.version.cuda.split('.')[0]}"
        extension.libraries = [
            runtime if name == "cudart" else name for name in extension.libraries
        ]
    return {
        "ext_modules": [extension],
        "cmdclass": {"build_ext": Build},
        "options": {"bdist_wheel": {"py_limited_api": "cp310"}},
    }


if find_torch():
    setup(**extension_arguments())
else:
    # pip installs this into the build environment, then runs this file again.
    setup(setup_requires=["torch>=2.11", "numpy"])
