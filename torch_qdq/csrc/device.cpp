#include "device.h"

#include "cpu/launch.h"

#ifdef QDQ_WITH_CUDA
#include "cuda/torch_stream.h"
#endif

namespace qdq {
namespace {

template <class... Arguments>
void launch_on(
    [[maybe_unused]] c10::Device device, const Arguments&... arguments) {
#ifdef QDQ_WITH_CUDA
  if (device.is_cuda()) {
    cuda::TorchStream stream(device);
    return cuda::launch(arguments..., stream);
  }
#endif
  cpu::launch(arguments...);
}

} // namespace

void check_device(const char* name, const at::Tensor& tensor) {
#ifdef QDQ_WITH_CUDA
  if (tensor.is_cuda()) {
    return;
  }
#endif
  TORCH_CHECK_NOT_IMPLEMENTED(
      tensor.is_cpu(), name, " is on ", tensor.device(),
      ", for which torch_qdq has no kernel. Move it to the CPU");
}

bool is_on_host(const at::Tensor& tensor) {
  return tensor.is_cpu();
}

at::Tensor moved_to(
    [[maybe_unused]] c10::Device device, const at::Tensor& tensor) {
#ifdef QDQ_WITH_CUDA
  if (tensor.device() != device) {
    cuda::TorchStream stream(device);
    at::Tensor moved =
        tensor.new_empty(tensor.sizes(), tensor.options().device(device));
    cuda::upload(
        moved.mutable_data_ptr(), tensor.const_data_ptr(), tensor.nbytes(),
        stream);
    return moved;
  }
#endif
  return tensor;
}

void launch(c10::Device device, const Op& op, const Operands& operands) {
  launch_on(device, op, operands);
}

void launch(c10::Device device, const TableOperands& operands) {
  launch_on(device, operands);
}

void launch(c10::Device device, const CodebookSort& sort) {
  launch_on(device, sort);
}

void launch(c10::Device device, const PackedDequantization& job) {
  launch_on(device, job);
}

bool try_launch(c10::Device device, const PackedProduct& product) {
  return device.is_cpu() && cpu::try_launch(product);
}

} // namespace qdq
