// Fake quantization to small floats: FP8, the MX formats and NVFP4.
#pragma once

#include "core/formula.h"
#include "core/small_float.h"

namespace qdq {

// The arithmetic is in float32 for every dtype, so float64 is rounded first.
struct InFloat32 : Formula {
  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    visit_float(dtypes.input, [&]<class Float>() {
      visit(Signature<float, Float, Float>{});
    });
  }
};

// The greatest magnitude in a range that takes in zero.
template <class V>
QDQ_INLINE V reach_of(V lo, V hi) {
  return at_least(hi, magnitude(lo));
}

template <Range kRange>
struct FakeQuantizeFloat : InFloat32 {
  static constexpr bool kObservesRange = kRange == Range::Observed;
  static constexpr bool kNeedsOnlyReach = true;

  SmallFloat format;

  template <class V>
  struct Group {
    V scale;
  };

  // A given scale is the first parameter.
  template <class T, class V>
  QDQ_INLINE Group<V> derive(V first, V second) const {
    if constexpr (kObservesRange) {
      return {
          at_least(reach_of(first, second) / format.top, smallest_normal<V>())};
    }
    return {first};
  }

  template <class T, class V>
  QDQ_INLINE V apply(const Group<V>& group, V x) const {
    return format.snap(x / group.scale) * group.scale;
  }
};

struct FakeQuantizeFloatBackward : Formula {
  float top;

  template <class V>
  struct Group {
    V scale;
  };

  template <class T, class V>
  QDQ_INLINE Group<V> derive(V scale, V) const {
    return {scale};
  }

  template <class T, class V>
  QDQ_INLINE V apply(const Group<V>& group, V x, V grad) const {
    const V ratio = cast<Scalar<V>>(cast<T>(x) / cast<T>(group.scale));
    return grad * indicator<V>(magnitude(ratio) <= splat<V>(top));
  }

  // A float64 gradient passes without being rounded.
  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    visit_float(dtypes.input, [&]<class Float>() {
      visit(Signature<float, Float, Float, Float, WorkingType<Float>>{});
    });
  }
};

enum class BlockScale { PowerBelow, PowerAbove, SmallFloat };

struct FakeQuantizeMicroscaled : InFloat32 {
  static constexpr bool kObservesRange = true;
  static constexpr bool kNeedsOnlyReach = true;
  static constexpr bool kFitsGrid = true;
  static constexpr bool kGainIsTensorScale = true;

  SmallFloat elements;
  BlockScale block_scale;
  SmallFloat scales; // For BlockScale::SmallFloat.

  // Returns the scale, and what to multiply by in place of dividing by it.
  template <class V>
  QDQ_INLINE Fitted<V> fit(V lo, V hi, V tensor_scale, V) const {
    const V reach = reach_of(lo, hi);
    if (block_scale == BlockScale::SmallFloat) {
      const V stored = scales.snap(at_least(
          reach / elements.top / tensor_scale, splat<V>(scales.least_normal)));
      // An inverse that had overflowed would make NaN of a zero.
      const V inverse = at_most(1.f / tensor_scale / stored, largest<V>());
      return {tensor_scale * stored, inverse};
    }
    const V power = block_scale == BlockScale::PowerBelow
        ? power_of_two_below(reach) / power_of_two_below(elements.top)
        : power_of_two_above(reach / elements.top);
    const V scale = at_least(power, smallest_normal<V>());
    return {scale, 1.f / scale}; // Exact, so the product is the quotient.
  }

  template <class V>
  struct Group {
    V scale, inverse;
  };

  template <class T, class V>
  QDQ_INLINE Group<V> derive(V scale, V inverse) const {
    return {scale, inverse};
  }

  template <class T, class V>
  QDQ_INLINE V apply(const Group<V>& group, V x) const {
    return elements.snap(x * group.inverse) * group.scale;
  }
};

} // namespace qdq
