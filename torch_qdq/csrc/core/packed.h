// A matrix of packed codes, and the two jobs that kernels do with one.
#pragma once

#include "core/formulas/dynamic.h"

namespace qdq {

// Each row starts at a whole byte. Of two nibbles, the low one comes first.
struct PackedWeights {
  const uint8_t* codes = nullptr;
  const float* scales = nullptr;
  const uint8_t* zero_points = nullptr; // Laid out as the scales, or null.
  const float* codebook = nullptr; // By a code's bits, or null.
  int64_t rows = 0;
  int64_t length = 0; // Codes in a row.
  int64_t block = 1; // Those of them that share a scale.
  int64_t scales_per_row = 0; // 0 if all rows share one.
  bool has_nibbles = false;
  bool is_signed = false;

  QDQ_INLINE int64_t row_bytes() const {
    return has_nibbles ? (length + 1) / 2 : length;
  }

  QDQ_INLINE int64_t scale_count() const {
    return scales_per_row == 0 ? 1 : rows * scales_per_row;
  }

  QDQ_INLINE int entries() const {
    return has_nibbles ? 16 : 256;
  }

  QDQ_INLINE int32_t bits_at(const uint8_t* row, int64_t index) const {
    return has_nibbles ? row[index >> 1] >> (index & 1) * 4 & 15 : row[index];
  }

  // The integer that some bits stand for, in a field of `entries` values.
  QDQ_INLINE int32_t integer(int32_t bits, int32_t entries) const {
    const int32_t sign = is_signed ? entries / 2 : 0;
    return (bits ^ sign) - sign;
  }

  QDQ_INLINE float level(int32_t bits) const {
    return codebook ? codebook[bits] : float(integer(bits, entries()));
  }

  // With which DequantizeAffine turns levels into weights.
  template <class V>
  QDQ_INLINE DequantizeAffine::Group<V> grid(int64_t group) const {
    const int32_t zero = zero_points ? integer(zero_points[group], 256) : 0;
    return {splat<V>(scales[group]), splat<V>(zero)};
  }
};

struct PackedDequantization {
  PackedWeights weights;
  void* output = nullptr;
  DType dtype = DType::Float32;
};

enum class InputGrid {
  None, // The input stays in float.
  Given,
  Fitted, // To each block of each row.
};

// input @ weights.T + bias, on the CPU. The input may be codes on a given grid:
// the output is then their sums in int32, and no scale is used.
struct PackedProduct {
  // The kernels take this many weights of a row at a time, so every block that
  // is shorter than a row must be a multiple of it.
  static constexpr int64_t kUnit = 16;
  // int32 holds the sum of this many products of two differences of bytes.
  static constexpr int64_t kLongestSum = 32768;

  PackedWeights weights;
  const void* input = nullptr;
  const void* bias = nullptr;
  void* output = nullptr;
  int64_t rows = 0;
  DType dtype = DType::Float32; // Of the input, and of the bias.
  InputGrid grid = InputGrid::None;
  FakeQuantizeDynamic quantizer{};
  int64_t input_block = 1;
  float input_scale = 1;
  int32_t input_zero_point = 0;

  QDQ_INLINE bool takes_codes() const {
    return dtype > DType::Float64;
  }
};

} // namespace qdq
