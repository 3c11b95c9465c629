// A device that has no kernels of ours. Its memory is the host's and its
// arithmetic is the CPU's, but like Apple's GPUs it has no float64, and like
// any GPU it does not mix its tensors with those of the CPU.
#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace {

const c10::Device kDevice(c10::kPrivateUse1, 0);
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, c10::free_cpu, kDevice};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} allocator;

REGISTER_ALLOCATOR(c10::kPrivateUse1, &allocator)

c10::ScalarType checked(std::optional<c10::ScalarType> dtype) {
  TORCH_CHECK_TYPE(dtype != c10::kDouble, "The stand-in has no float64");
  return c10::dtype_or_default(dtype);
}

at::Tensor empty(
    at::IntArrayRef sizes,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<c10::Device>,
    std::optional<bool>,
    std::optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(
      sizes, &allocator, kKeys, checked(dtype), format);
}

at::Tensor empty_strided(
    at::IntArrayRef sizes,
    at::IntArrayRef strides,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<c10::Device>,
    std::optional<bool>) {
  return at::detail::empty_strided_generic(
      sizes, strides, &allocator, kKeys, checked(dtype));
}

at::Tensor host_view(const at::Tensor& tensor) {
  if (tensor.is_cpu()) {
    return tensor;
  }
  at::Tensor view = at::from_blob(
      const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(),
      tensor.strides(), at::dtype(tensor.dtype()).device(c10::kCPU));
  view._set_neg(tensor.is_neg());
  return view;
}

at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool) {
  // On a GPU, the conversion would be done there.
  TORCH_CHECK_TYPE(
      from.is_cpu() || to.scalar_type() != c10::kDouble,
      "The stand-in has no float64");
  host_view(to).copy_(host_view(from));
  return to;
}

at::Tensor resize_and_copy(const at::Tensor& from, const at::Tensor& to) {
  return copy(from, to.resize_(from.sizes()), false);
}

void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  const auto values = torch::jit::last(*stack, arguments.size());
  for (size_t index = 0; index < values.size(); ++index) {
    const c10::IValue& value = values[index];
    const auto check = [&](const at::Tensor& tensor, bool may_be_0d) {
      TORCH_CHECK(
          !tensor.defined() || !tensor.is_cpu() || (may_be_0d && !tensor.dim()),
          op.schema().name(), " got ", arguments[index].name(),
          " on the CPU beside a tensor on the stand-in");
    };
    if (value.isTensor()) {
      check(value.toTensor(), !arguments[index].alias_info());
    } else if (value.isTensorList()) {
      for (const at::Tensor& each : value.toTensorVector()) {
        check(each, false);
      }
    }
    TORCH_CHECK(!value.isGenerator(), "The stand-in takes no CPU generator");
  }
  at::native::cpu_fallback(op, stack);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("resize_", at::native::resize_);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl(
      "set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("unfold", at::native::unfold);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
}

TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<on_cpu>());
}
