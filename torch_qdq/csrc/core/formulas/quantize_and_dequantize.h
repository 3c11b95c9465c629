// TensorFlow's QuantizeAndDequantize.
#pragma once

#include "core/formula.h"
#include "core/formulas/min_max.h"

namespace qdq {

struct BitWidth {
  int64_t num_bits;
  bool is_signed;
  bool narrow_range;

  // TensorFlow's limits.
  QDQ_INLINE int64_t most_bits() const {
    return is_signed ? 61 : 62;
  }

  QDQ_INLINE bool is_valid() const {
    return 1 <= num_bits && num_bits <= most_bits();
  }

  QDQ_INLINE CodeRange codes() const {
    if (!is_signed) {
      return {0, (int64_t{1} << num_bits) - 1};
    }
    const int64_t half = int64_t{1} << (num_bits - 1);
    return {-half + narrow_range, half - 1};
  }
};

template <Range kRange>
struct QuantizeAndDequantize : Formula {
  static constexpr bool kObservesRange = kRange == Range::Observed;
  static constexpr bool kHasBitWidth = true;

  BitWidth width;
  Rounding rounding;

  QDQ_INLINE bool has_default_options() const {
    return rounding == Rounding::HalfToEven;
  }

  template <class V>
  struct Group {
    V lo, hi, scale, step;
  };

  template <class T, class V>
  QDQ_INLINE Group<V> derive(V lo, V hi) const {
    const V qmin = splat<V>(width.codes().min);
    const V qmax = splat<V>(width.codes().max);
    const V low_scale = scale_reaching(qmin, lo);
    const V high_scale = scale_reaching(qmax, hi);
    const auto low_rules = low_scale < high_scale;
    V scale = low_rules ? low_scale : high_scale;
    V step = (low_rules ? lo : hi) / (low_rules ? qmin : qmax);

    const auto has_grid =
        (scale < largest<V>()) & (step >= smallest_normal<V>());
    scale = has_grid ? scale : V{};
    step = has_grid ? step : (step < V{} ? splat<V>(-0.0) : V{});
    return {
        low_rules ? lo : qmin * step, low_rules ? qmax * step : hi, scale,
        step};
  }

  template <class T, class V>
  QDQ_INLINE V apply(const Group<V>& group, V x) const {
    if constexpr (!kObservesRange) {
      x = clamp(x, group.lo, group.hi);
    }
    const V y = round_as(rounding, x * group.scale) * group.step;
    // A clamped x is infinite only where there is a grid, which keeps it so.
    if constexpr (kObservesRange) {
      return is_finite(x) ? y : x;
    }
    return y;
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    visit_float(dtypes.input, [&]<class Float>() {
      visit(Signature<WorkingType<Float>, Float, Float>{});
    });
  }
};

struct QuantizeAndDequantizeBackward : Formula {
  // The bounds as they were passed, not as the grid moved them.
  template <class V>
  struct Group {
    V lo, hi;
  };

  template <class T, class V>
  QDQ_INLINE Group<V> derive(V lo, V hi) const {
    return {lo, hi};
  }

  template <class T, class V>
  QDQ_INLINE V apply(const Group<V>& group, V x, V grad) const {
    return grad * indicator<V>((group.lo <= x) & (x <= group.hi));
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    visit_float(dtypes.input, [&]<class Float>() {
      visit(Signature<WorkingType<Float>, Float, Float, Float>{});
    });
  }
};

} // namespace qdq
