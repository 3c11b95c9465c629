// What the AVX2 and AVX-512 loops share: rounding, high products, streaming,
// lookups, and conversions of up to 8 lanes. Include this after raising the
// target.
#pragma once

#include <immintrin.h>

#include "core/fixed_point.h"
#include "core/rounding.h"
#include "core/storage.h"
#include "cpu/tile.h"

namespace qdq {

using Float8 = Vec<float, 8>;
using Double4 = Vec<double, 4>;

template <int kDirection, class V>
QDQ_INLINE V round_toward(V v) {
  constexpr int kMode = kDirection | _MM_FROUND_NO_EXC;
  if constexpr (sizeof v == 64 && kIsSingle<V>) {
    return _mm512_maskz_roundscale_ps(0xffff, v, kMode);
  } else if constexpr (sizeof v == 64) {
    return _mm512_maskz_roundscale_pd(0xff, v, kMode);
  } else if constexpr (std::is_same_v<V, Float8>) {
    return _mm256_round_ps(v, kMode);
  } else if constexpr (std::is_same_v<V, Double4>) {
    return _mm256_round_pd(v, kMode);
  } else {
    return _mm_round_ps(v, kMode);
  }
}

template <Vector V>
  requires(kLanes<V> >= 4)
struct Integral<V> {
  static QDQ_INLINE V nearest(V v) {
    return round_toward<_MM_FROUND_TO_NEAREST_INT>(v);
  }
  static QDQ_INLINE V down(V v) {
    return round_toward<_MM_FROUND_TO_NEG_INF>(v);
  }
  static QDQ_INLINE V toward_zero(V v) {
    return round_toward<_MM_FROUND_TO_ZERO>(v);
  }
};

// The instructions multiply the low halves of 64-bit lanes, so even and odd
// lanes take turns.
template <Vector V>
  requires std::is_same_v<Scalar<V>, int32_t>
struct HighProduct<V> {
  using Pairs = Vec<uint64_t, kLanes<V> / 2>;

  static QDQ_INLINE Pairs product(Pairs a, Pairs b) {
    if constexpr (sizeof(V) == 64) {
      return Pairs(_mm512_maskz_mul_epi32(0xff, __m512i(a), __m512i(b)));
    } else {
      return Pairs(_mm256_mul_epi32(__m256i(a), __m256i(b)));
    }
  }

  static QDQ_INLINE V of(V v, V multiplier, V addend) {
    const Pairs a = Pairs(v), b = Pairs(multiplier), c = Pairs(addend);
    const Pairs even = (product(a, b) + (c & UINT32_MAX)) >> kFractionBits;
    const Pairs odd = (product(a >> 32, b >> 32) + (c >> 32)) << 1;
    if constexpr (sizeof(V) == 64) {
      return V(_mm512_mask_blend_epi32(0xaaaa, __m512i(even), __m512i(odd)));
    } else {
      return V(_mm256_blend_epi32(__m256i(even), __m256i(odd), 0xaa));
    }
  }
};

template <>
struct Float16Codec<Float8> {
  static QDQ_INLINE Float8 widen(Vec<uint16_t, 8> half) {
    return _mm256_cvtph_ps(reinterpret<__m128i>(half));
  }
  static QDQ_INLINE Vec<uint16_t, 8> narrow(Float8 v) {
    return reinterpret<Vec<uint16_t, 8>>(
        _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }
};

// Quicker than with 8 entries, as no lane leaves its half of the register.
template <>
struct Gather<Float8, 4> {
  static QDQ_INLINE Float8 from(const float* table, Vec<int32_t, 8> index) {
    const auto* entries = reinterpret_cast<const __m128*>(table);
    return _mm256_permutevar_ps(_mm256_broadcast_ps(entries), __m256i(index));
  }
};

template <>
struct Gather<Float8, 8> {
  static QDQ_INLINE Float8 from(const float* table, Vec<int32_t, 8> index) {
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), __m256i(index));
  }
};

template <class V>
concept SmallIntegers = Vector<V> && sizeof(Scalar<V>) < 4;

template <Vector To, Vector From>
  requires(SmallIntegers<From> && kLanes<From> <= 8)
struct Conversion<To, From> {
  static QDQ_INLINE To convert(From from) {
    __m128i packed;
    if constexpr (sizeof from == 16) {
      packed = reinterpret<__m128i>(from);
    } else if constexpr (sizeof from == 8) {
      packed = _mm_cvtsi64_si128(reinterpret<int64_t>(from));
    } else {
      packed = _mm_cvtsi32_si128(reinterpret<int32_t>(from));
    }
    __m256i wide;
    if constexpr (std::is_same_v<Scalar<From>, int8_t>) {
      wide = _mm256_cvtepi8_epi32(packed);
    } else if constexpr (std::is_same_v<Scalar<From>, uint8_t>) {
      wide = _mm256_cvtepu8_epi32(packed);
    } else if constexpr (std::is_same_v<Scalar<From>, int16_t>) {
      wide = _mm256_cvtepi16_epi32(packed);
    } else {
      wide = _mm256_cvtepu16_epi32(packed);
    }
    if constexpr (kLanes<To> == 8) {
      return reinterpret<To>(wide);
    } else {
      return reinterpret<To>(_mm256_castsi256_si128(wide));
    }
  }
};

