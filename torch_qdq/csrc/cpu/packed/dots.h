// The ways to add products to the sums in a vector's lanes. Each lane of a
// *word* has as many neighbouring values as fit 32 bits. A Dot has:
//
//   Value                        the type of an input's values, and the size of
//                                a weight's
//   kWeightShift                 what it takes off the weights' unsigned bytes
//   longest_run(highest, reach)  how many products it can add exactly, or 0
//   add(sums, weights, inputs)
//   total(sums)                  as int32
#pragma once

#include "cpu/packed/plan.h"
#include "cpu/simd/walk.h"

namespace qdq::cpu {
namespace {

template <class Isa>
using Words = Vec<int32_t, Isa::kBytes / 4>;

template <class Isa>
using Floats = Vec<float, Isa::kBytes / 4>;

// Of a vector of weights. `zero` is the decoded value that stands for 0.
template <class Isa>
struct Grid {
  Floats<Isa> scale;
  Words<Isa> zero;
};

template <class... Dots>
struct InOrder {};

template <class V>
struct ExactDot {
  using Value = V;
  static constexpr int kWeightShift = 0;

  static QDQ_INLINE int64_t longest_run(int32_t, int32_t) {
    return PackedProduct::kLongestSum;
  }

  template <class Sums>
  static QDQ_INLINE Sums total(Sums sums) {
    return sums;
  }
};

// The Dot with which to add up a few bytes, by multiplying them with ones.
template <class Dot>
struct AdderOf {
  using type = Dot;
};

template <class Isa>
struct FloatDot : ExactDot<float> {
  using W = Words<Isa>;
  using F = Floats<Isa>;

  static QDQ_INLINE W add(W sums, W weights, W inputs) {
    return W(Isa::multiply_add(F(weights), F(inputs), F(sums)));
  }
};

// Serves for any bytes, on any CPU.
template <class Isa>
struct WidenedDot : ExactDot<int16_t> {
  using W = Words<Isa>;

  static QDQ_INLINE W add(W sums, W weights, W inputs) {
    return sums + Isa::multiply_pairs(weights, inputs);
  }
};

template <class Isa, class Dot>
struct Shape {
  using Value = typename Dot::Value;
  static constexpr bool kIsFloat = std::is_same_v<Value, float>;
  static constexpr int kWidth = kLanes<Words<Isa>>;
  static constexpr int kPanelRows = kPanelVectors * kWidth;
  static constexpr int kPerWord = 4 / sizeof(Value);
  static constexpr int kSpanWords = kPanelBytes / (kPanelRows * 4);
  static constexpr int kSpan = kSpanWords * kPerWord;
};

template <class V>
QDQ_INLINE V load_bits(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}

// Calls visit with each index as a constant.
template <int kCount, class Visitor>
QDQ_INLINE void unrolled(Visitor visit) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) QDQ_INLINE_LAMBDA {
    (visit(std::integral_constant<int, kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

} // namespace
} // namespace qdq::cpu
