// Unpacks and dequantizes rows of weights, for torch's matmul.
#include "cuda/pack.cuh"
#include "cuda/plan.h"

namespace qdq::cuda {
namespace {

// A thread writes one pack of one row.
template <class Stored>
__global__ void __launch_bounds__(kBlockThreads)
    unpack_kernel(const PackedDequantization job) {
  using T = WorkingType<Stored>;
  constexpr int kSize = kPackBytes / sizeof(Stored);
  const PackedWeights& weights = job.weights;
  const int64_t packs_per_row = ceil_div(weights.length, kSize);
  const int64_t row = thread_index() / packs_per_row;
  if (row >= weights.rows) {
    return;
  }
  const int64_t first = thread_index() % packs_per_row * kSize;
  const Place place = Place::before(weights.length, first, kSize);
  const uint8_t* codes = weights.codes + row * weights.row_bytes();
  int64_t group = row * weights.scales_per_row + first / weights.block;
  int64_t left_in_block = weights.block - first % weights.block;

  Pack<Stored, kSize> values{};
#pragma unroll
  for (int lane = 0; lane < kSize; ++lane) {
    if (place.has(lane)) {
      const T level = weights.level(weights.bits_at(codes, first + lane));
      Stored value;
      store(&value, DequantizeAffine{}.apply<T>(weights.grid<T>(group), level));
      values.set(lane, value);
      if (--left_in_block == 0) {
        ++group, left_in_block = weights.block;
      }
    }
  }
  write_pack(
      static_cast<Stored*>(job.output) + row * weights.length, place, values);
}

} // namespace

void launch(const PackedDequantization& job, Stream& stream) {
  visit_float(job.dtype, [&]<class Stored>() {
    const int64_t threads = job.weights.rows *
        ceil_div(job.weights.length, kPackBytes / sizeof(Stored));
    if (threads > 0) {
      start(unpack_kernel<Stored>, Grid::covering(threads), stream, job);
    }
  });
}

} // namespace qdq::cuda
