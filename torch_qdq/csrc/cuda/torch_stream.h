#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <vector>

#include "cuda/launch.h"

namespace qdq::cuda {

// torch's current stream on a device, which is made current meanwhile.
class TorchStream final : public Stream {
 public:
  explicit TorchStream(c10::Device device) : guard_(device) {}

  void* handle() override {
    return c10::cuda::getCurrentCUDAStream().stream();
  }

  // The allocator reuses memory in stream order, so it may be freed at once.
  double* scratch(int64_t count) override {
    auto* allocator = c10::cuda::CUDACachingAllocator::get();
    buffers_.push_back(allocator->allocate(count * sizeof(double)));
    return static_cast<double*>(buffers_.back().get());
  }

  void check_launch() override {
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }

 private:
  c10::cuda::CUDAGuard guard_;
  std::vector<c10::DataPtr> buffers_;
};

} // namespace qdq::cuda
