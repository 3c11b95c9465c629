"""Compiles torch_qdq._C against the torch that the user already has."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup

CSRC = Path("torch_qdq/csrc")

COMPILE_FLAGS = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-ffp-contract=off",  # A fused multiply-add would change the bits.
    "-falign-loops=64",  # A short loop across two cache lines can take a third longer.
    "-fvisibility=hidden",
    "-Wno-psabi",  # About passing wide vectors between functions that are always inlined.
    # Without OpenMP, at::parallel_for is a serial loop. The runtime is torch's own.
    *(["-Xpreprocessor"] if sys.platform == "darwin" else []),
    "-fopenmp",
]

# For `make test-sanitized`. With -O3, the instrumented loops take too long to compile.
SANITIZER_FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g1"]

NVCC_FLAGS = ["-std=c++20", "-O3", "--fmad=false"]

# The nvcc extra brings its own runtime, so the build needs nothing from torch's `nvidia` folder.
PYPI_COMPILER = "cuda-toolkit[nvcc,cccl]"


class NoCudaError(Exception):
    """Says why the CUDA kernels cannot be built, and what would help."""


def cuda_setting() -> str:
    wanted = os.environ.get("TORCH_QDQ_CUDA", "")
    if wanted not in ("", "0", "1"):
        sys.exit(f"TORCH_QDQ_CUDA must be 0 or 1, but got {wanted!r}")
    return wanted


def compiler_packages(torch_cuda: str | None) -> list[str]:
    """Those for CUDA 12 have only ptxas. Their own markers leave out CPUs that have no wheels."""
    if torch_cuda is None or int(torch_cuda.split(".")[0]) < 13 or not may_fetch_compiler():
        return []
    return [f"{PYPI_COMPILER}=={torch_cuda}.*"]


def may_fetch_compiler() -> bool:
    return sys.platform == "linux" and cuda_setting() != "0"


def try_nvcc(nvcc: str, major: str) -> str:
    """Compiles a little, as nvcc may lack headers or reject the host compiler. Gives its folder."""
    host = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []  # As torch does.
    source = ["-include", "cuda_fp16.h", "-x", "cu", os.devnull]
    with tempfile.TemporaryDirectory() as folder:
        command = [nvcc, "--verbose", *NVCC_FLAGS, *host, *source, "-c", "-o", f"{folder}/trial.o"]
        trial = subprocess.run(command, capture_output=True, text=True, errors="replace")
    found = re.search(r"__CUDACC_VER_MAJOR__=(\d+)", trial.stderr)
    if found and found[1] != major:
        raise NoCudaError(f"{nvcc} is for CUDA {found[1]}")
    if trial.returncode or not found:
        error = re.search(r"^(?!#).*?(?:error|fatal) *: (.*?)( The nvcc|$)", trial.stderr, re.M)
        raise NoCudaError(f"{nvcc} fails" + (f' with "{error[1]}"' if error else ""))
    # nvcc may be a wrapper script, so its own path says nothing about the toolkit's.
    top = re.search(r"^#\$ TOP=(.*)$", trial.stderr, re.MULTILINE)
    return os.path.normpath(top[1]) if top else str(Path(nvcc).parent.parent)


def find_toolkit(torch_cuda: str | None, torch_hip: str | None) -> str:
    if cuda_setting() == "0":
        raise NoCudaError("TORCH_QDQ_CUDA was 0; rebuild without it")
    if torch_cuda is None:
        kind = "a ROCm build" if torch_hip else "not a CUDA build"
        raise NoCudaError(f"torch is {kind}; for an NVIDIA GPU, install a CUDA build and rebuild")
    major = torch_cuda.split(".")[0]
    # Not by importing `nvidia`, which pip's build environment and the user's both have.
    packages = [f"{each}/nvidia/cu{major}/bin" for each in sys.path]
    if home := os.environ.get("CUDA_HOME"):
        places = [f"{home}/bin", *packages]
    else:
        places = [*packages, *os.get_exec_path(), "/usr/local/cuda/bin"]
    failures = []
    for nvcc in dict.fromkeys(filter(None, (shutil.which("nvcc", path=each) for each in places))):
        try:
            return try_nvcc(nvcc, major)
        except NoCudaError as failure:
            failures.append(str(failure))
    cure = f"install the CUDA {major} toolkit"
    if requirements := compiler_packages(torch_cuda):
        cure = f"run pip install '{requirements[0]}'"
    elif may_fetch_compiler():
        cure += ", or a torch for CUDA 13, whose nvcc pip can fetch"
    details = "; ".join(failures) or f"there is none in {places[0] if home else 'PATH'}"
    raise NoCudaError(
        f"the build found no working nvcc for CUDA {major} ({details}); {cure}, and rebuild"
        + (" with a C++ compiler that nvcc supports in CC and CXX" if " fails" in details else "")
    )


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


def make_extension(torch_cuda: str | None) -> Extension:
    """With the CPU kernels alone if there is no CUDA version."""
    from torch.utils.cpp_extension import CppExtension, CUDAExtension

    sanitizers = SANITIZER_FLAGS if os.environ.get("TORCH_QDQ_SANITIZE") == "1" else []
    sources = [*CSRC.rglob("*.cpp"), *CSRC.rglob("*.cu")]
    extension = (CUDAExtension if torch_cuda else CppExtension)(
        "torch_qdq._C",
        sources=sorted(str(path) for path in sources if torch_cuda or "cuda" not in path.parts),
        define_macros=[("QDQ_WITH_CUDA", None)] if torch_cuda else [],
        include_dirs=[str(CSRC.resolve())],
        extra_compile_args={"cxx": COMPILE_FLAGS + sanitizers, "nvcc": [*NVCC_FLAGS]},
        extra_link_args=sanitizers,
        py_limited_api=True,
    )
    if torch_cuda:
        # The toolkit from PyPI has no libcudart.so, only the name with a version. The library
        # needs no path to it, as torch has loaded its own copy by then.
        runtime = f":libcudart.so.{torch_cuda.split('.')[0]}"
        extension.libraries = [
            runtime if name == "cudart" else name for name in extension.libraries
        ]
    return extension


def extension_arguments(is_isolated: bool) -> dict[str, object]:
    import torch

    if torch.__version__ < "2.11.0.dev0":
        sys.exit(f"torch_qdq needs torch 2.11 or newer, but found {torch.__version__}")

    try:
        toolkit, why_not = find_toolkit(torch.version.cuda, torch.version.hip), ""
    except NoCudaError as reason:
        toolkit, why_not = None, str(reason)
    summary = f"CPU kernels only, because {why_not}"
    if toolkit:
        os.environ["CUDA_HOME"] = toolkit  # Read when cpp_extension is imported.
        if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
            # Without a GPU, torch 2.11's torch.cuda.get_arch_list() is empty.
            torch_flags = torch._C._cuda_getArchFlags() or ""
            os.environ["TORCH_CUDA_ARCH_LIST"] = default_architectures(toolkit, torch_flags)
        architectures = os.environ.get("TORCH_CUDA_ARCH_LIST") or "the visible GPUs"
        summary = f"CPU kernels, and CUDA kernels for {architectures}"

    from torch.utils.cpp_extension import BuildExtension

    class Build(BuildExtension):
        why_no_cuda = why_not

        def finalize_options(self) -> None:
            super().finalize_options()
            # ninja knows what is out of date; setuptools would overlook a change of torch.
            self.force = True
            self.build_temp = f"build/objects-torch-{torch.__version__}"

        def run(self) -> None:
            # No sooner, as pip first runs this file to ask whether to fetch a compiler.
            if why_not and cuda_setting() == "1":
                sys.exit(f"TORCH_QDQ_CUDA is 1, but {why_not}")
            print(f"torch_qdq for torch {torch.__version__}: building {summary}", flush=True)
            super().run()
            # pip hides what a build prints, so the package repeats the reason.
            stamp = Path(self.get_ext_fullpath("torch_qdq._C")).with_name("_built_for.txt")
            stamp.write_text(f"{torch.__version__}\n{self.why_no_cuda}".strip(), encoding="utf-8")

        def build_extensions(self) -> None:
            try:
                super().build_extensions()
            except Exception as error:  # Such as for a GPU that is too old for nvcc.
                if why_not or cuda_setting() == "1":
                    raise
                print(f"torch_qdq: building CPU kernels only, after {error!r}", flush=True)
                self.why_no_cuda = (
                    f"compiling them for {architectures} failed; rebuild with TORCH_QDQ_CUDA=1 "
                    "to see the error"
                )
                vars(self.extensions[0]).update(vars(make_extension(None)))
                super().build_extensions()

    # Without isolation, a requirement would not be installed, and could only fail the build.
    fetches_compiler = is_isolated and not toolkit
    return {
        "setup_requires": compiler_packages(torch.version.cuda) if fetches_compiler else [],
        "ext_modules": [make_extension(torch.version.cuda if toolkit else None)],
        "cmdclass": {"build_ext": Build},
        "options": {"bdist_wheel": {"py_limited_api": "cp310"}},
    }


# pip installs `setup_requires` into the build environment, then runs this file again.
is_hidden = importlib.util.find_spec("torch") is None
if is_hidden:
    # pip's build isolation hides the user's packages, but still runs their interpreter.
    sys.path.append(sysconfig.get_path("platlib"))
if importlib.util.find_spec("torch"):
    setup(**extension_arguments(is_isolated=is_hidden))
else:
    # pip asks only once, so the compiler comes along. torch's requirements fix its version.
    compiler = [PYPI_COMPILER] if may_fetch_compiler() else []
    setup(setup_requires=["torch>=2.11", "numpy", *compiler])
