// Which parameter values are valid, for checks on the host and in kernels.
#pragma once

#include "core/dtype.h"
#include "core/lanes.h"

namespace qdq {

// Ranges and scales are judged after conversion to the working type T.
template <class T>
QDQ_INLINE bool is_valid_range(T lo, T hi) {
  return is_finite(lo) & is_finite(hi) & (lo <= hi);
}

template <class T>
QDQ_INLINE bool is_valid_scale(T scale) {
  return is_finite(scale) & (scale > 0);
}

QDQ_INLINE bool is_valid_zero_point(double zero_point, CodeRange codes) {
  return (double(codes.min) <= zero_point) & (zero_point <= double(codes.max));
}

// TensorFlow's limits.
QDQ_INLINE int64_t most_bits(bool is_signed) {
  return is_signed ? 61 : 62;
}

QDQ_INLINE bool is_valid_num_bits(int64_t num_bits, bool is_signed) {
  return 1 <= num_bits && num_bits <= most_bits(is_signed);
}

} // namespace qdq
