// Takes the place of csrc/device.cpp and csrc/cpu, so that the real ops send
// CPU tensors to the CUDA kernels.
#include "device.h"

#include <cstdlib>

#include "cpu/kernels.h"
#include "cpu/runtime.h"
#include "host_stream.h"

namespace qdq {

const cpu::Kernels& cpu::active_kernels() {
  static const Kernels kernels{"cuda shim", nullptr, nullptr};
  return kernels;
}

void check_device(const char* name, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cpu(), name, " must be on the CPU");
}

// Parameters count as being on the GPU if this variable is set.
bool is_on_host(const at::Tensor&) {
  return !std::getenv("SHIM_DEVICE_PARAMETERS");
}

at::Tensor moved_to(c10::Device, const at::Tensor& tensor) {
  if (!is_on_host(tensor)) {
    return tensor;
  }
  shim::HostStream stream;
  at::Tensor moved = tensor.new_empty(tensor.sizes());
  cuda::upload(
      moved.mutable_data_ptr(), tensor.const_data_ptr(), tensor.nbytes(),
      stream);
  return moved;
}

void launch(c10::Device, const Op& op, const Operands& operands) {
  shim::HostStream stream;
  cuda::launch(op, operands, stream);
}

void launch(c10::Device, const TableOperands& operands) {
  shim::HostStream stream;
  cuda::launch(operands, stream);
}

void launch(c10::Device, const CodebookSort& sort) {
  shim::HostStream stream;
  cuda::launch(sort, stream);
}

void launch(c10::Device, const PackedDequantization& job) {
  shim::HostStream stream;
  cuda::launch(job, stream);
}

bool try_launch(c10::Device, const PackedProduct&) {
  return false;
}

} // namespace qdq
