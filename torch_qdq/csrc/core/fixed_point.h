// A ratio as an integer and a power of two, and products with that integer.
#pragma once

#include "core/lanes.h"

namespace qdq {

constexpr int kFractionBits = 31;

// The ratio is multiplier * 2^(exponent - 31), with the multiplier in
// 2^30..2^31 - 1.
template <class V>
struct SplitRatio {
  V multiplier, exponent;
};

// Rounds float64 ratios to 31 bits, with ties away from zero. For 0, only the
// exponent has a meaning: it is lower than any that matters.
template <class Integer, class P>
QDQ_INLINE SplitRatio<Like<Integer, P>> split(P ratio) {
  constexpr int kDropped = DBL_MANT_DIG - kFractionBits;
  constexpr int kLeadingBit = 1 << (kFractionBits - 1);
  const auto bits = reinterpret<Like<uint64_t, P>>(magnitude(ratio));
  // A fraction that rounds up to 1 carries into the exponent.
  const auto rounded = (bits + (1 << (kDropped - 1))) >> kDropped;
  return {
      cast<Integer>((rounded & (kLeadingBit - 1)) | kLeadingBit),
      cast<Integer>(rounded >> (kFractionBits - 1)) + (DBL_MIN_EXP - 1)};
}

// floor((v * multiplier + addend) / 2^31), where the multiplier and the addend
// are in 0..2^31 - 1. Specialised where an instruction set does better.
template <class V>
struct HighProduct {
  static QDQ_INLINE V of(V v, V multiplier, V addend) {
    if constexpr (sizeof(Scalar<V>) == 4) {
      const auto product = cast<int64_t>(v) * cast<int64_t>(multiplier);
      return cast<int32_t>((product + cast<int64_t>(addend)) >> kFractionBits);
    } else {
      // The whole product would take 94 bits.
      const V low = ((v & INT32_MAX) * multiplier + addend) >> kFractionBits;
      return (v >> kFractionBits) * multiplier + low;
    }
  }
};

} // namespace qdq
