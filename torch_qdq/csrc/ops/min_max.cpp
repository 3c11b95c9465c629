#include "call.h"
#include "registration.h"

namespace qdq {
namespace {

MinMaxGrid min_max_grid(
    c10::ScalarType code_dtype,
    std::string_view mode,
    std::optional<bool> narrow_range) {
  MinMaxGrid grid;
  grid.codes = codes_of(code_dtype);
  grid.mode = parse_choice<Mode>(
      "mode", mode,
      {{"MIN_COMBINED", Mode::MinCombined},
       {"MIN_FIRST", Mode::MinFirst},
       {"SCALED", Mode::Scaled}});
  grid.span = Span::Symmetric;
  if (narrow_range) {
    grid.span = *narrow_range ? Span::Narrow : Span::Full;
  }
  return grid;
}

at::Tensor dequantize(
    const at::Tensor& input,
    const at::Tensor& min_range,
    const at::Tensor& max_range,
    std::string_view mode,
    std::optional<bool> narrow_range,
    std::optional<int64_t> axis,
    c10::ScalarType dtype) {
  check_input(input, kCodes);
  check_dtype("dtype", dtype, kFloats);
  const Dequantize formula{
      {}, min_max_grid(input.scalar_type(), mode, narrow_range)};

  Call call(input, axis);
  call.set_range(
      {"min_range", min_range}, {"max_range", max_range}, c10::kFloat);
  at::Tensor output = call.new_output(dtype);
  call.run(formula);
  return output;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> quantize(
    const at::Tensor& input,
    const at::Tensor& min_range,
    const at::Tensor& max_range,
    c10::ScalarType dtype,
    std::string_view mode,
    std::string_view round_mode,
    std::optional<bool> narrow_range,
    std::optional<int64_t> axis,
    double ensure_minimum_range) {
  check_input(input, kFloats);
  check_dtype("dtype", dtype, kCodes);
  const Quantize formula{
      {},
      min_max_grid(dtype, mode, narrow_range),
      parse_choice("round_mode", round_mode, {kHalfAwayFromZero, kHalfToEven}),
      static_cast<float>(ensure_minimum_range)};
  TORCH_CHECK_VALUE(
      formula.grid.mode == Mode::Scaled ||
          formula.rounding == Rounding::HalfAwayFromZero,
      "round_mode must be 'HALF_AWAY_FROM_ZERO' for mode '", mode,
      "', but got '", round_mode, "'");
  TORCH_CHECK_VALUE(
      ensure_minimum_range >= 0 && is_finite(formula.minimum_range),
      "ensure_minimum_range must be finite and not negative, but got ",
      to_text(ensure_minimum_range));

  Call call(input, axis);
  call.set_range(
      {"min_range", min_range}, {"max_range", max_range}, c10::kFloat);
  at::Tensor codes = call.new_output(dtype);
  auto [output_min, output_max] = call.new_ranges();
  call.run(formula);
  return {codes, output_min, output_max};
}

} // namespace

TORCH_LIBRARY_FRAGMENT(torch_qdq, library) {
  define_op(
      library,
      "dequantize(Tensor input, Tensor min_range, Tensor max_range, *, "
      "str mode='MIN_COMBINED', bool? narrow_range=None, int? axis=None, "
      "ScalarType dtype=float) -> Tensor",
      TORCH_FN(dequantize), with_gradient());
  define_op(
      library,
      "quantize(Tensor input, Tensor min_range, Tensor max_range, "
      "ScalarType dtype, *, str mode='MIN_COMBINED', "
      "str round_mode='HALF_AWAY_FROM_ZERO', bool? narrow_range=None, "
      "int? axis=None, float ensure_minimum_range=0.01) "
      "-> (Tensor codes, Tensor output_min, Tensor output_max)",
      TORCH_FN(quantize), with_gradient());
}

} // namespace qdq
