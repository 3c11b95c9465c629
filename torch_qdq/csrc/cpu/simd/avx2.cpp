// The loops for x86-64 with AVX2, FMA and F16C.
#ifdef __x86_64__

// The standard library comes before the target is raised. The linker keeps one
// copy of each of its inline functions, and that copy must run on any CPU.
#include <cpuid.h>
#include <immintrin.h>

#include <cmath>
#include <cstring>
#include <utility>
#include <variant>

#ifdef __clang__
#pragma clang attribute push( \
    __attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#include "cpu/packed/x86.h"
#include "cpu/simd/loops.h"
#include "cpu/simd/table_loops.h"
#include "cpu/simd/x86.h"

namespace qdq::cpu {
namespace {

struct Avx2 : X86, PackedX86 {
  static constexpr int kBytes = 32;
  static constexpr int kTileRows = 4;
  using Codes = Vec<int32_t, 8>;

  template <class Byte>
  static QDQ_INLINE Codes pack_bytes(Codes a, Codes b, Codes c, Codes d) {
    const __m256i low = _mm256_packs_epi32(__m256i(a), __m256i(b));
    const __m256i high = _mm256_packs_epi32(__m256i(c), __m256i(d));
    const __m256i bytes = std::is_signed_v<Byte>
        ? _mm256_packs_epi16(low, high)
        : _mm256_packus_epi16(low, high);
    // Each half of the register was packed by itself.
    return Codes(_mm256_permutevar8x32_epi32(
        bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
};

} // namespace

constinit const Kernels kAvx2Kernels{
    "avx2", loops_for<Avx2>, look_up<Avx2>, kPackedX86<Avx2>};

} // namespace qdq::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif // __x86_64__
