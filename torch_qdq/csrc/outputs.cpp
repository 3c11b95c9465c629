#include "outputs.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>

#include "call.h"
#include "output_cache.h"
#include "registration.h"

namespace qdq {
namespace {

// An `out` on its way from the overload to the op's kernel.
thread_local const at::Tensor* offered = nullptr;

// Whether its data is simply in memory, and no mode is looking at each op.
bool is_plain(const c10::IValue& argument) {
  if (!argument.isTensor() || !argument.toTensor().defined()) {
    return true;
  }
  const at::Tensor& tensor = argument.toTensor();
  return !at::isTensorSubclassLike(tensor) && !tensor.is_neg() &&
      !tensor._is_zerotensor() && !tensor.is_nested() && !tensor.is_mkldnn();
}

void check_out(NamedTensor given) {
  const auto& [name, out] = given;
  TORCH_CHECK_TYPE(
      out.defined() && !out.is_nested() && out.layout() == c10::kStrided, name,
      " must be a strided tensor");
  TORCH_CHECK(
      !out.is_inference() || c10::InferenceMode::is_enabled(), name,
      " is an inference tensor, which can be written only in inference mode");
}

// torch's rules: only the input may share memory with out, and only all of it.
void check_overlap(
    const c10::FunctionSchema& schema,
    c10::ArrayRef<c10::IValue> arguments,
    size_t position) {
  const at::Tensor& out = arguments[position].toTensor();
  const std::string& name = schema.arguments()[position].name();
  TORCH_CHECK_VALUE(
      at::has_internal_overlap(out) != at::MemOverlap::Yes, name,
      " must have memory for each of its elements, but is expanded");
  for (size_t other = 0; other < position; ++other) {
    if (arguments[other].isTensor() && arguments[other].toTensor().defined()) {
      const auto overlap =
          at::get_overlap_status(out, arguments[other].toTensor());
      const bool is_in_place =
          other == 0 && overlap == at::MemOverlapStatus::Full;
      TORCH_CHECK_VALUE(
          is_in_place || overlap == at::MemOverlapStatus::No ||
              overlap == at::MemOverlapStatus::TooHard,
          name, " must not share memory with ",
          schema.arguments()[other].name(),
          other == 0 ? " unless it is the same view of it" : "");
    }
  }
}

void check_fits(NamedTensor given, const at::Tensor& result) {
  const auto& [name, out] = given;
  TORCH_CHECK_TYPE(
      out.scalar_type() == result.scalar_type(), name,
      " must have the result's dtype, ", dtype_name(result.scalar_type()),
      ", but got ", dtype_name(out.scalar_type()));
  TORCH_CHECK_VALUE(
      out.device() == result.device(), name, " must be on the input's device, ",
      result.device(), ", but is on ", out.device());
}

void copy_out(const at::Tensor& out, const at::Tensor& result, bool are_plain) {
  if (at::native::resize_output_symint(out, result.sym_sizes()) && are_plain) {
    out.as_strided_(result.sizes(), result.strides());
  }
  out.copy_(result);
}

// It is composite, so a tracer or a tensor subclass sees the op itself and a
// copy, and needs no rule for the overload.
class OutKernel : public c10::OperatorKernel {
 public:
  explicit OutKernel(c10::OperatorHandle functional)
      : functional_(functional) {}

