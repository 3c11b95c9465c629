// Takes the place of csrc/device.cpp and csrc/cpu, so that the real ops send
// their launches to a worker, through the two FIFOs that the environment names.
#include "device.h"

#include "cpu/kernels.h"
#include "cpu/runtime.h"
#include "wire.h"

namespace qdq {
namespace {

void run_in_worker(wire::Request request) {
  static FILE* const requests = fopen(getenv("WORKER_REQUESTS"), "wb");
  static FILE* const results = fopen(getenv("WORKER_RESULTS"), "rb");
  wire::send(requests, &request, sizeof request);
  wire::for_each_buffer(request, [&]<class T>(T*& pointer, int64_t bytes) {
    if constexpr (std::is_const_v<T>) {
      wire::send(requests, pointer, bytes);
    } else {
      TORCH_CHECK(wire::receive(results, pointer, bytes), "The worker died");
    }
  });
}

} // namespace

const cpu::Kernels& cpu::active_kernels() {
  static const Kernels kernels{"emulated neon", nullptr, nullptr};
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
  run_in_worker({false, op, operands, {}});
}

void launch(c10::Device, const TableOperands& operands) {
  run_in_worker({true, {}, {}, operands});
}

} // namespace qdq
