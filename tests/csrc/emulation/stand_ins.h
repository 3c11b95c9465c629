// The AVX-512 and VNNI instructions of the packed loops, for a CPU with AVX2,
// as qemu has neither. Any other intrinsic of AVX-512 fails to compile.
#pragma once

#include <cpuid.h>
#include <immintrin.h>

#include <bit>
#include <cstdint>
#include <cstdlib>
#include <string_view>

namespace stand_in {

template <class T, int kBytes>
using Lanes [[gnu::vector_size(kBytes)]] = T;

template <class Half>
struct Pair {
  Half low, high;
};

// For an instruction that does to each half what its AVX2 form does.
template <class Result, class... Whole>
Result by_halves(auto half_of, Whole... v) {
  const auto split = []<class V>(V whole) {
    using Lane = std::remove_reference_t<decltype(whole[0])>;
    return std::bit_cast<Pair<Lanes<Lane, sizeof(V) / 2>>>(whole);
  };
  const auto low = half_of(split(v).low...), high = half_of(split(v).high...);
  return std::bit_cast<Result>(Pair<decltype(+low)>{low, high});
}

// Widens or truncates each of 16 lanes.
template <class From, class To>
auto convert(auto v) {
  return Lanes<long long, 16 * sizeof(To)>(__builtin_convertvector(
      Lanes<From, 16 * sizeof(From)>(v), Lanes<To, 16 * sizeof(To)>));
}

inline __m512i insert(__m512i whole, __m256i half, int index) {
  for (int lane = 0; lane < 4; ++lane) {
    whole[4 * index + lane] = half[lane];
  }
  return whole;
}

// The operands in Intel's order. The sums wrap around.
template <class W>
W vpdpbusd(W sums, W unsigned_bytes, W signed_bytes) {
  using U = Lanes<uint32_t, sizeof(W)>;
  U result = U(sums);
  for (int shift = 0; shift < 32; shift += 8) {
    result += (U(unsigned_bytes) << shift >> 24) *
        U(W(U(signed_bytes) << shift) >> 24);
  }
  return W(result);
}

inline bool supports(std::string_view feature) {
  return feature == "avx512vnni" && getenv("WORKER_VNNI");
}

} // namespace stand_in

#define __builtin_cpu_supports stand_in::supports
#define __get_cpuid_count(leaf, subleaf, eax, ...) \
  (*(eax) =                                        \
       leaf == 7 && subleaf == 1 && getenv("WORKER_VNNI") ? bit_AVXVNNI : 0)

#define BY_HALVES(Result, call, ...) \
  stand_in::by_halves<Result>([](auto... h) { return call; }, __VA_ARGS__)
#define UNMASKED(mask, all, result) (mask == all ? result : (abort(), result))

#define _mm512_shuffle_epi8(...) \
  BY_HALVES(__m512i, _mm256_shuffle_epi8(h...), __VA_ARGS__)
#define _mm512_madd_epi16(...) \
  BY_HALVES(__m512i, _mm256_madd_epi16(h...), __VA_ARGS__)
#define _mm512_maddubs_epi16(...) \
  BY_HALVES(__m512i, _mm256_maddubs_epi16(h...), __VA_ARGS__)
#define _mm512_fmadd_ps(...) \
  BY_HALVES(__m512, _mm256_fmadd_ps(h...), __VA_ARGS__)
#define _mm512_cvtph_ps(v) BY_HALVES(__m512, _mm256_cvtph_ps(h...), v)
#define _mm512_cvtps_ph(v, mode) \
  BY_HALVES(__m256i, _mm256_cvtps_ph(h..., mode), v)
#define _mm512_maskz_roundscale_ps(mask, v, mode) \
  UNMASKED(mask, 0xffff, BY_HALVES(__m512, _mm256_round_ps(h..., mode), v))

// The upper half is undefined, so it is not zero here.
#define _mm512_castsi256_si512(half) stand_in::insert(~__m512i{}, half, 0)
#define _mm512_maskz_inserti64x4(mask, ...) \
  UNMASKED(mask, 0xff, stand_in::insert(__VA_ARGS__))

#define _mm512_cvtepi8_epi32 stand_in::convert<int8_t, int32_t>
#define _mm512_cvtepu8_epi32 stand_in::convert<uint8_t, int32_t>
#define _mm512_cvtepi16_epi32 stand_in::convert<int16_t, int32_t>
#define _mm512_cvtepu16_epi32 stand_in::convert<uint16_t, int32_t>
#define _mm512_cvtepi32_epi8 stand_in::convert<int32_t, int8_t>
#define _mm512_cvtepi32_epi16 stand_in::convert<int32_t, int16_t>
