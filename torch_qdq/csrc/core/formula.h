// What loops know about an op. A formula is a struct of options with:
//
//   Group<V>                      what one group's elements share; all fields V
//   derive<T>(first, second)      a Group from the group's two parameters
//   apply<T>(group, x[, other])   one output, or a Summed
//   select(dtypes, visit)         calls visit with the Signature for the dtypes
//
// V is a scalar or a vector of the signature's Carrier. Every operator in a
// formula is one IEEE operation, and their order is part of the result. With an
// integer Carrier, derive takes as many lanes of double.
//
// A formula is a kernel argument, so it adds no members to a base that has
// some.
#pragma once

#include "core/operands.h"
#include "core/rounding.h"

namespace qdq {

enum class Range { Given, Observed };

enum class Gradients { Input, InputAndScale };

struct Formula {
  // The two parameters are not given: they are the group's finite extremes.
  static constexpr bool kObservesRange = false;
  // Only the greater of their magnitudes matters, so a loop may pass 0 and
  // that.
  static constexpr bool kNeedsOnlyReach = false;
  // fit(lo, hi, gain, min_scale) turns those extremes into the two parameters,
  // which a call may take as outputs too.
  static constexpr bool kFitsGrid = false;
  // The operands may have Factors, which apply before the range is observed.
  // The output has the input's type.
  static constexpr bool kTakesFactors = false;
  // To the user, and so in an error, that gain is the tensor scale.
  static constexpr bool kGainIsTensorScale = false;
  // apply returns a Summed, and the terms are added up per group.
  static constexpr bool kSums = false;
  // The first two fields of each Group are outputs too.
  static constexpr bool kReportsRange = false;
  // It has a BitWidth `width`, which a kernel may have to read from memory.
  static constexpr bool kHasBitWidth = false;
  // The first parameter is a ratio, which unlike a scale may be 0.
  static constexpr bool kTakesRatio = false;
  // The first parameter is a scale that may be any finite number.
  static constexpr bool kTakesSignedScale = false;
  // apply gives the one of `codes` that is nearest to line(group, unit), but
  // for ties and two rounding errors. A loop may therefore estimate it.
  static constexpr bool kRoundsLine = false;

  // Where this holds, a loop may run a copy of itself in which the compiler
  // knows the options, and so does not test them for each vector.
  QDQ_INLINE bool has_default_options() const {
    return false;
  }
};

template <class V>
struct Summed {
  V value;
  V term;
};

template <class V>
struct Fitted {
  V first;
  V second;
};

// x * slope + offset, in which a code counts as `unit`, a power of two. The
// slope may have one rounding error, and the offset is exactly one of the
// codes.
template <class V>
struct Line {
  V slope;
  V offset;
};

// Arithmetic rounds to Working. Values travel as Carrier, which is wider only
// where sums of 32-bit codes have to be exact.
template <class W, class I, class O, class X = Absent, class C = W>
struct Signature {
  using Working = W;
  using Input = I;
  using Output = O;
  using Other = X;
  using Carrier = C;
};

// What a group's two parameters are read as.
template <class Carrier>
using ParameterType =
    std::conditional_t<std::is_integral_v<Carrier>, double, Carrier>;

// How the parts of a reduction merge.
struct Lower {
  template <class V>
  QDQ_INLINE V operator()(V a, V b) const {
    return at_most(a, b);
  }
};

struct Higher {
  template <class V>
  QDQ_INLINE V operator()(V a, V b) const {
    return at_least(a, b);
  }
};

struct Plus {
  template <class V>
  QDQ_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

// Widens lo..hi to take in x, unless x is not finite. Both start at zero. A
// loop may leave out the test for infinity, if it starts again when it finds
// one.
template <bool kSkipsInfinity = true, class V>
QDQ_INLINE void observe(V x, V& lo, V& hi) {
  if constexpr (kSkipsInfinity) {
    x = is_finite(x) ? x : V{};
  }
  lo = at_most(lo, x);
  hi = at_least(hi, x);
}

} // namespace qdq
