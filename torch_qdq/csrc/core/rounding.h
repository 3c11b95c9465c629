#pragma once

#include "core/lanes.h"

namespace qdq {

enum class Rounding { HalfToEven, HalfAwayFromZero, HalfUp };

template <class V>
struct Integral {
  static QDQ_INLINE V nearest(V v) {
    return std::rint(v);
  }
  static QDQ_INLINE V down(V v) {
    return std::floor(v);
  }
  static QDQ_INLINE V toward_zero(V v) {
    return std::trunc(v);
  }
};

// Specialised where an instruction set has rounding instructions.
template <Vector V>
struct Integral<V> {
  static QDQ_INLINE V nearest(V v) {
    // From here up there are no fraction bits, so the sum does the rounding.
    const V whole = splat<V>(kIsSingle<V> ? 0x1p23 : 0x1p52);
    const V size = magnitude(v);
    const V shift = size < whole ? whole : V{};
    return with_sign_of(v, (size + shift) - shift);
  }
  static QDQ_INLINE V down(V v) {
    const V rounded = nearest(v);
    return rounded - indicator<V>(v < rounded);
  }
  static QDQ_INLINE V toward_zero(V v) {
    return with_sign_of(v, down(magnitude(v)));
  }
};

template <class V>
QDQ_INLINE V round_away(V v) {
  // Adding 0.5 itself would carry the number just under it up to 1.
  const V under_half = splat<V>(0.5 - (kIsSingle<V> ? 0x1p-25 : 0x1p-54));
  return Integral<V>::toward_zero(v + with_sign_of(v, under_half));
}

template <class V>
QDQ_INLINE V round_as(Rounding rounding, V v) {
  if (rounding == Rounding::HalfToEven) {
    return Integral<V>::nearest(v);
  }
  if (rounding == Rounding::HalfUp) {
    return Integral<V>::down(v + splat<V>(0.5));
  }
  return round_away(v);
}

} // namespace qdq
