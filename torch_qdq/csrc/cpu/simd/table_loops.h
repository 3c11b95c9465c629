// Table lookup. Isa::ByteTable(entries).look_up(from, to) does kWidth bytes.
#pragma once

#include "core/formulas/table.h"
#include "cpu/simd/walk.h"

namespace qdq::cpu {
namespace {

// Takes the lanes whose index has kBit from the second vector.
template <int kBit>
struct Blend {
  static constexpr int source(int lane, int lanes) {
    return lane & kBit ? lane + lanes : lane;
  }
};

// Two neighbouring entries in each lane. Broadcasting each pair from memory and
// blending beats both the gather instruction and inserting lane by lane.
template <class V, int kFirst = 0, int kCount = kLanes<V>, class Codes>
QDQ_INLINE V gather_pairs(const int16_t* table, const Codes& codes) {
  if constexpr (kCount == 1) {
    int32_t pair;
    memcpy(
        &pair, table + int16_table_index<int64_t>(codes[kFirst]), sizeof pair);
    return splat<V>(pair);
  } else {
    constexpr int kHalf = kCount / 2;
    const V low = gather_pairs<V, kFirst, kHalf>(table, codes);
    const V high = gather_pairs<V, kFirst + kHalf, kHalf>(table, codes);
    return shuffle<Blend<kHalf>>(low, high);
  }
}

template <class Isa>
void look_up_bytes(const TableOperands& operands, int64_t begin, int64_t end) {
  const auto* input = static_cast<const uint8_t*>(operands.input);
  const auto* table = static_cast<const uint8_t*>(operands.table);
  auto* output = static_cast<uint8_t*>(operands.output);

  // Either layout keeps each half of the bytes in order.
  uint8_t entries[kByteTableSize];
  for (const uint8_t half : {0, 128}) {
    memcpy(
        entries + half, table + byte_table_index(operands.layout, half), 128);
  }
  using ByteTable = typename Isa::ByteTable;
  const ByteTable shuffled(entries);
  for (; begin + ByteTable::kWidth <= end; begin += ByteTable::kWidth) {
    __builtin_prefetch(input + begin + kPrefetchBytes);
    shuffled.look_up(input + begin, output + begin);
  }
  for (; begin < end; ++begin) {
    output[begin] = entries[input[begin]];
  }
}

template <class Isa, TableLayout kLayout>
void look_up_int16(const TableOperands& operands, int64_t begin, int64_t end) {
  using V = Vec<int32_t, Isa::kBytes / sizeof(int32_t)>;
  const auto* input = static_cast<const int16_t*>(operands.input);
  const auto* table = static_cast<const int16_t*>(operands.table);
  auto* output = static_cast<Interpolated<kLayout>*>(operands.output);
  walk_vectors<V>(begin, end - begin, end, [&](auto step) QDQ_INLINE_LAMBDA {
    step.prefetch(input, kPrefetchBytes / sizeof *input);
    const V code = step.read(input);
    const V pairs = step.kIsWhole ? gather_pairs<V>(table, input + step.element)
                                  : gather_pairs<V>(table, code);
    step.write(output, interpolate<kLayout>(code, pairs));
  });
}

template <class Isa>
void look_up(const TableOperands& operands, int64_t begin, int64_t end) {
  if (!operands.interpolates) {
    look_up_bytes<Isa>(operands, begin, end);
  } else if (operands.layout == TableLayout::Tosa) {
    look_up_int16<Isa, TableLayout::Tosa>(operands, begin, end);
  } else {
    look_up_int16<Isa, TableLayout::LiteRT>(operands, begin, end);
  }
}

} // namespace
} // namespace qdq::cpu
