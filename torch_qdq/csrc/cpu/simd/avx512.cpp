// The loops for x86-64 with AVX-512.
#ifdef __x86_64__

// Before the target is raised, for the reason that avx2.cpp gives.
#include <cpuid.h>
#include <immintrin.h>

#include <cmath>
#include <cstring>
#include <utility>
#include <variant>

#ifdef __clang__
#pragma clang attribute push(                                           \
    __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,f16c"))), \
    apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,f16c")
#endif

#include "cpu/packed/x86.h"
#include "cpu/simd/loops.h"
#include "cpu/simd/table_loops.h"
#include "cpu/simd/x86.h"

namespace qdq {

template <>
struct Float16Codec<Vec<float, 16>> {
  static QDQ_INLINE Vec<float, 16> widen(Vec<uint16_t, 16> half) {
    return _mm512_cvtph_ps(reinterpret<__m256i>(half));
  }
  static QDQ_INLINE Vec<uint16_t, 16> narrow(Vec<float, 16> v) {
    return reinterpret<Vec<uint16_t, 16>>(
        _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }
};

template <int kSize>
  requires(kSize <= 16)
struct Gather<Vec<float, 16>, kSize> {
  static QDQ_INLINE Vec<float, 16> from(
      const float* table, Vec<int32_t, 16> index) {
    const __m512 entries = _mm512_maskz_loadu_ps((1 << kSize) - 1, table);
    return _mm512_maskz_permutexvar_ps(0xffff, __m512i(index), entries);
  }
};

template <Vector To, Vector From>
  requires(SmallIntegers<From> && kLanes<From> == 16)
struct Conversion<To, From> {
  static QDQ_INLINE To convert(From from) {
    if constexpr (std::is_same_v<Scalar<From>, int8_t>) {
      return reinterpret<To>(_mm512_cvtepi8_epi32(reinterpret<__m128i>(from)));
    } else if constexpr (std::is_same_v<Scalar<From>, uint8_t>) {
      return reinterpret<To>(_mm512_cvtepu8_epi32(reinterpret<__m128i>(from)));
    } else if constexpr (std::is_same_v<Scalar<From>, int16_t>) {
      return reinterpret<To>(_mm512_cvtepi16_epi32(reinterpret<__m256i>(from)));
    } else {
      return reinterpret<To>(_mm512_cvtepu16_epi32(reinterpret<__m256i>(from)));
    }
  }
};

template <Vector To, Vector From>
  requires(SmallIntegers<To> && kLanes<To> == 16)
struct Conversion<To, From> {
  static QDQ_INLINE To convert(From from) {
    if constexpr (sizeof(Scalar<To>) == 1) {
      return reinterpret<To>(_mm512_cvtepi32_epi8(reinterpret<__m512i>(from)));
    } else {
      return reinterpret<To>(_mm512_cvtepi32_epi16(reinterpret<__m512i>(from)));
    }
  }
};

namespace cpu {
namespace {

struct Avx512 : X86, PackedX86 {
  static constexpr int kBytes = 64;
  static constexpr int kTileRows = 8;
  using Codes = Vec<int32_t, 16>;

  template <class Byte>
  static QDQ_INLINE Codes pack_bytes(Codes a, Codes b, Codes c, Codes d) {
    const __m512i low = _mm512_packs_epi32(__m512i(a), __m512i(b));
    const __m512i high = _mm512_packs_epi32(__m512i(c), __m512i(d));
    const __m512i bytes = std::is_signed_v<Byte>
        ? _mm512_packs_epi16(low, high)
        : _mm512_packus_epi16(low, high);
    // Each quarter of the register was packed by itself.
    const Codes order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return Codes(_mm512_maskz_permutexvar_epi32(0xffff, __m512i(order), bytes));
  }
};

// A permute reads 128 entries, and the byte's top bit chooses between two.
// Clang replaces the file's target with this one, so it repeats those features.
__attribute__((
    target("avx512f,avx512bw,avx512dq,avx512vl,f16c,avx512vbmi"))) void
permute_bytes(const TableOperands& operands, int64_t begin, int64_t end) {
  const auto* input = static_cast<const uint8_t*>(operands.input);
  const auto* table = static_cast<const uint8_t*>(operands.table);
  auto* output = static_cast<uint8_t*>(operands.output);
  __m512i quarters[4];
  for (int quarter = 0; quarter < 4; ++quarter) {
    quarters[quarter] = _mm512_loadu_si512(
        table + byte_table_index(operands.layout, uint8_t(64 * quarter)));
  }
  const bool streams = output != input && Avx512::streams(2 * operands.count) &&
      reinterpret_cast<uintptr_t>(output + begin) % 64 == 0;
  for (; begin + 64 <= end; begin += 64) {
    __builtin_prefetch(input + begin + kPrefetchBytes);
    const __m512i bytes = _mm512_loadu_si512(input + begin);
    const __m512i found = _mm512_mask_blend_epi8(
        _mm512_movepi8_mask(bytes),
        _mm512_permutex2var_epi8(quarters[0], bytes, quarters[1]),
        _mm512_permutex2var_epi8(quarters[2], bytes, quarters[3]));
    if (streams) {
      _mm512_stream_si512(reinterpret_cast<__m512i*>(output + begin), found);
    } else {
      _mm512_storeu_si512(output + begin, found);
    }
  }
  if (streams) {
    Avx512::finish_streaming();
  }
  for (; begin < end; ++begin) {
    output[begin] = table[byte_table_index(operands.layout, input[begin])];
  }
}

void look_up_with_permutes(
    const TableOperands& operands, int64_t begin, int64_t end) {
  if (!operands.interpolates && __builtin_cpu_supports("avx512vbmi")) {
    return permute_bytes(operands, begin, end);
  }
  look_up<Avx512>(operands, begin, end);
}

} // namespace

constinit const Kernels kAvx512Kernels{
    "avx512", loops_for<Avx512>, look_up_with_permutes, kPackedX86<Avx512>};

} // namespace cpu
} // namespace qdq

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif // __x86_64__
