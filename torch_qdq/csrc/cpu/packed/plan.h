// The boundary between the driver of a packed product and one instruction set's
// loops.
//
// A lane of a vector is a row of the weights, so that no sum crosses lanes and
// a block's scales are one vector. A *panel* is two vectors' worth of rows. A
// *span* of its columns is decoded into the L1 cache, and then meets a *tile*
// of the input's rows at a time. A *run* is a part of a span in which no scale
// changes.
#pragma once

#include "core/packed.h"

namespace qdq::cpu {

constexpr int64_t kUnit = PackedProduct::kUnit;
constexpr int kPanelVectors = 2;
constexpr int64_t kPanelBytes = 16384; // Of a decoded span.
// Rows of the input that share the decoding. Their totals stay in the cache.
constexpr int64_t kMostInputRows = 64;
// A load takes this much of a row, wherever the row ends.
constexpr int64_t kLoadBytes = 16;

// Rows that may be loaded in whole panels. The last ones are a padded copy.
struct PaddedRows {
  const uint8_t* data;
  const uint8_t* copy;
  int64_t first_copied;
  int64_t stride;

  QDQ_INLINE const uint8_t* at(int64_t row) const {
    return row < first_copied ? data + row * stride
                              : copy + (row - first_copied) * stride;
  }
};

// How a code becomes an unsigned byte: it stands for (byte - offset) * factor.
struct ByteCoding {
  uint8_t of_nibbles[16];
  uint8_t flip; // For codes that are bytes already.
  int32_t offset;
  int32_t highest;
  float factor;
};

struct WeightRun {
  int32_t block; // Of the weights.
  bool starts; // An integer sum, which lasts until a scale changes.
  bool ends;
};

// One run of one row of the input. Its stored values are steps + zero.
struct InputRun {
  float scale;
  int32_t zero;
  int32_t steps; // Their sum, times the offset if there are no zero points.
};

struct PackedPlan {
  const PackedProduct& product;
  ByteCoding coding;
  PaddedRows codes, scales, zero_points;
  int64_t length; // In whole units.
  int64_t blocks; // In a row of the weights, padded to whole loads.
  int64_t run;
  const WeightRun* runs;
  int32_t middle_code; // Of the input. Bytes are stored less this.
  bool has_input_zero;

  // The rows of the input that are at hand.
  int64_t first_row;
  int64_t rows;
  uint8_t* arranged; // [spans][rows][a span's values]
  InputRun* input_runs; // [runs][rows]
};

struct PackedLoops {
  int64_t panel_rows;
  int64_t span;
  int64_t value_bytes;
  int64_t longest_run;
  // Fills a row of `arranged` and `input_runs`. Scratch has room for two rows
  // of floats.
  void (*arrange)(const PackedPlan&, int64_t row, float* scratch);
  // Scratch has room for a scale and a zero point for each block of a panel.
  void (*multiply)(const PackedPlan&, int64_t begin, int64_t end, float*);
};

struct PackedKernels {
  // For bytes of the weights up to `highest`, and bytes of the input within
  // `reach` of 0. That is 0 for floats.
  PackedLoops (*loops_for)(int32_t highest, int32_t reach);
  void (*dequantize)(const PackedDequantization&, int64_t begin, int64_t end);
};

} // namespace qdq::cpu
