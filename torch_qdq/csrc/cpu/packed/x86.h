// What AVX2 and AVX-512 bring to packed products. Include this after raising
// the target.
#pragma once

#include "cpu/packed/loops.h"
#include "cpu/simd/x86.h"

namespace qdq::cpu {
namespace {

struct PackedX86 {
  static constexpr bool kFusesMultiplyAdd = true;

  template <class W>
  static QDQ_INLINE void keep_in_register(W& sums) {
    asm("" : "+v"(sums));
  }

  template <class W>
  static QDQ_INLINE W load_pieces(const uint8_t* first, int64_t stride) {
    const auto two = [&](const uint8_t* from) QDQ_INLINE_LAMBDA {
      return _mm256_inserti128_si256(
          _mm256_castsi128_si256(load_bits<__m128i>(from)),
          load_bits<__m128i>(from + stride), 1);
    };
    if constexpr (sizeof(W) == 64) {
      return W(_mm512_maskz_inserti64x4(
          0xff, _mm512_castsi256_si512(two(first)), two(first + 2 * stride),
          1));
    } else {
      return W(two(first));
    }
  }

  template <class W>
  static QDQ_INLINE W shuffle_bytes(W table, W indices) {
    if constexpr (sizeof(W) == 64) {
      return W(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
    } else {
      return W(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
    }
  }

  template <class W>
  static QDQ_INLINE W multiply_pairs(W a, W b) {
    if constexpr (sizeof(W) == 64) {
      return W(_mm512_madd_epi16(__m512i(a), __m512i(b)));
    } else {
      return W(_mm256_madd_epi16(__m256i(a), __m256i(b)));
    }
  }

  template <class F>
  static QDQ_INLINE F multiply_add(F a, F b, F c) {
    if constexpr (sizeof(F) == 64) {
      return _mm512_fmadd_ps(a, b, c);
    } else {
      return _mm256_fmadd_ps(a, b, c);
    }
  }
};

// Sums in int16, which is for small values: the instruction would saturate.
struct ShortDot : ExactDot<int8_t> {
  static QDQ_INLINE int64_t longest_run(int32_t highest, int32_t reach) {
    return INT16_MAX / (2 * at_least(highest, 1) * reach) * 4;
  }

  template <class W>
  static QDQ_INLINE W add(W sums, W weights, W inputs) {
    using Shorts = Vec<int16_t, 2 * kLanes<W>>;
    Shorts pairs;
    if constexpr (sizeof(W) == 64) {
      pairs = Shorts(_mm512_maddubs_epi16(__m512i(weights), __m512i(inputs)));
    } else {
      pairs = Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)));
    }
    return W(Shorts(sums) + pairs);
  }

  template <class W>
  static QDQ_INLINE W total(W sums) {
    return PackedX86::multiply_pairs(sums, splat<W>(0x00010001));
  }
};

// For values of which int16 holds only two products.
struct PairDot : ExactDot<int8_t> {
  static QDQ_INLINE int64_t longest_run(int32_t highest, int32_t reach) {
    const bool fits = ShortDot::longest_run(highest, reach) > 0;
    return fits ? PackedProduct::kLongestSum : 0;
  }

  template <class W>
  static QDQ_INLINE W add(W sums, W weights, W inputs) {
    return sums + ShortDot::total(ShortDot::add(W{}, weights, inputs));
  }
};

template <>
struct AdderOf<PairDot> {
  using type = ShortDot;
};

// In assembly, so that the rest of the file is not compiled for VNNI.
template <int kBytes>
struct VnniDot : ExactDot<int8_t> {
  static QDQ_INLINE int64_t longest_run(int32_t, int32_t) {
    static const bool has_vnni = detect();
    return has_vnni ? PackedProduct::kLongestSum : 0;
  }

  static QDQ_INLINE bool detect() {
    if constexpr (kBytes == 64) {
      return __builtin_cpu_supports("avx512vnni");
    }
    unsigned features = 0, unused;
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
    return features >> 4 & 1; // AVX-VNNI, for which Clang 16 has no name.
  }

  template <class W>
  static QDQ_INLINE W add(W sums, W weights, W inputs) {
    if constexpr (kBytes == 64) {
      asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    } else {
      asm("%{vex%} vpdpbusd %2, %1, %0"
          : "+x"(sums)
          : "x"(weights), "x"(inputs));
    }
    return sums;
  }
};

template <class Isa>
constexpr PackedKernels kPackedX86 =
    kPackedKernels<Isa, VnniDot<Isa::kBytes>, ShortDot, PairDot>;

} // namespace
} // namespace qdq::cpu
