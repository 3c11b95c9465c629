// TensorFlow's Quantize and Dequantize, which work in float32 for every dtype.
#pragma once

#include "core/formula.h"

namespace qdq {

enum class Mode { MinCombined, MinFirst, Scaled };

// SCALED's narrow_range: None, False and True.
enum class Span { Symmetric, Full, Narrow };

// The scale that takes bound to code, or the largest if their signs differ.
template <class V>
QDQ_INLINE V scale_reaching(V code, V bound) {
  return code * bound > V{} ? code / bound : largest<V>();
}

struct MinMaxGrid {
  CodeRange codes;
  Mode mode;
  Span span;

  QDQ_INLINE bool is_signed() const {
    return codes.min < 0;
  }

  QDQ_INLINE double intervals() const {
    return static_cast<double>(codes.max - codes.min);
  }
};

struct Quantize : Formula {
  static constexpr bool kReportsRange = true;

  MinMaxGrid grid;
  Rounding rounding;
  float minimum_range;

  template <class V>
  struct Group {
    V lo, hi, scale, offset, top_code;
  };

  template <class T, class V>
  QDQ_INLINE Group<V> derive(V lo, V hi) const {
    const V reach = at_least(magnitude(lo), magnitude(hi));
    bool narrow = grid.span == Span::Narrow;
    if (grid.mode == Mode::Scaled && grid.span == Span::Symmetric) {
      hi = reach;
      lo = grid.is_signed() ? -reach : V{};
      narrow = grid.is_signed();
    }
    lo = lo < V{} ? lo : V{};
    hi = at_least(hi, lo + at_least(reach, splat<V>(1)) * minimum_range);
    hi = hi > V{} ? hi : V{};

    if (grid.mode == Mode::Scaled) {
      const V qmin = splat<V>(grid.codes.min + narrow);
      const V qmax = splat<V>(grid.codes.max);
      V scale = at_most(scale_reaching(qmin, lo), scale_reaching(qmax, hi));
      scale = at_most(scale, largest<V>());
      lo = qmin / scale;
      lo = magnitude(lo) < smallest_normal<V>() ? V{} : lo;
      return {lo, qmax / scale, scale, V{}, qmax};
    }
    V scale = cast<float>(grid.intervals() / cast<double>(hi - lo));
    scale = is_finite(scale) ? scale : V{}; // Zero makes every code the lowest.
    const V offset = round_away(lo * scale) - splat<V>(grid.codes.min);
    // MIN_FIRST stops at the last float32 below 2^31.
    const int64_t top = grid.mode == Mode::MinFirst ? 2147483520 : INT32_MAX;
    return {lo, hi, scale, offset, splat<V>(at_most(grid.codes.max, top))};
  }

  template <class T, class V>
  QDQ_INLINE V apply(const Group<V>& group, V x) const {
    const V qmin = splat<V>(grid.codes.min);
    x = is_number(x) ? x : V{};
    V code;
    if (grid.mode == Mode::MinFirst) {
      code = round_away(x * group.scale) - group.offset;
    } else if (grid.mode == Mode::Scaled) {
      code = round_as(rounding, clamp(x, group.lo, group.hi) * group.scale);
    } else {
      const V steps = (clamp(x, group.lo, group.hi) - group.lo) * group.scale;
      code = grid.is_signed() ? round_away(steps + qmin)
                              : round_as(Rounding::HalfUp, steps);
    }
    code = qmin < code ? code : qmin; // Also for the NaN of inf * 0.
    return at_most(code, group.top_code);
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    visit_float(dtypes.input, [&]<class Float>() {
      visit_code(dtypes.output, [&]<class Code>() {
        visit(Signature<float, Float, Code>{});
      });
    });
  }
};

struct Dequantize : Formula {
  MinMaxGrid grid;

  // All three modes are (code + shift) * step + base. A shift of 0.0 and a base
  // of -0.0 change no bit.
  template <class V>
  struct Group {
    V shift, step, base;
  };

  template <class T, class V>
  QDQ_INLINE Group<V> derive(V lo, V hi) const {
    const V qmin = splat<V>(grid.codes.min);
    const V qmax = splat<V>(grid.codes.max);
    if (grid.mode == Mode::MinCombined) {
      return {splat<V>(-grid.codes.min), (hi - lo) / (qmax - qmin), lo};
    }
    if (grid.mode == Mode::MinFirst) {
      const V step = cast<float>(cast<double>(hi - lo) / grid.intervals());
      const V start = step == V{} ? lo : round_away(lo / step) * step;
      return {V{}, step, start - qmin * step};
    }
    V step = hi / qmax;
    if (grid.span == Span::Symmetric) {
      step = at_least(magnitude(lo), magnitude(hi)) / qmax;
    } else if (grid.is_signed()) {
      step = at_least(
          lo / splat<V>(grid.codes.min + (grid.span == Span::Narrow)), step);
    }
    return {V{}, step, splat<V>(-0.0)};
  }

  template <class T, class V>
  QDQ_INLINE V apply(const Group<V>& group, V code) const {
    return (code + group.shift) * group.step + group.base;
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    visit_code(dtypes.input, [&]<class Code>() {
      visit_float(dtypes.output, [&]<class Float>() {
        visit(Signature<float, Code, Float>{});
      });
    });
  }
};

} // namespace qdq
