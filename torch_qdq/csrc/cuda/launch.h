// The CUDA kernels' entry points. None of them waits for the GPU.
#pragma once

#include "core/formulas/table.h"
#include "core/ops.h"
#include "core/packed.h"

namespace qdq::cuda {

// What a launch takes from torch.
class Stream {
 public:
  virtual void* handle() = 0;
  // Device memory that lasts until the work in the stream is done.
  virtual double* scratch(int64_t count) = 0;
  virtual void check_launch() = 0;

 protected:
  ~Stream() = default;
};

constexpr int kWarpThreads = 32;
constexpr int kBlockThreads = 256;
constexpr int kMostThreads = 512;

struct Grid {
  unsigned blocks;
  unsigned threads;

  static Grid covering(int64_t count, int threads = kBlockThreads) {
    return {unsigned(ceil_div(count, threads)), unsigned(threads)};
  }
};

void launch(const Op& op, const Operands& operands, Stream& stream);

void launch(const TableOperands& operands, Stream& stream);

void launch(const CodebookSort& sort, Stream& stream);

void launch(const PackedDequantization& job, Stream& stream);

// Copies host memory, which may change or go as soon as this returns.
void upload(void* to, const void* from, int64_t bytes, Stream& stream);

} // namespace qdq::cuda
