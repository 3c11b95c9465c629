// What a kernel is given: raw pointers into dense memory, and their layout.
#pragma once

#include "core/dtype.h"
#include "core/layout.h"

namespace qdq {

// One of the two numbers that each group has: a range's minimum and maximum, or
// a scale and a zero point. They keep the caller's dtype, which saves a copy.
struct Parameter {
  const void* data = nullptr; // If null, every group has `constant`.
  DType dtype = DType::Float64;
  bool per_group = false;
  double constant = 0;
};

// They multiply the input, seen as rows of `width` elements whatever its groups
// are. The products are rounded to the input's type.
struct Factors {
  const float* rows = nullptr; // If null, they are all 1.
  const float* columns = nullptr; // If null, there are no factors.
  int64_t width = 0;

  QDQ_INLINE float of_row(int64_t row) const {
    return rows ? rows[row] : 1;
  }

  // The factors meet first, and in float32.
  template <class V>
  static QDQ_INLINE V times(V x, float of_row, V of_column) {
    return x * cast<Scalar<V>>(of_row * cast<float>(of_column));
  }
};

struct DTypes {
  DType input = DType::Float32;
  DType other = DType::Float32;
  DType output = DType::Float32;
};

// How a kernel checks parameters that the host cannot see.
enum class Rule { None, Range, Affine };

struct Operands {
  Layout layout;
  DTypes dtypes;
  const void* input = nullptr;
  const void* other = nullptr; // Such as a gradient, laid out as input.
  void* output = nullptr;
  Parameter first;
  Parameter second;
  Parameter num_bits; // If on a GPU, for Formula::kHasBitWidth.
  Rule rule = Rule::None;
  CodeRange zero_points = {0, 0}; // Those that Rule::Affine allows.
  double* sums = nullptr; // One per group, for Formula::kSums.
  float* lows = nullptr; // One per group, for Formula::kReportsRange.
  float* highs = nullptr;
  // For Formula::kFitsGrid: what the fit takes, and a value per group from it
  // unless these are null.
  Parameter gain{.constant = 1};
  Parameter min_scale;
  float* fitted_scales = nullptr;
  int32_t* fitted_zero_points = nullptr;
  Factors factors; // For Formula::kTakesFactors.
};

} // namespace qdq
