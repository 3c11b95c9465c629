// real = (code - zero_point) * scale, as in ONNX, LiteRT and PyTorch.
#pragma once

#include "core/formula.h"

namespace qdq {

// Differences of 32-bit codes are exact only in double.
template <class Code, class T>
using CarrierFor = std::conditional_t<std::is_same_v<Code, int32_t>, double, T>;

// The real value of a whole number of steps, rounded to T.
template <class T, class V>
QDQ_INLINE V real_value(V steps, V scale) {
  return cast<Scalar<V>>(cast<T>(steps) * cast<T>(scale));
}

struct AffineGrid : Formula {
  CodeRange codes;
  Rounding rounding;
  bool reciprocal;

  QDQ_INLINE bool has_default_options() const {
    return rounding == Rounding::HalfToEven && !reciprocal;
  }

  // lowest and highest are the limits of code - zero_point.
  template <class V>
  struct Group {
    V scale, inverse, zero_point, lowest, highest;
  };

  template <class T, class V>
  QDQ_INLINE Group<V> derive(V scale, V zero_point) const {
    return {
        scale, reciprocal ? cast<Scalar<V>>(T{1} / cast<T>(scale)) : V{},
        zero_point, splat<V>(codes.min) - zero_point,
        splat<V>(codes.max) - zero_point};
  }

  // Whole steps from zero to x, before clamping.
  template <class T, class V>
  QDQ_INLINE V rounded_ratio(const Group<V>& group, V x) const {
    const auto ratio = reciprocal ? cast<T>(x) * cast<T>(group.inverse)
                                  : cast<T>(x) / cast<T>(group.scale);
    return cast<Scalar<V>>(round_as(rounding, ratio));
  }

  // The same, with 0 for NaN.
  template <class T, class V>
  QDQ_INLINE V steps_to(const Group<V>& group, V x) const {
    const V steps = rounded_ratio<T>(group, x);
    return is_number(steps) ? steps : V{};
  }

  template <bool kHasGradient, class Visitor>
  void select_float_to_float(DType dtype, Visitor visit) const {
    const bool fits_float32 = -(1 << 23) <= codes.min && codes.max <= 1 << 23;
    visit_float(dtype, [&]<class Float>() {
      using T = WorkingType<Float>;
      using Other = std::conditional_t<kHasGradient, Float, Absent>;
      if (fits_float32) {
        visit(Signature<T, Float, Float, Other>{});
      } else {
        visit(Signature<T, Float, Float, Other, double>{});
      }
    });
  }
};

struct QuantizeAffine : AffineGrid {
  static constexpr bool kRoundsLine = true;

  template <class V>
  QDQ_INLINE Line<V> line(const Group<V>& group, V unit) const {
    return {
        reciprocal ? unit * group.inverse : unit / group.scale,
        unit * group.zero_point};
  }

  template <class T, class V>
  QDQ_INLINE V apply(const Group<V>& group, V x) const {
    const V steps = clamp(steps_to<T>(group, x), group.lowest, group.highest);
    return steps + group.zero_point;
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    visit_float(dtypes.input, [&]<class Float>() {
      visit_code(dtypes.output, [&]<class Code>() {
        using T = WorkingType<Float>;
        visit(Signature<T, Float, Code, Absent, CarrierFor<Code, T>>{});
      });
    });
  }
};

struct FakeQuantizeAffine : AffineGrid {
  template <class T, class V>
  QDQ_INLINE V apply(const Group<V>& group, V x) const {
    // NaN passes through each step. Only an inverse that has overflowed can
    // make one of a number.
    V steps = rounded_ratio<T>(group, x);
    if (reciprocal) {
      steps = is_number(x) ? steps_to<T>(group, x) : x;
    }
    steps = clamp(steps, group.lowest, group.highest);
    // A code has no -0.0; the sum removes it.
    return real_value<T>(steps + V{}, group.scale);
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    select_float_to_float<false>(dtypes.input, visit);
  }
};

template <Gradients kGradients>
struct FakeQuantizeAffineBackward : AffineGrid {
  static constexpr bool kSums = kGradients == Gradients::InputAndScale;

  template <class T, class V>
  QDQ_INLINE auto apply(const Group<V>& group, V x, V grad) const {
    const V steps = steps_to<T>(group, x);
    const V clamped = clamp(steps, group.lowest, group.highest);
    const auto inside = (steps == clamped) & is_number(x);
    const V grad_input = grad * indicator<V>(inside);
    if constexpr (kSums) {
      const auto ratio = cast<T>(inside ? x : V{}) / cast<T>(group.scale);
      const auto term = cast<T>(grad) * (cast<T>(clamped) - ratio);
      return Summed<V>{grad_input, is_number(x) ? cast<Scalar<V>>(term) : V{}};
    } else {
      return grad_input;
    }
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    select_float_to_float<true>(dtypes.input, visit);
  }
};

struct AffineCodes : Formula {
  template <class V>
  struct Group {
    V scale, zero_point;
  };

  template <class T, class V>
  QDQ_INLINE Group<V> derive(V scale, V zero_point) const {
    return {scale, zero_point};
  }
};

struct DequantizeAffine : AffineCodes {
  template <class T, class V>
  QDQ_INLINE V apply(const Group<V>& group, V code) const {
    return real_value<T>(code - group.zero_point, group.scale);
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    visit_code_or_float16(dtypes.input, [&]<class Code>() {
      visit_float(dtypes.output, [&]<class Float>() {
        using T = WorkingType<Float>;
        visit(Signature<T, Code, Float, Absent, CarrierFor<Code, T>>{});
      });
    });
  }
};

// The gradient of the scale.
struct DequantizeAffineBackward : AffineCodes {
  static constexpr bool kSums = true;

  template <class T, class V>
  QDQ_INLINE Summed<V> apply(const Group<V>& group, V code, V grad) const {
    return {V{}, real_value<T>(code - group.zero_point, grad)};
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    visit_code(dtypes.input, [&]<class Code>() {
      visit_float(dtypes.other, [&]<class Float>() {
        using T = WorkingType<Float>;
        visit(Signature<T, Code, Absent, Float, CarrierFor<Code, T>>{});
      });
    });
  }
};

} // namespace qdq
