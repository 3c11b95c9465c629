// Table lookup from shared memory.
#include "cuda/pack.cuh"
#include "cuda/plan.h"

namespace qdq::cuda {
namespace {

struct ByteLookup {
  using Input = uint8_t;
  using Output = uint8_t;
  using Entry = uint8_t;
  static constexpr int kEntries = kByteTableSize;

  static QDQ_DEVICE Entry entry(const TableOperands& operands, int index) {
    const auto* table = static_cast<const uint8_t*>(operands.table);
    return table[byte_table_index(operands.layout, uint8_t(index))];
  }

  static QDQ_DEVICE Output look_up(const Entry* entries, Input code) {
    return entries[code];
  }
};

template <TableLayout kLayout>
struct Int16Lookup {
  using Input = int16_t;
  using Output = Interpolated<kLayout>;
  using Entry = int32_t; // A pair of neighbours, so that one read gets both.
  static constexpr int kEntries = kInt16TableSize - 1;

  static QDQ_DEVICE Entry entry(const TableOperands& operands, int index) {
    const auto* table = static_cast<const uint16_t*>(operands.table);
    return Entry(table[index] | uint32_t{table[index + 1]} << 16);
  }

  static QDQ_DEVICE Output look_up(const Entry* entries, int32_t code) {
    return Output(interpolate<kLayout>(code, entries[int16_table_index(code)]));
  }
};

template <class Lookup>
constexpr int kPackSize = kPackBytes / sizeof(typename Lookup::Output);

// Enough to make light of filling the table.
constexpr int kPacksPerThread = 4;

template <class Lookup>
__global__ void __launch_bounds__(kBlockThreads)
    table_kernel(const TableOperands operands) {
  using Input = typename Lookup::Input;
  using Output = typename Lookup::Output;
  constexpr int kSize = kPackSize<Lookup>;
  const auto place = [&](int pack) {
    const int64_t row = int64_t{blockIdx.x} * kPacksPerThread + pack;
    const int64_t element = (row * kBlockThreads + threadIdx.x) * kSize;
    return Place::before(operands.count, element, kSize);
  };
  Pack<Input, kSize> codes[kPacksPerThread];
#pragma unroll
  for (int pack = 0; pack < kPacksPerThread; ++pack) {
    codes[pack] = read_pack<kSize>(
        static_cast<const Input*>(operands.input), place(pack));
  }

  __shared__ typename Lookup::Entry entries[Lookup::kEntries];
  for (int index = threadIdx.x; index < Lookup::kEntries;
       index += kBlockThreads) {
    entries[index] = Lookup::entry(operands, index);
  }
  __syncthreads();

#pragma unroll
  for (int pack = 0; pack < kPacksPerThread; ++pack) {
    Pack<Output, kSize> found{};
#pragma unroll
    for (int lane = 0; lane < kSize; ++lane) {
      found.set(lane, Lookup::look_up(entries, codes[pack].get(lane)));
    }
    write_pack(static_cast<Output*>(operands.output), place(pack), found);
  }
}

template <class Lookup>
void launch_table(const TableOperands& operands, Stream& stream) {
  const int64_t threads =
      ceil_div(operands.count, kPackSize<Lookup> * kPacksPerThread);
  start(table_kernel<Lookup>, Grid::covering(threads), stream, operands);
}

} // namespace

void launch(const TableOperands& operands, Stream& stream) {
  if (operands.count == 0) {
    return;
  }
  if (!operands.interpolates) {
    launch_table<ByteLookup>(operands, stream);
  } else if (operands.layout == TableLayout::Tosa) {
    launch_table<Int16Lookup<TableLayout::Tosa>>(operands, stream);
  } else {
    launch_table<Int16Lookup<TableLayout::LiteRT>>(operands, stream);
  }
}

} // namespace qdq::cuda