template <Vector To, Vector From>
  requires(SmallIntegers<To> && kLanes<To> <= 8)
struct Conversion<To, From> {
  static QDQ_INLINE To convert(From from) {
    __m128i low, high;
    if constexpr (kLanes<From> == 8) {
      low = _mm256_castsi256_si128(reinterpret<__m256i>(from));
      high = _mm256_extracti128_si256(reinterpret<__m256i>(from), 1);
    } else {
      low = high = reinterpret<__m128i>(from);
    }
    __m128i packed = std::is_same_v<Scalar<To>, uint16_t>
        ? _mm_packus_epi32(low, high)
        : _mm_packs_epi32(low, high);
    if constexpr (std::is_same_v<Scalar<To>, int8_t>) {
      packed = _mm_packs_epi16(packed, packed);
    } else if constexpr (std::is_same_v<Scalar<To>, uint8_t>) {
      packed = _mm_packus_epi16(packed, packed);
    }
    if constexpr (sizeof(To) == 16) {
      return reinterpret<To>(packed);
    } else if constexpr (sizeof(To) == 8) {
      return reinterpret<To>(_mm_cvtsi128_si64(packed));
    } else {
      return reinterpret<To>(_mm_cvtsi128_si32(packed));
    }
  }
};

// A shuffle reads 16 entries, and gives zero for a negative index. Taking 16
// off the index each time lets rows 0..k of a quarter through for a byte in row
// k. Each row is stored XORed with the one before, so all but row k cancel. The
// byte's top two bits then choose the quarter.
struct ShuffledByteTable {
  static constexpr int kWidth = 32;
  __m256i rows[4][4];

  QDQ_INLINE explicit ShuffledByteTable(const uint8_t* entries) {
    for (auto& quarter : rows) {
      __m256i previous = _mm256_setzero_si256();
      for (__m256i& row : quarter) {
        const __m256i plain = _mm256_broadcastsi128_si256(
            _mm_loadu_si128(reinterpret_cast<const __m128i*>(entries)));
        row = plain ^ previous;
        previous = plain;
        entries += 16;
      }
    }
  }

  QDQ_INLINE void look_up(const uint8_t* from, uint8_t* to) const {
    const __m256i bytes =
        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    __m256i index = bytes & _mm256_set1_epi8(63);
    __m256i found[4] = {};
    for (int row = 0; row < 4; ++row) {
      for (int quarter = 0; quarter < 4; ++quarter) {
        found[quarter] ^= _mm256_shuffle_epi8(rows[quarter][row], index);
        // Or GCC shuffles all rows first, and spills.
        asm volatile("" : "+x"(found[quarter]));
      }
      index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
    }
    const __m256i second_bit = _mm256_add_epi8(bytes, bytes);
    const __m256i low = _mm256_blendv_epi8(found[0], found[1], second_bit);
    const __m256i high = _mm256_blendv_epi8(found[2], found[3], second_bit);
    _mm256_storeu_si256(
        reinterpret_cast<__m256i*>(to), _mm256_blendv_epi8(low, high, bytes));
  }
};

struct X86 {
  using ByteTable = ShuffledByteTable;
  static constexpr bool kCanStream = true;

  // NaN and overflow give INT32_MIN, where a cast would be undefined.
  template <class V>
  static QDQ_INLINE BitsOf<V> truncate(V v) {
    BitsOf<V> whole;
    asm("vcvttps2dq %1, %0" : "=v"(whole) : "v"(v));
    return whole;
  }

  // Of int32 lanes that are not negative.
  template <class V>
  static QDQ_INLINE bool has_zero(V v) {
    if constexpr (sizeof v > 32) {
      const auto halves = reinterpret<Halves<V>>(v);
      return has_zero(at_most(halves.low, halves.high));
    } else {
      return _mm256_movemask_ps(__m256(v == 0));
    }
  }

  // Streaming has measured faster on AMD's CPUs, and no faster on Intel's.
  static QDQ_INLINE bool streams(int64_t bytes) {
    return bytes >= cpu::kStreamingBytes && __builtin_cpu_is("amd");
  }

  // Writes around the cache, to an address that is a multiple of the size.
  template <class P>
  static QDQ_INLINE void stream(void* to, P packed) {
    if constexpr (sizeof packed > 32) {
      const auto halves = reinterpret<Halves<P>>(packed);
      stream(to, halves.low);
      stream(static_cast<char*>(to) + sizeof halves.low, halves.high);
    } else if constexpr (sizeof packed == 32) {
      _mm256_stream_si256(
          static_cast<__m256i*>(to), reinterpret<__m256i>(packed));
    } else if constexpr (sizeof packed == 16) {
      _mm_stream_si128(static_cast<__m128i*>(to), reinterpret<__m128i>(packed));
    } else if constexpr (sizeof packed == 8) {
      _mm_stream_si64(
          static_cast<long long*>(to), reinterpret<long long>(packed));
    } else {
      _mm_stream_si32(static_cast<int*>(to), reinterpret<int>(packed));
    }
  }

  // Until this, other threads may not see what was streamed.
  static QDQ_INLINE void finish_streaming() {
    _mm_sfence();
  }
};

} // namespace qdq
