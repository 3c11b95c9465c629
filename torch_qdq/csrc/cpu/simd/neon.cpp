// The loops for aarch64, where every CPU has NEON.
#ifdef __aarch64__

#include <arm_neon.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif

#include "cpu/packed/loops.h"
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

template <int kSize>
  requires(kSize == 4 || kSize == 8)
struct Gather<Float4, kSize> {
  static QDQ_INLINE Float4 from(const float* table, Vec<int32_t, 4> index) {
    const auto* entries = reinterpret_cast<const uint8_t*>(table);
    // The places of each entry's four bytes.
    const auto bytes = uint8x16_t(index * 0x04040404 + 0x03020100);
    if constexpr (kSize == 4) {
      return Float4(vqtbl1q_u8(vld1q_u8(entries), bytes));
    } else {
      return Float4(vqtbl2q_u8(vld1q_u8_x2(entries), bytes));
    }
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
  static constexpr int kTileRows = 8;
  static constexpr bool kFusesMultiplyAdd = true;
  using W = Vec<int32_t, 4>;

  static QDQ_INLINE void keep_in_register(W& sums) {
    asm("" : "+w"(sums));
  }

  template <class>
  static QDQ_INLINE W load_pieces(const uint8_t* first, int64_t) {
    return load_bits<W>(first);
  }

  static QDQ_INLINE W shuffle_bytes(W table, W indices) {
    return W(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
  }

  static QDQ_INLINE W multiply_pairs(W a, W b) {
    const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
    return W(vpaddq_s32(
        vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
  }

  static QDQ_INLINE Float4 multiply_add(Float4 a, Float4 b, Float4 c) {
    return vfmaq_f32(c, a, b);
  }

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

// In assembly, so that the rest of the file runs on a CPU without it.
struct SignedDot : ExactDot<int8_t> {
  static constexpr int kWeightShift = 128;

  static QDQ_INLINE int64_t longest_run(int32_t, int32_t) {
#ifdef __linux__
    if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) {
      return 0;
    }
#endif
    return PackedProduct::kLongestSum; // All of Apple's CPUs have it.
  }

  static QDQ_INLINE Neon::W add(Neon::W sums, Neon::W weights, Neon::W inputs) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
        : "+w"(sums)
        : "w"(weights), "w"(inputs));
    return sums;
  }
};

} // namespace

constinit const Kernels kNeonKernels{
    "neon", loops_for<Neon>, look_up<Neon>, kPackedKernels<Neon, SignedDot>};

} // namespace cpu
} // namespace qdq

#endif // __aarch64__
