// LiteRT's NumericVerify: the difference from a reference, and how many
// elements are past the limit.
#pragma once

#include "core/formulas/affine.h"

namespace qdq {

struct NumericVerify : Formula {
  static constexpr bool kSums = true;

  float tolerance;
  bool holds_codes; // For float16 input the scale sets only the limit.

  template <class V>
  struct Group {
    V scale, zero_point, limit;
  };

  template <class T, class V>
  QDQ_INLINE Group<V> derive(V scale, V zero_point) const {
    const V limit = real_value<T>(splat<V>(tolerance), scale);
    return {holds_codes ? scale : splat<V>(1), zero_point, limit};
  }

  template <class T, class V>
  QDQ_INLINE V dequantized(const Group<V>& group, V code) const {
    return real_value<T>(code - group.zero_point, group.scale);
  }

  template <class T, class V>
  QDQ_INLINE Summed<V> apply(const Group<V>& group, V code, V reference) const {
    const V diff = cast<Scalar<V>>(
        cast<T>(dequantized<T>(group, code)) - cast<T>(reference));
    return {diff, magnitude(diff) <= group.limit ? V{} : splat<V>(1)};
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    visit_code_or_float16(dtypes.input, [&]<class Code>() {
      visit_float(dtypes.other, [&]<class Float>() {
        visit(Signature<float, Code, float, Float, CarrierFor<Code, float>>{});
      });
    });
  }
};

} // namespace qdq
