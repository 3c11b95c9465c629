#include "call.h"
#include "registration.h"

namespace qdq {
namespace {

at::Tensor requantize(
    const at::Tensor& input,
    const at::Tensor& scale,
    const OptionalTensor& zero_point,
    c10::ScalarType dtype,
    std::optional<int64_t> axis,
    std::optional<int64_t> quant_min,
    std::optional<int64_t> quant_max,
    std::string_view rounding_name) {
  using enum SumRounding;
  check_input(input, {c10::kInt, c10::kLong});
  check_dtype("dtype", dtype, kCodes);
  const CodeRange codes = codes_between(quant_min, quant_max, dtype);
  const SumRounding rounding = parse_choice<SumRounding>(
      "rounding", rounding_name,
      {{"DOUBLE", Double},
       {"SINGLE", Single},
       {"SHORT", Short},
       {"FLOAT64", Float64},
       {"FLOAT32", Float32},
       {"FLOAT32_OFFSET", Float32Offset}});
  const bool is_float32 = rounding == Float32 || rounding == Float32Offset;

  Call call(input, axis);
  const bool ratios_are_small = call.set_ratio(
      {"scale", scale}, is_float32 ? c10::kFloat : c10::kDouble,
      Requantization::kLargeRatio);
  call.set_zero_point(zero_point, codes, "dtype, quant_min and quant_max");
  at::Tensor output = call.new_output(dtype);
  const Requantization options{{}, codes, rounding, !ratios_are_small};
  if (is_float32 || rounding == Float64) {
    call.run(RequantizeInFloats{options});
  } else {
    call.run(RequantizeInIntegers{options});
  }
  return output;
}

} // namespace

TORCH_LIBRARY_FRAGMENT(torch_qdq, library) {
  // A schema has no name for int8; it is ScalarType 1.
  define_op(
      library,
      "requantize(Tensor input, Tensor scale, Tensor? zero_point=None, "
      "ScalarType dtype=1, *, int? axis=None, int? quant_min=None, "
      "int? quant_max=None, str rounding='DOUBLE') -> Tensor",
      TORCH_FN(requantize), without_gradient());
}

} // namespace qdq