  void operator()(
      const c10::OperatorHandle& op,
      c10::DispatchKeySet,
      torch::jit::Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    const auto arguments = torch::jit::last(*stack, schema.arguments().size());
    const size_t count = schema.returns().size();
    const size_t first_out = arguments.size() - count;
    const auto name_of = [&](size_t position) {
      return schema.arguments()[position].name().c_str();
    };
    for (size_t position = 0; position < arguments.size(); ++position) {
      TORCH_CHECK(
          !needs_gradient(arguments[position]), name_of(position),
          " requires a gradient, but a call with out= is not differentiable");
    }
    const bool are_plain =
        std::all_of(arguments.begin(), arguments.end(), is_plain);
    c10::SmallVector<at::Tensor, 3> outs;
    for (size_t position = first_out; position < arguments.size(); ++position) {
      check_out({name_of(position), arguments[position].toTensor()});
      if (are_plain) {
        check_overlap(schema, arguments, position);
      }
      outs.push_back(arguments[position].toTensor());
    }

    torch::jit::drop(*stack, count);
    // With several outputs, a later one's fault would show after the write.
    if (are_plain && count == 1) {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      const auto withdraw = c10::make_scope_exit([] { offered = nullptr; });
      offered = &outs[0];
      functional_.callBoxed(stack);
    } else {
      functional_.callBoxed(stack);
    }

    const auto results = stack->end() - count;
    for (size_t index = 0; index < count; ++index) {
      check_fits(
          {name_of(first_out + index), outs[index]}, results[index].toTensor());
    }
    for (size_t index = 0; index < count; ++index) {
      if (results[index].toTensor().is_same(outs[index])) {
        outs[index].unsafeGetTensorImpl()->bump_version();
      } else {
        copy_out(outs[index], results[index].toTensor(), are_plain);
        results[index] = outs[index];
      }
    }
  }

 private:
  c10::OperatorHandle functional_;
};

} // namespace

at::Tensor empty_as(const at::Tensor& dense, c10::ScalarType dtype) {
  if (!dense.is_cpu()) {
    return at::empty_strided(
        dense.sizes(), dense.strides(), dense.options().dtype(dtype));
  }
  const size_t bytes = dense.numel() * c10::elementSize(dtype);
  c10::DataPtr memory = output_cache::allocate(bytes);
  if (!memory) {
    return at::detail::empty_strided_cpu(dense.sizes(), dense.strides(), dtype);
  }
  // With torch's allocator for any resizing.
  c10::Storage storage(
      c10::Storage::use_byte_size_t(), bytes, std::move(memory),
      c10::GetCPUAllocator(), /*resizable=*/true);
  at::Tensor output = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(dtype));
  output.unsafeGetTensorImpl()->set_sizes_and_strides(
      dense.sizes(), dense.strides());
  return output;
}

at::Tensor output_for(const at::Tensor& dense_input, c10::ScalarType dtype) {
  const at::Tensor* out = std::exchange(offered, nullptr);
  const bool fits = out && out->scalar_type() == dtype &&
      out->device() == dense_input.device() &&
      out->sizes() == dense_input.sizes() &&
      have_same_memory_order(*out, dense_input);
  return fits ? *out : empty_as(dense_input, dtype);
}

void define_out(torch::Library& library, const char* schema) {
  const c10::FunctionSchema parsed = torch::schema(schema);
  std::string outs, returns;
  char alias = 'a';
  for (const c10::Argument& result : parsed.returns()) {
    const std::string type = c10::str("Tensor(", alias++, "!)");
    outs += c10::str(
        ", ", type, " ", result.name().empty() ? "out" : result.name());
    returns += (returns.empty() ? "" : ", ") + type;
  }
  const std::string& overload = parsed.overload_name();
  const std::string name = c10::str(
      parsed.name(), ".", overload, overload.empty() ? "" : "_", "out");
  const std::string_view text = schema;
  const size_t open = text.find('(');
  const std::string declaration = c10::str(
      name, text.substr(open, text.rfind(") ->") - open), outs, ") -> (",
      returns, ")");
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag};
  library.def(declaration.c_str(), tags);
  const c10::OperatorHandle functional =
      c10::Dispatcher::singleton().findSchemaOrThrow(
          ("torch_qdq::" + parsed.name()).c_str(), overload.c_str());
  // torch.func does not look at the first of these.
  for (const c10::DispatchKey key :
       {c10::DispatchKey::CompositeImplicitAutograd,
        c10::DispatchKey::Functionalize,
        c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    library.impl(
        name.c_str(), key,
        torch::CppFunction::makeFromBoxedFunctor(
            std::make_unique<OutKernel>(functional)));
  }
}

} // namespace qdq
