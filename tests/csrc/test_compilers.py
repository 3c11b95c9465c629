"""Other compilers than the build's: GCC 11, alone and under nvcc, and Clang. Needs no GPU."""

import re
import shutil
import subprocess
import sysconfig

import pytest
import torch
from torch.utils import cpp_extension

from cuda_shim.compiling import CSRC, build_package
from support import files_named, run_python

pytestmark = pytest.mark.slow
needs_gcc_11 = pytest.mark.skipif(not shutil.which("g++-11"), reason="needs g++-11")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
TORCH_INCLUDES = [f"-I{path}" for path in cpp_extension.include_paths()]


def gcc_11(source, *options):
    command = ["g++-11", "-std=c++20", "-Wno-psabi", f"-I{CSRC}", *options, "-x", "c++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]


@needs_gcc_11
def test_every_source_is_accepted():
    loops = sorted(CSRC.glob("cpu/simd/*.cpp"))
    rest = sorted(set(CSRC.rglob("*.cpp")) - set(loops))
    includes = [*TORCH_INCLUDES, f"-I{sysconfig.get_path('include')}"]
    # The rest as one file, so that torch's headers are read once.
    for paths in [*([path] for path in loops), rest]:
        gcc_11("".join(f'#include "{path}"\n' for path in paths), "-fsyntax-only", *includes)


GATHER_PAIRS = """
#include <cstdio>
#include "cpu/simd/table_loops.h"
template <int kCount>
void print_pairs(const int16_t* table, const int16_t* codes) {
  const auto pairs = qdq::cpu::gather_pairs<qdq::Vec<int32_t, kCount>>(table, codes);
  for (int lane = 0; lane < kCount; ++lane) std::printf("%d ", pairs[lane]);
}
int main() {
  int16_t table[513], codes[16];
  for (int i = 0; i < 513; ++i) table[i] = i;
  for (int i = 0; i < 16; ++i) codes[i] = 128 * i;
  print_pairs<4>(table, codes);
  print_pairs<8>(table, codes);
  print_pairs<16>(table, codes);
}
"""


@needs_gcc_11
def test_table_entries_reach_their_lanes(tmp_path):
    """This is the only code that GCC 11 does not share with the other compilers."""
    gcc_11(GATHER_PAIRS, "-O3", "-o", tmp_path / "gather")
    output = subprocess.run(tmp_path / "gather", capture_output=True, text=True, check=True).stdout
    indices = [256 + lane for count in (4, 8, 16) for lane in range(count)]
    assert output.split() == [str(index | (index + 1) << 16) for index in indices]


@needs_gcc_11
@pytest.mark.exhaustive
def test_cpu_kernels_give_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "g++-11")
    loops = [([path], ["-O3", "-Wno-psabi"]) for path in sorted(CSRC.glob("cpu/simd/*.cpp"))]
    rest = (sorted([*CSRC.glob("cpu/*.cpp"), *CSRC.glob("cpu/packed/*.cpp")]), TORCH_INCLUDES)
    build_package(tmp_path, CSRC / "device.cpp", [rest, *loops])

    files = files_named("golden", "edge_values", "requantize", "small_floats", "kernels", "packed")
    command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    best = torch.backends.cpu.get_cpu_capability()
    for capability in ["default", "", *["avx2"] * (best == "AVX512")]:
        environment = {"ATEN_CPU_CAPABILITY": capability, "CUDA_VISIBLE_DEVICES": ""}
        result = run_python(*command, cwd=tmp_path, **environment)
        assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]


CLANG = shutil.which("clang++-16") or shutil.which("clang++")


@pytest.mark.skipif(not CLANG, reason="needs clang++")
@pytest.mark.parametrize("source", sorted(CSRC.glob("cpu/simd/*.cpp")), ids=lambda path: path.stem)
def test_clang_accepts_the_loops(source):
    # Target features are checked as code is generated, which -fsyntax-only would leave out.
    command = [CLANG, "-std=c++20", "-Wno-psabi", f"-I{CSRC}", "-c", "-Xclang", "-emit-llvm-only"]
    result = subprocess.run([*command, source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]


def nvcc(source, folder, *options):
    """Compiles for nvcc's oldest architecture, as a build that sees no GPU may."""
    listed = subprocess.run(["nvcc", "--list-gpu-arch"], capture_output=True, text=True).stdout
    oldest = min(map(int, re.findall(r"\d+", listed)))
    (folder / "unit.cu").write_text(source)
    command = ["nvcc", "-std=c++20", "--expt-relaxed-constexpr", f"-arch=sm_{oldest}", *options]
    command += ["-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", f"-I{CSRC}", *TORCH_INCLUDES, "unit.cu"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


# An instance of each kernel, and every type that any instance takes.
EVERY_KERNEL = """
#include "cuda/kernels.cuh"
#include "cuda/merge.cu"
#include "cuda/packed.cu"
#include "cuda/sort.cu"
#include "cuda/table.cu"
#include "cuda/upload.cu"
using namespace qdq;
using namespace qdq::cuda;
template struct qdq::cuda::KernelsOf<
    QuantizeAndDequantize<Range::Observed>, Signature<float, Float16, Float16>>;
template struct qdq::cuda::KernelsOf<
    DequantizeAffineBackward, Signature<double, int32_t, Absent, double>>;
"""
FORMULAS = re.search(r"std::variant<(.*?)>;", (CSRC / "core/ops.h").read_text(), re.DOTALL)[1]
ARGUMENT_TYPES = [
    *(name.strip() for name in FORMULAS.split(",")),
    *("Operands", "RunPlan", "ColumnPlan", "Merge", "TableOperands", "Parcel"),
    *("PackedDequantization", "CodebookSort"),
]


@needs_gcc_11
@needs_nvcc
def test_host_and_gpu_agree_on_the_size_of_each_kernel_argument(tmp_path):
    """Evidence for the rule that start() asserts, from the compiler that needs the rule."""
    on_gpu = "".join(
        f"__device__ int size_{index} = sizeof({name});\n"
        for index, name in enumerate(ARGUMENT_TYPES)
    )
    result = nvcc(EVERY_KERNEL + on_gpu, tmp_path, "-ccbin=g++-11", "-ptx")
    assert result.returncode == 0, result.stderr[-5000:]
    sizes = dict(re.findall(r"size_(\d+) = (\d+);", (tmp_path / "unit.ptx").read_text()))

    on_host = "".join(
        f'static_assert(sizeof({name}) == {sizes[str(index)]}, "{name} differs on the host");\n'
        for index, name in enumerate(ARGUMENT_TYPES)
    )
    source = f"{EVERY_KERNEL}#ifndef __CUDA_ARCH__\n{on_host}#endif\n"
    result = nvcc(source, tmp_path, "-ccbin=g++-11", "-c")
    assert result.returncode == 0, result.stderr[-5000:]


@needs_nvcc
@pytest.mark.parametrize("argument", ["Derived", "Holder"])
def test_argument_that_could_use_tail_padding_does_not_compile(argument, tmp_path):
    source = f"""
    #include "cuda/platform.cuh"
    struct Base {{ double* wide = nullptr; bool narrow = false; }};
    struct Derived : Base {{ int in_the_padding; }};
    struct Holder {{ Derived member; }};
    __global__ void kernel(int, {argument}) {{}}
    void launch(qdq::cuda::Stream& stream) {{ start(kernel, {{1, 1}}, stream, 0, {argument}{{}}); }}
    """
    assert "must not add members to a base" in nvcc(source, tmp_path, "-ptx").stderr
