// Table lookup as LiteRT and TOSA define it.
#pragma once

#include "core/dtype.h"
#include "core/lanes.h"

namespace qdq {

enum class TableLayout { LiteRT, Tosa };

constexpr int64_t kByteTableSize = 256;
constexpr int64_t kInt16TableSize = 513;

struct TableOperands {
  const void* input;
  const void* table;
  void* output;
  int64_t count;
  bool interpolates; // int16 codes; otherwise bytes.
  TableLayout layout;
};

// LiteRT indexes by the raw byte, TOSA by the signed code plus 128.
QDQ_INLINE uint8_t byte_table_index(TableLayout layout, uint8_t byte) {
  return layout == TableLayout::Tosa ? byte ^ 0x80 : byte;
}

// V holds int32 lanes in the rest of this file.
template <class V>
QDQ_INLINE V int16_table_index(V code) {
  return 256 + (code >> 7);
}

template <class V>
QDQ_INLINE V wrap_to_int16(V v) {
  return (v << 16) >> 16;
}

template <TableLayout kLayout>
using Interpolated =
    std::conditional_t<kLayout == TableLayout::Tosa, int32_t, int16_t>;

// `pair` is the entry at the code's index in its low half, the next in its
// high.
template <TableLayout kLayout, class V>
QDQ_INLINE V interpolate(V code, V pair) {
  const V entry = wrap_to_int16(pair);
  const V slope = (pair >> 16) - entry;
  const V fraction = code & 127;
  if constexpr (kLayout == TableLayout::Tosa) {
    return entry * 128 + slope * fraction;
  } else {
    return wrap_to_int16(entry + ((wrap_to_int16(slope) * fraction + 64) >> 7));
  }
}

} // namespace qdq
