#include "call.h"
#include "registration.h"

namespace qdq {
namespace {

struct Mismatches {
  const NumericVerify& formula;
  const at::Tensor& input;
  const at::Tensor& reference;
  const at::Tensor& diff;
  at::Tensor scale; // These two are float64, with the input's shape.
  at::Tensor zero_point;

  // Furthest out in steps of its own scale. argmax ranks NaN first.
  at::DimVector worst_index() const {
    const at::Tensor limit = scale.to(c10::kFloat).mul(formula.tolerance);
    const at::Tensor size = diff.abs();
    int64_t flat = size.div(scale)
                       .masked_fill(size.le(limit), -1)
                       .argmax()
                       .item<int64_t>();
    at::DimVector index(diff.dim());
    for (int64_t dim = diff.dim() - 1; dim >= 0; flat /= diff.size(dim--)) {
      index[dim] = flat % diff.size(dim);
    }
    return index;
  }

  std::string describe_worst() const {
    const at::DimVector index = worst_index();
    const auto worst_of = [&](at::Tensor tensor) {
      for (const int64_t position : index) {
        tensor = tensor.select(0, position);
      }
      return tensor.item<double>();
    };
    const auto as_float32 = [](double value) { return to_text(float(value)); };
    const double code = worst_of(input);
    const auto group =
        formula.derive<float>(worst_of(scale), worst_of(zero_point));
    return c10::str(
        "the worst is at index ", at::IntArrayRef(index), ": code ",
        formula.holds_codes ? std::to_string(int64_t(code)) : as_float32(code),
        " dequantizes to ", as_float32(formula.dequantized<float>(group, code)),
        ", the reference is ", as_float32(worst_of(reference)),
        ", and the limit on their difference is ", as_float32(group.limit));
  }
};

at::Tensor for_each_element(
    const OptionalTensor& parameter,
    double fallback,
    const at::Tensor& input,
    std::optional<int64_t> axis) {
  const auto options = input.options().dtype(c10::kDouble);
  if (!is_given(parameter)) {
    return input.new_full({}, fallback, options).expand_as(input);
  }
  at::DimVector shape(input.dim(), 1);
  if (axis) {
    shape[c10::maybe_wrap_dim(*axis, input.dim())] = -1;
  }
  return parameter->to(options).reshape(shape).expand_as(input);
}

at::Tensor numeric_verify(
    const at::Tensor& input,
    const at::Tensor& reference,
    const OptionalTensor& scale,
    const OptionalTensor& zero_point,
    double tolerance,
    bool debug_mode,
    std::optional<int64_t> axis) {
  check_input(input, kCodes, {c10::kHalf});
  TORCH_CHECK_VALUE(
      tolerance >= 0, "tolerance must be 0 or more, but got ",
      to_text(tolerance));
  const bool holds_codes = input.scalar_type() != c10::kHalf;
  const NumericVerify formula{{}, static_cast<float>(tolerance), holds_codes};

  Call call(input, axis);
  call.set_other({"reference", reference}, kFloats);
  call.set_scale(scale, c10::kFloat);
  if (holds_codes) {
    call.set_zero_point(
        zero_point, codes_of(input.scalar_type()), "the input's dtype");
  }
  at::Tensor diff = call.new_output(c10::kFloat, !debug_mode);
  const at::Tensor counts = call.run_and_sum(formula);
  const int64_t count = debug_mode ? 0 : counts.sum().item<int64_t>();
  if (count == 0) {
    return diff;
  }
  const Mismatches mismatches{
      formula,
      input,
      reference,
      diff,
      for_each_element(scale, 1, input, axis),
      for_each_element(
          holds_codes ? zero_point : std::nullopt, 0, input, axis)};
  TORCH_CHECK(
      false, "Mismatch in ", count, " of ", input.numel(), " elements; ",
      mismatches.describe_worst());
}

} // namespace

TORCH_LIBRARY_FRAGMENT(torch_qdq, library) {
  define_op(
      library,
      "numeric_verify(Tensor input, Tensor reference, Tensor? scale=None, "
      "Tensor? zero_point=None, *, float tolerance=5.0, bool debug_mode=False, "
      "int? axis=None) -> Tensor",
      TORCH_FN(numeric_verify), with_gradient(),
      {at::Tag::cudagraph_unsafe}); // It waits for the GPU in order to raise.
}

} // namespace qdq
