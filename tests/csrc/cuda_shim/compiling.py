"""Builds the CUDA sources with the host compiler."""

import os
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.utils import cpp_extension

SHIM = Path(__file__).parent
PACKAGE = SHIM.parents[2] / "torch_qdq"
CSRC = PACKAGE / "csrc"


def _compiler(csrc, *arguments):
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-ffp-contract=off", "-fPIC"]
    # Packs are read through a type of their own, which nvcc allows.
    command += ["-fno-strict-aliasing", f"-I{SHIM}", f"-I{csrc}", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]


def _link(output, csrc, units, link_flags):
    """Each unit is (sources, flags), and is compiled as one file so that headers are read once."""

    def compile_unit(number, unit):
        sources, flags = unit
        joined = output.with_name(f"{output.stem}{number}.cpp")
        joined.write_text("".join(f'#include "{source}"\n' for source in sources))
        _compiler(csrc, *flags, "-c", joined, "-o", joined.with_suffix(".o"))
        return joined.with_suffix(".o")

    units = [*units, ([SHIM / "fibers.cpp"], ["-O2"])]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_unit, range(len(units)), units))
    _compiler(csrc, *objects, *link_flags, "-o", output)
    return output


def _launch_sources(csrc):
    return sorted([*csrc.glob("cuda/*.cpp"), *csrc.glob("cuda/*.cu")])


def build_package(folder, device=SHIM / "device.cpp", kernels=None):
    """Makes `folder` hold a torch_qdq whose ops run the CUDA kernels on CPU tensors.

    Another `device` sends them elsewhere, and `kernels` are the units that it needs.
    """
    ignore = shutil.ignore_patterns("csrc", "*.so", "__pycache__")
    package = shutil.copytree(PACKAGE, folder / "torch_qdq", ignore=ignore)
    ops = [path for path in [*CSRC.glob("*.cpp"), *CSRC.glob("ops/*.cpp")] if path.stem != "device"]
    includes = [
        f"-I{path}" for path in [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    ]
    if kernels is None:
        sources = [_launch_sources(CSRC), *([each] for each in sorted(CSRC.glob("cuda/ops/*")))]
        kernels = [(each, ["-O1"]) for each in sources]
    units = [([*sorted(ops), device], includes), *kernels]
    libraries = [*(f"-L{path}" for path in cpp_extension.library_paths()), "-lc10", "-ltorch_cpu"]
    _link(package / "_C.so", CSRC, units, ["-shared", *libraries])


def build_sanitized(folder, sanitizers, csrc=CSRC):
    flags = ["-O1", "-g1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    units = [([SHIM / "sanitized.cpp"], flags), (_launch_sources(csrc), flags)]
    return _link(folder / "sanitized", csrc, units, flags)
