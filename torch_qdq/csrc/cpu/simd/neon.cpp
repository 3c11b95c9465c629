// The loops for aarch64, where every CPU has NEON.
#ifdef __aarch64__

#include <arm_neon.h>

#include "cpu/simd/loops.h"
#include "cpu/simd/table_loops.h"

namespace qdq {

using Float4 = Vec<float, 4>;
using Double2 = Vec<double, 2>;

template <>
struct Integral<Float4> {
  static QDQ_INLINE Float4 nearest(Float4 v) {
    return vrndnq_f32(v);
  }
  static QDQ_INLINE Float4 down(Float4 v) {
    return vrndmq_f32(v);
  }
  static QDQ_INLINE Float4 toward_zero(Float4 v) {
    return vrndq_f32(v);
  }
};

template <>
struct Integral<Double2> {
  static QDQ_INLINE Double2 nearest(Double2 v) {
    return vrndnq_f64(v);
  }
  static QDQ_INLINE Double2 down(Double2 v) {
    return vrndmq_f64(v);
  }
  static QDQ_INLINE Double2 toward_zero(Double2 v) {
    return vrndq_f64(v);
  }
};

template <>
struct Float16Codec<Float4> {
  static QDQ_INLINE Float4 widen(Vec<uint16_t, 4> half) {
    return vcvt_f32_f16(reinterpret<float16x4_t>(half));
  }
  static QDQ_INLINE Vec<uint16_t, 4> narrow(Float4 v) {
    return reinterpret<Vec<uint16_t, 4>>(vcvt_f16_f32(v));
  }
};

template <class V>
concept FourSmallIntegers =
    Vector<V> && sizeof(Scalar<V>) < 4 && kLanes<V> == 4;

template <Vector To, Vector From>
  requires FourSmallIntegers<From>
struct Conversion<To, From> {
  static QDQ_INLINE To convert(From from) {
    if constexpr (std::is_same_v<Scalar<From>, uint16_t>) {
      return reinterpret<To>(vmovl_u16(reinterpret<uint16x4_t>(from)));
    } else if constexpr (std::is_same_v<Scalar<From>, int16_t>) {
      return reinterpret<To>(vmovl_s16(reinterpret<int16x4_t>(from)));
    } else {
      const uint32x2_t bytes = vdup_n_u32(reinterpret<uint32_t>(from));
      const int16x8_t wide = std::is_signed_v<Scalar<From>>
          ? vmovl_s8(vreinterpret_s8_u32(bytes))
          : vreinterpretq_s16_u16(vmovl_u8(vreinterpret_u8_u32(bytes)));
      return reinterpret<To>(vmovl_s16(vget_low_s16(wide)));
    }
  }
};

template <Vector To, Vector From>
  requires FourSmallIntegers<To>
struct Conversion<To, From> {
  static QDQ_INLINE To convert(From from) {
    const int16x4_t halves = vmovn_s32(reinterpret<int32x4_t>(from));
    if constexpr (sizeof(Scalar<To>) == 2) {
      return reinterpret<To>(halves);
    } else {
      const int8x8_t bytes = vmovn_s16(vcombine_s16(halves, halves));
      return reinterpret<To>(vget_lane_u32(vreinterpret_u32_s8(bytes), 0));
    }
  }
};

namespace cpu {
namespace {

struct Neon {
  static constexpr int kBytes = 16;
  static constexpr bool kCanStream = false;

  // A lookup reads 64 entries, and leaves alone the lanes that index past them.
  struct ByteTable {
    static constexpr int kWidth = 16;
    uint8x16x4_t quarters[4];

    QDQ_INLINE explicit ByteTable(const uint8_t* entries) {
      for (int quarter = 0; quarter < 4; ++quarter) {
        quarters[quarter] = vld1q_u8_x4(entries + 64 * quarter);
      }
    }

    QDQ_INLINE void look_up(const uint8_t* from, uint8_t* to) const {
      uint8x16_t index = vld1q_u8(from);
      uint8x16_t found = vqtbl4q_u8(quarters[0], index);
      for (int quarter = 1; quarter < 4; ++quarter) {
        index = vsubq_u8(index, vdupq_n_u8(64));
        found = vqtbx4q_u8(found, quarters[quarter], index);
      }
      vst1q_u8(to, found);
    }
  };
};

} // namespace

constinit const Kernels kNeonKernels{"neon", loops_for<Neon>, look_up<Neon>};

} // namespace cpu
} // namespace qdq

#endif // __aarch64__
