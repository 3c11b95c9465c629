#include <bit>

#include "call.h"
#include "registration.h"

namespace qdq {
namespace {

// Checks a codebook, and holds its SearchTree on the input's device.
class Codebook {
 public:
  Codebook(const at::Tensor& codebook, const at::Tensor& input) {
    check_tensor("codebook", codebook);
    check_parameter_device({"codebook", codebook}, input);
    check_dtype("codebook", codebook.scalar_type(), kFloats, kIntegers);
    const int64_t count = codebook.numel();
    TORCH_CHECK_VALUE(
        codebook.dim() == 1 && 1 <= count && count <= kMostEntries,
        "codebook must be 1-d with 1 to ", kMostEntries,
        " entries, but got shape ", codebook.sizes());

    const bool is_double = input.scalar_type() == c10::kDouble;
    const at::Tensor entries =
        codebook.to(is_double ? c10::kDouble : c10::kFloat).contiguous();
    if (is_on_host(entries)) {
      const DType working = kernel_dtype(entries.scalar_type());
      check_finite(
          {"codebook", {entries.const_data_ptr(), working, true}, count},
          working);
    }
    tree_.leaves = std::max<int>(std::bit_ceil<uint32_t>(count), kFewEntries);
    memory_ = entries.new_empty({tree_.length()});
    launch(
        entries.device(),
        CodebookSort{
            entries.const_data_ptr(), memory_.mutable_data_ptr(), int(count),
            tree_.leaves, is_double});
    memory_ = moved_to(input.device(), memory_);
    tree_.data = memory_.const_data_ptr();
  }

  CodebookGrid grid() const {
    return {{}, tree_};
  }

 private:
  at::Tensor memory_;
  SearchTree tree_;
};

at::Tensor fake_quantize_codebook(
    const at::Tensor& input,
    const at::Tensor& codebook,
    const at::Tensor& scale,
    std::optional<int64_t> axis,
    std::optional<int64_t> block_size) {
  check_input(input, kFloats);
  const Codebook sorted(codebook, input);

  Call call(input, axis, block_size);
  call.set_signed_scale(scale, input.scalar_type());
  at::Tensor output = call.new_output(input.scalar_type());
  call.run(FakeQuantizeCodebook{sorted.grid()});
  return output;
}

// grad_scale is empty unless scale_needs_grad.
std::tuple<at::Tensor, at::Tensor> fake_quantize_codebook_backward(
    const at::Tensor& grad,
    const at::Tensor& input,
    const at::Tensor& codebook,
    const at::Tensor& scale,
    std::optional<int64_t> axis,
    std::optional<int64_t> block_size,
    bool scale_needs_grad) {
  check_input(input, kFloats);
  const Codebook sorted(codebook, input);

  Call call(input, axis, block_size);
  call.set_other({"grad", grad}, kFloats);
  check_same_dtype({"grad", grad}, input);
  call.set_signed_scale(scale, input.scalar_type());
  at::Tensor grad_input = call.new_output(input.scalar_type());
  if (!scale_needs_grad) {
    call.run(FakeQuantizeCodebookBackward<Gradients::Input>{sorted.grid()});
    return {grad_input, scale.new_empty({0})};
  }
  const at::Tensor sums = call.run_and_sum(
      FakeQuantizeCodebookBackward<Gradients::InputAndScale>{sorted.grid()});
  return {grad_input, gradient_of(scale, sums)};
}

} // namespace

TORCH_LIBRARY_FRAGMENT(torch_qdq, library) {
  define_op(
      library,
      "fake_quantize_codebook(Tensor input, Tensor codebook, Tensor scale, *, "
      "int? axis=None, int? block_size=None) -> Tensor",
      TORCH_FN(fake_quantize_codebook), with_gradient());
  define_op(
      library,
      "_fake_quantize_codebook_backward(Tensor grad, Tensor input, "
      "Tensor codebook, Tensor scale, int? axis, int? block_size, "
      "bool scale_needs_grad) -> (Tensor grad_input, Tensor grad_scale)",
      TORCH_FN(fake_quantize_codebook_backward), with_gradient());
}

} // namespace qdq
