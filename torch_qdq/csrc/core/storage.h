// Between elements as memory holds them and the floats that formulas work on.
#pragma once

#include "core/dtype.h"
#include "core/lanes.h"

namespace qdq {

template <class Stored, class V>
using Packed =
    Like<std::conditional_t<std::is_enum_v<Stored>, uint16_t, Stored>, V>;

// F holds float32 lanes. Specialised where the hardware converts.
template <class F>
struct Float16Codec {
  using Bits = BitsOf<F>;
  static constexpr int32_t kBiasGap = (127 - 15) << 23;
  static constexpr int32_t kInfinity = 0x7c00;

  static QDQ_INLINE F widen(Like<uint16_t, F> half) {
    const Bits bits = cast<int32_t>(half);
    const Bits size = bits & 0x7fff;
    const Bits subnormal = reinterpret<Bits>(cast<float>(size) * 0x1p-24f);
    Bits wide = size < 0x400 ? subnormal : (size << 13) + kBiasGap;
    wide = size < kInfinity ? wide : wide | 0x7f800000;
    return reinterpret<F>(wide | ((bits & 0x8000) << 16));
  }

  static QDQ_INLINE Like<uint16_t, F> narrow(F v) {
    const F size = magnitude(v);
    const Bits bits = reinterpret<Bits>(size);
    const Bits normal = (bits - kBiasGap + 0xfff + ((bits >> 13) & 1)) >> 13;
    // The last bit of 0.5f weighs as much as that of a float16 subnormal.
    const Bits subnormal = reinterpret<Bits>(size + 0.5f) - 0x3f000000;
    Bits half = size < 0x1p-14f ? subnormal : normal;
    half = at_most(half, splat<Bits>(kInfinity));
    half = is_number(v) ? half : splat<Bits>(0x7e00);
    return cast<uint16_t>(half | ((sign_bit(v) >> 16) & 0x8000));
  }
};

template <class F>
struct BFloat16Codec {
  static QDQ_INLINE F widen(Like<uint16_t, F> half) {
    return reinterpret<F>(cast<int32_t>(half) << 16);
  }

  static QDQ_INLINE Like<uint32_t, F> rounded_bits(F v) {
    using Bits = Like<uint32_t, F>;
    const Bits bits = reinterpret<Bits>(v);
    const Bits rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return is_number(v) ? rounded : splat<Bits>(0x7fc0);
  }

  static QDQ_INLINE Like<uint16_t, F> narrow(F v) {
    return cast<uint16_t>(reinterpret<BitsOf<F>>(rounded_bits(v)));
  }
};

template <class Stored, class V>
using HalfCodec = std::conditional_t<
    std::is_same_v<Stored, Float16>,
    Float16Codec<Like<float, V>>,
    BFloat16Codec<Like<float, V>>>;

template <class V, class Stored>
QDQ_INLINE V load(const Stored* from) {
  Packed<Stored, V> packed;
  memcpy(&packed, from, sizeof packed);
  if constexpr (std::is_enum_v<Stored>) {
    return cast<Scalar<V>>(HalfCodec<Stored, V>::widen(packed));
  } else if constexpr (sizeof(Stored) < 4) {
    return cast<Scalar<V>>(cast<int32_t>(packed));
  } else {
    return cast<Scalar<V>>(packed);
  }
}

// A code must already be within its type's limits, as V holds them.
template <class Stored, class V>
QDQ_INLINE Packed<Stored, V> narrow(V v) {
  Packed<Stored, V> packed;
  if constexpr (std::is_enum_v<Stored>) {
    packed = HalfCodec<Stored, V>::narrow(cast<float>(v));
  } else if constexpr (std::is_same_v<Stored, int32_t> && kIsSingle<V>) {
    // float32 holds the top code as 2^31, which would not convert.
    const auto fits = v < 0x1p31f;
    packed = cast<int32_t>(fits ? v : V{});
    packed = fits ? packed : splat<BitsOf<V>>(INT32_MAX);
  } else if constexpr (sizeof(Stored) < 4) {
    packed = cast<Stored>(cast<int32_t>(v));
  } else {
    packed = cast<Stored>(v);
  }
  return packed;
}

template <class Stored, class V>
QDQ_INLINE void store(Stored* to, V v) {
  const Packed<Stored, V> packed = narrow<Stored>(v);
  memcpy(to, &packed, sizeof packed);
}

} // namespace qdq
