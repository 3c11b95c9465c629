// The loops for x86-64 with AVX2 and F16C.
#ifdef __x86_64__

// The standard library comes before the target is raised. The linker keeps one
// copy of each of its inline functions, and that copy must run on any CPU.
#include <immintrin.h>

#include <cmath>
#include <cstring>
#include <utility>
#include <variant>

#ifdef __clang__
#pragma clang attribute push( \
    __attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

#include "cpu/simd/loops.h"
#include "cpu/simd/table_loops.h"
#include "cpu/simd/x86.h"

namespace qdq::cpu {
namespace {

struct Avx2 : X86 {
  static constexpr int kBytes = 32;
};

} // namespace

constinit const Kernels kAvx2Kernels{"avx2", loops_for<Avx2>, look_up<Avx2>};

} // namespace qdq::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif // __x86_64__
