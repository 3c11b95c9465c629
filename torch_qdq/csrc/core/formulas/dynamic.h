// Affine fake quantization on the grid that covers each group's own range.
#pragma once

#include "core/formulas/affine.h"

namespace qdq {

// For a group of zeros. The product of two of these is still a normal float32.
constexpr float kLeastScale = 0x1p-60f;

struct FakeQuantizeDynamic : Formula {
  static constexpr bool kObservesRange = true;
  static constexpr bool kFitsGrid = true;

  bool symmetric;
  FakeQuantizeAffine affine;

  QDQ_INLINE bool has_default_options() const {
    return affine.has_default_options();
  }

  // In float32 for every dtype, as that is what a runtime stores.
  template <class V>
  QDQ_INLINE Fitted<V> fit(V low, V high, V gain, V min_scale) const {
    using F = Like<float, V>;
    const V most = cast<Scalar<V>>(largest<F>());
    const F lo = cast<float>(at_least(low, -most));
    const F hi = cast<float>(at_most(high, most));
    const auto [qmin, qmax] = affine.codes;
    F scale;
    if (symmetric) {
      scale = hi / splat<F>(at_least<int64_t>(qmax, 1));
      scale = qmin < 0 ? at_least(scale, lo / splat<F>(qmin)) : scale;
    } else {
      // Halved, because the whole width may overflow.
      scale = (hi * 0.5f - lo * 0.5f) / splat<F>(0.5 * double(qmax - qmin));
    }
    scale = at_least(scale, splat<F>(kLeastScale));
    F zero_point{};
    if (!symmetric) {
      zero_point = splat<F>(qmin) - Integral<F>::nearest(lo / scale);
      zero_point = at_most(zero_point, splat<F>(qmax));
    }
    scale = at_least(scale * cast<float>(gain), cast<float>(min_scale));
    scale = clamp(scale, smallest_normal<F>(), largest<F>());
    return {cast<Scalar<V>>(scale), cast<Scalar<V>>(zero_point)};
  }

  template <class V>
  using Group = AffineGrid::Group<V>;

  template <class T, class V>
  QDQ_INLINE Group<V> derive(V scale, V zero_point) const {
    return affine.derive<T>(scale, zero_point);
  }

  template <class T, class V>
  QDQ_INLINE V apply(const Group<V>& group, V x) const {
    return affine.apply<T>(group, x);
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    visit_float(dtypes.input, [&]<class Float>() {
      visit(Signature<WorkingType<Float>, Float, Float>{});
    });
  }
};

// The same for a weight that has been refined. Its offsets say how many codes
// to go from the nearest one, and play no part in the range.
struct FakeQuantizeRefined : FakeQuantizeDynamic {
  static constexpr bool kTakesFactors = true;

  using FakeQuantizeDynamic::apply;

  template <class T, class V>
  QDQ_INLINE V apply(const Group<V>& group, V x, V offset) const {
    // A pruned weight stays 0.
    const V shift = real_value<T>(x == V{} ? V{} : offset, group.scale);
    return apply<T>(group, shift + x);
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    if (dtypes.other != DType::Int8) {
      return FakeQuantizeDynamic::select(dtypes, visit);
    }
    visit_float(dtypes.input, [&]<class Float>() {
      visit(Signature<WorkingType<Float>, Float, Float, int8_t>{});
    });
  }
};

} // namespace qdq
