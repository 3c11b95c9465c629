// A bundle's byte codes from a formula's Line, with no division and no test for
// NaN. It declines unless they are certain to be the formula's own.
#pragma once

#include "core/formula.h"
#include "cpu/simd/walk.h"

namespace qdq::cpu {
namespace {

// The line is taken in fixed point: the high half of a lane is a code, and the
// low half says how far the lane is past the tie below it.
template <class Isa, class V, class Byte>
class Estimate {
 public:
  template <class F, class Group>
  QDQ_INLINE Estimate(const F& formula, const Group& group)
      : line_(formula.line(group, splat<V>(kUnit))),
        lowest_(splat<Bytes>(formula.codes.min)),
        highest_(splat<Bytes>(formula.codes.max)) {
    line_.offset += splat<V>(kUnit / 2 + kMargin);
  }

  QDQ_INLINE bool find(const float* input, BitsOf<V>& packed) const {
    const auto fixed = [&](int vector) QDQ_INLINE_LAMBDA {
      const V x = load<V>(input + vector * kLanes<V>);
      return Isa::truncate(Isa::multiply_add(x, line_.slope, line_.offset));
    };
    const BitsOf<V> a = fixed(0), b = fixed(1), c = fixed(2), d = fixed(3);
    const auto codes = Isa::template pack_bytes<Byte>(
        a >> kBits, b >> kBits, c >> kBits, d >> kBits);
    packed = BitsOf<V>(clamp(Bytes(codes), lowest_, highest_));

    // NaN and overflow, of the slope too, leave no fraction and so pass for
    // ties.
    const Shorts least =
        at_most(at_most(Shorts(a), Shorts(b)), at_most(Shorts(c), Shorts(d)));
    return !Isa::has_zero(BitsOf<V>(least) & (kUnit - 2 * kMargin));
  }

 private:
  using Bytes = Vec<Byte, sizeof(V)>;
  using Shorts = Vec<uint16_t, sizeof(V) / 2>;

  static constexpr int kBits = 16;
  static constexpr int32_t kUnit = 1 << kBits;
  // Up to the clamp every value is under 2^24, where a rounding errs by at most
  // 1/2. The formula has two and the sum one. The slope's error grows to 1, and
  // truncating adds 1, which makes 3.5. Past the clamp, there is a whole code
  // to spare.
  static constexpr int32_t kMargin = 4;

  Line<V> line_;
  Bytes lowest_;
  Bytes highest_;
};

} // namespace
} // namespace qdq::cpu
