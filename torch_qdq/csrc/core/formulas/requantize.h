// From integer sums to codes: clamp(sum * ratio + zero_point), rounded as one
// or another runtime rounds it.
#pragma once

#include "core/fixed_point.h"
#include "core/formula.h"

namespace qdq {

enum class SumRounding {
  Double,
  Single,
  Short,
  Float64,
  Float32,
  Float32Offset
};

struct Requantization : Formula {
  static constexpr bool kTakesRatio = true;

  // Below this a ratio needs no left shift, even once it has been rounded.
  static constexpr double kLargeRatio = 0.499;

  CodeRange codes;
  SumRounding rounding;
  bool may_have_large_ratio;

  template <class V>
  QDQ_INLINE V saturated(V code) const {
    return clamp(code, splat<V>(codes.min), splat<V>(codes.max));
  }

  // Calls visit.operator()<Sum, Code, kFits32BitLanes>().
  template <class Visitor>
  static void visit_sum_and_code(DTypes dtypes, Visitor visit) {
    visit_code(dtypes.output, [&]<class Code>() {
      if (dtypes.input == DType::Int64) {
        visit.template operator()<int64_t, Code, false>();
      } else {
        visit.template operator()<int32_t, Code, sizeof(Code) < 4>();
      }
    });
  }
};

// Double, Single and Short. Each is a high product and then a rounded right
// shift by at least one bit, with a left shift first if the ratio is large.
struct RequantizeInIntegers : Requantization {
  QDQ_INLINE bool has_default_options() const {
    return rounding == SumRounding::Double && !may_have_large_ratio;
  }

  // `right` leaves out the shift's last bit, by which it rounds.
  template <class V>
  struct Group {
    V multiplier, left, right, zero_point;
  };

  template <class T, class P>
  QDQ_INLINE Group<Like<T, P>> derive(P ratio, P zero_point) const {
    using V = Like<T, P>;
    auto [multiplier, exponent] = split<T>(ratio);
    if (rounding == SumRounding::Short) {
      const V rounded = ((multiplier >> 15) + 1) >> 1;
      multiplier = at_most(rounded, splat<V>(INT16_MAX)) << 16;
    }
    // From here up, any sum but 0 saturates every code that these lanes serve.
    const V highest = splat<V>(sizeof(T) == 4 ? 18 : 34);
    const V lowest = splat<V>(-kFractionBits);
    const V shift = clamp(exponent, lowest, highest) + 1;
    return {
        exponent < lowest ? V{} : multiplier, at_least(shift, V{}),
        at_least(-shift, V{}), cast<T>(cast<int32_t>(zero_point))};
  }

  template <class T, class V>
  QDQ_INLINE V apply(const Group<V>& group, V sum) const {
    V rounds_twice = splat<V>(rounding == SumRounding::Double ? -1 : 0);
    if (may_have_large_ratio) {
      // A sum that this limits saturates anyway.
      const V limit = splat<V>(sizeof(T) == 4 ? INT32_MAX : INT64_MAX);
      sum = clamp(sum, ~limit >> group.left, limit >> group.left) << group.left;
      // With no right shift of its own, Double has only its first rounding.
      rounds_twice = group.left > 0 ? V{} : rounds_twice;
    }
    const V half = rounds_twice & (1 << (kFractionBits - 1));
    const V product = HighProduct<V>::of(sum, group.multiplier, half);
    // One less makes a negative tie go down, and changes nothing else.
    const V tilted = product + ((sum >> (8 * sizeof(T) - 1)) & rounds_twice);
    return saturated((((tilted >> group.right) + 1) >> 1) + group.zero_point);
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    visit_sum_and_code(dtypes, [&]<class Sum, class Code, bool kFits>() {
      using Lane = std::conditional_t<kFits, int32_t, int64_t>;
      visit(Signature<Lane, Sum, Code>{});
    });
  }
};

// Float64, Float32 and Float32Offset.
struct RequantizeInFloats : Requantization {
  QDQ_INLINE bool has_default_options() const {
    return rounding == SumRounding::Float32;
  }

  template <class V>
  struct Group {
    V ratio, zero_point;
  };

  template <class T, class V>
  QDQ_INLINE Group<V> derive(V ratio, V zero_point) const {
    return {ratio, zero_point};
  }

  template <class T, class V>
  QDQ_INLINE V apply(const Group<V>& group, V sum) const {
    const auto product = cast<T>(sum) * cast<T>(group.ratio);
    using Even = Integral<Like<T, V>>;
    if constexpr (!kIsSingle<T>) {
      return saturated(round_away(product) + group.zero_point);
    } else if (rounding == SumRounding::Float32Offset) {
      const auto code = Even::nearest(product + cast<T>(group.zero_point));
      return saturated(cast<Scalar<V>>(code));
    } else {
      const V steps = cast<Scalar<V>>(Even::nearest(product));
      return saturated(steps + group.zero_point);
    }
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    visit_sum_and_code(dtypes, [&]<class Sum, class Code, bool kFits>() {
      if (rounding == SumRounding::Float64) {
        visit(Signature<double, Sum, Code>{});
      } else {
        using Carrier = std::conditional_t<kFits, float, double>;
        visit(Signature<float, Sum, Code, Absent, Carrier>{});
      }
    });
  }
};

} // namespace qdq
