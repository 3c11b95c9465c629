// Takes the place of csrc/device.cpp and csrc/cpu, so that the real ops send
// their launches to a worker, through the two FIFOs that the environment names.
#include "device.h"

#include "cpu/kernels.h"
#include "cpu/launch.h"
#include "cpu/runtime.h"
#include "wire.h"

namespace qdq {
namespace {

bool run_in_worker(wire::Request request) {
  static FILE* const requests = fopen(getenv("WORKER_REQUESTS"), "wb");
  static FILE* const results = fopen(getenv("WORKER_RESULTS"), "rb");
  const auto receive = [](void* data, int64_t bytes) {
    TORCH_CHECK(wire::receive(results, data, bytes), "The worker died");
  };
  wire::send(requests, &request, sizeof request);
  wire::for_each_buffer(request, [&]<class T>(T*& pointer, int64_t bytes) {
    if constexpr (std::is_const_v<T>) {
      wire::send(requests, pointer, bytes);
    }
  });
  bool is_taken;
  receive(&is_taken, sizeof is_taken);
  wire::for_each_buffer(request, [&]<class T>(T*& pointer, int64_t bytes) {
    if constexpr (!std::is_const_v<T>) {
      receive(pointer, is_taken ? bytes : 0);
    }
  });
  return is_taken;
}

} // namespace

const cpu::Kernels& cpu::active_kernels() {
  static const Kernels kernels{"emulated", nullptr, nullptr};
  return kernels;
}

void check_device(const char* name, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cpu(), name, " must be on the CPU");
}

bool is_on_host(const at::Tensor&) {
  return true;
}

at::Tensor moved_to(c10::Device, const at::Tensor& tensor) {
  return tensor;
}

void launch(c10::Device, const Op& op, const Operands& operands) {
  run_in_worker(wire::OpLaunch{op, operands});
}

void launch(c10::Device, const TableOperands& operands) {
  run_in_worker(operands);
}

void launch(c10::Device, const CodebookSort& sort) {
  cpu::launch(sort); // No instruction set has a loop for it.
}

void launch(c10::Device, const PackedDequantization& job) {
  run_in_worker(job);
}

bool try_launch(c10::Device, const PackedProduct& product) {
  return run_in_worker(product);
}

} // namespace qdq
