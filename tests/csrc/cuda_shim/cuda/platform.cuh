// Takes the place of csrc/cuda/platform.cuh, so that a host compiler can build
// the unmodified kernels. It says nothing about streams, device math or speed.
#pragma once

#include <cstdint>

#include "core/storage.h"
#include "cuda/launch.h"
#include "fibers.h"

#define __global__
#define __launch_bounds__(...)
#define __shared__ static // Blocks run one at a time.

#define QDQ_DEVICE inline
#define QDQ_OUTLINED inline
#define QDQ_ASSERT(condition) ((condition) ? void() : shim::fail(#condition))

using shim::blockDim;
using shim::blockIdx;
using shim::threadIdx;

inline void __syncthreads() {
  shim::wait_for_block();
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  QDQ_ASSERT(mask == 0xffffffff && distance < 32);
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = shim::exchange_in_warp(bits, distance);
  memcpy(&value, &bits, sizeof value);
  return value;
}

namespace qdq::cuda {

template <class T>
T load_whole(const T* from) {
  return *from;
}

template <class T>
void store_whole(T* to, T value) {
  *to = value;
}

template <class... Parameters, class... Arguments>
void start(
    void (*kernel)(Parameters...),
    Grid grid,
    Stream& stream,
    const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096);
  auto thread = [&] { kernel(arguments...); };
  shim::run_grid(
      grid.blocks, grid.threads,
      [](void* body) { (*static_cast<decltype(thread)*>(body))(); }, &thread);
  stream.check_launch();
}

} // namespace qdq::cuda
