#pragma once

#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/launch.h"
#include "fibers.h"

namespace shim {

class HostStream final : public qdq::cuda::Stream {
 public:
  void* handle() override {
    return nullptr;
  }

  // Filled with a value that spoils any sum or range that reads it unwritten.
  double* scratch(int64_t count) override {
    return buffers_.emplace_back(count, std::numeric_limits<float>::max())
        .data();
  }

  void check_launch() override {
    if (failure()) {
      throw std::runtime_error(std::string("Kernel failed: ") + failure());
    }
  }

 private:
  std::vector<std::vector<double>> buffers_;
};

} // namespace shim
