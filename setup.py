"""Compiles torch_qdq._C against the torch that the user already has."""

import importlib.util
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


def find_torch() -> bool:
    if importlib.util.find_spec("torch") is None:
        # pip's build isolation hides the user's packages, but still runs their interpreter.
        sys.path.append(sysconfig.get_path("platlib"))
    return importlib.util.find_spec("torch") is not None


def extension_arguments() -> dict[str, object]:
    import torch
    from torch.utils.cpp_extension import BuildExtension, CppExtension

    if torch.__version__ < "2.11.0.dev0":
        sys.exit(f"torch_qdq needs torch 2.11 or newer, but found {torch.__version__}")

    class Build(BuildExtension):
        def finalize_options(self) -> None:
            super().finalize_options()
            # ninja knows what is out of date; setuptools would overlook a change of torch.
            self.force = True
            self.build_temp = f"build/objects-torch-{torch.__version__}"

        def run(self) -> None:
            print(f"torch_qdq: building CPU kernels for torch {torch.__version__}")
            super().run()
            library = Path(self.get_ext_fullpath("torch_qdq._C"))
            library.with_name("_built_for.txt").write_text(torch.__version__)

    extension = CppExtension(
        "torch_qdq._C",
        sources=sorted(str(path) for path in CSRC.rglob("*.cpp")),
        include_dirs=[str(CSRC.resolve())],
        extra_compile_args={"cxx": COMPILE_FLAGS},
        py_limited_api=True,
    )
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
