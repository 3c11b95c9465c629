// Which parameter values are valid, for checks on the host and in kernels.
#pragma once

#include "core/dtype.h"
#include "core/lanes.h"

namespace qdq {

// Ranges and scales are judged after conversion to the working type T.
template <class T>
QDQ_INLINE bool is_valid_range(T lo, T hi) {
  return (-largest<T>() <= lo) & (lo <= hi) & (hi <= largest<T>());
}

template <class T>
QDQ_INLINE bool is_valid_scale(T scale) {
  return is_finite(scale) & (scale > 0);
}

template <class T>
QDQ_INLINE bool is_valid_ratio(T ratio) {
  return is_finite(ratio) & (ratio >= 0);
}

// T must hold the codes exactly.
template <class T>
QDQ_INLINE bool is_valid_zero_point(T zero_point, CodeRange codes) {
  return (T(codes.min) <= zero_point) & (zero_point <= T(codes.max));
}

} // namespace qdq
