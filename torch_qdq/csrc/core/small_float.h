// Floating-point formats of 8 bits or fewer, and rounding a float32 to them.
#pragma once

#include "core/lanes.h"

namespace qdq {

constexpr int32_t kExponentMask = 0x7f800000;
constexpr int32_t kMantissaMask = 0x007fffff;

// The powers of two on either side of a float32 that is not negative. Below the
// normal numbers they are 0 and the smallest of those.
template <class V>
QDQ_INLINE V power_of_two_below(V v) {
  return reinterpret<V>(reinterpret<BitsOf<V>>(v) & kExponentMask);
}

template <class V>
QDQ_INLINE V power_of_two_above(V v) {
  return reinterpret<V>(
      (reinterpret<BitsOf<V>>(v) + kMantissaMask) & kExponentMask);
}

struct SmallFloat {
  float epsilon; // From 1 to the next value.
  float least_normal;
  float top;

  // The nearest value, with ties to even. It saturates, and NaN stays NaN.
  template <class V>
  QDQ_INLINE V snap(V v) const {
    const V size = at_most(magnitude(v), splat<V>(top));
    const V binade = at_least(power_of_two_below(size), splat<V>(least_normal));
    // Its last bit weighs one step of the format, so the sum does the rounding.
    const V big = binade * (epsilon * 0x1p23f);
    return with_sign_of(v, (size + big) - big);
  }
};

constexpr SmallFloat kE4M3{0x1p-3f, 0x1p-6f, 448};
constexpr SmallFloat kE5M2{0x1p-2f, 0x1p-14f, 57344};
constexpr SmallFloat kE2M3{0x1p-3f, 1, 7.5f};
constexpr SmallFloat kE3M2{0x1p-2f, 0x1p-2f, 28};
constexpr SmallFloat kE2M1{0x1p-1f, 1, 6};

} // namespace qdq
