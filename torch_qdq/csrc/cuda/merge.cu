// Merges the parts of a sliced reduction. With no atomics, the order is fixed.
#include <algorithm>
#include <bit>

#include "cuda/kernels.h"
#include "cuda/pack.cuh"

namespace qdq::cuda {
namespace {

// Parts that one thread merges by itself.
constexpr int64_t kPartsPerThread = 32;

struct Merge {
  const double* from; // [parts][count]
  double* to; // [batches][count]
  int64_t parts;
  int64_t count;
  int64_t lows; // The first this many are minima and the rest maxima, if not 0.
  int columns; // A block is `columns` wide.
  int64_t strips;

  QDQ_DEVICE double operator()(int64_t column, double a, double b) const {
    if (lows == 0) {
      return a + b;
    }
    return column < lows ? at_most(a, b) : at_least(a, b);
  }
};

__global__ void __launch_bounds__(kBlockThreads)
    merge_kernel(const Merge merge) {
  __shared__ double merged[kBlockThreads];
  const int rows = kBlockThreads / merge.columns;
  const int row = threadIdx.x / merge.columns;
  const int64_t batch = blockIdx.x / merge.strips;
  const int64_t column =
      blockIdx.x % merge.strips * merge.columns + threadIdx.x % merge.columns;
  const int64_t first = batch * rows * kPartsPerThread;
  const int64_t last = at_most(first + rows * kPartsPerThread, merge.parts);

  double v = 0; // Ranges always span zero.
  if (column < merge.count) {
#pragma unroll 8
    for (int64_t part = first + row; part < last; part += rows) {
      v = merge(column, v, merge.from[part * merge.count + column]);
    }
  }
  for (int half = rows / 2; half > 0; half /= 2) {
    if (half <= row && row < 2 * half) {
      merged[threadIdx.x] = v;
    }
    __syncthreads();
    if (row < half) {
      v = merge(column, v, merged[threadIdx.x + half * merge.columns]);
    }
  }
  if (row == 0 && column < merge.count) {
    merge.to[batch * merge.count + column] = v;
  }
}

} // namespace

const double* merge_parts(
    const Plan& plan, Reduction reduction, double* merged, Stream& stream) {
  Merge merge{};
  merge.from = plan.results;
  merge.parts = plan.parts;
  merge.lows = reduction == Reduction::Range ? plan.groups : 0;
  merge.count = plan.groups + merge.lows;
  merge.columns =
      int(std::bit_ceil(std::min<uint64_t>(merge.count, kWarpThreads)));
  merge.strips = ceil_div(merge.count, merge.columns);
  while (merge.parts > 1) {
    const int64_t batches =
        ceil_div(merge.parts, kBlockThreads / merge.columns * kPartsPerThread);
    merge.to =
        batches == 1 && merged ? merged : stream.scratch(batches * merge.count);
    start(
        merge_kernel, Grid::covering(batches * merge.strips * kBlockThreads),
        stream, merge);
    merge.from = merge.to;
    merge.parts = batches;
  }
  return merge.from;
}

} // namespace qdq::cuda
