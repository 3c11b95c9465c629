#include "ops/affine.h"

#include "registration.h"

namespace qdq {

AffineGrid affine_grid(
    c10::ScalarType code_dtype,
    std::optional<int64_t> quant_min,
    std::optional<int64_t> quant_max,
    std::string_view round_mode,
    bool reciprocal) {
  const CodeRange codes = codes_between(quant_min, quant_max, code_dtype);
  const Rounding rounding = parse_choice(
      "round_mode", round_mode, {kHalfToEven, kHalfAwayFromZero, kHalfUp});
  return {{}, codes, rounding, reciprocal};
}

FakeQuantizeDynamic fitted_to(const AffineGrid& grid, bool symmetric) {
  const auto [quant_min, quant_max] = grid.codes;
  TORCH_CHECK_VALUE(
      -32768 <= quant_min && quant_min < quant_max && quant_max <= 65535,
      "quant_min and quant_max must differ and be within -32768..65535, but "
      "got ",
      quant_min, " and ", quant_max);
  TORCH_CHECK_VALUE(
      !symmetric || (quant_min <= 0 && 0 <= quant_max),
      "quant_min and quant_max must take in 0 if symmetric is True, but got ",
      quant_min, " and ", quant_max);
  return {{}, symmetric, {grid}};
}

namespace {

constexpr const char* kQuantLimits = "quant_min and quant_max";
constexpr const char* kInputDType = "the input's dtype";

at::Tensor quantize_affine(
    const at::Tensor& input,
    const at::Tensor& scale,
    const OptionalTensor& zero_point,
    c10::ScalarType dtype,
    std::optional<int64_t> axis,
    std::optional<int64_t> block_size,
    std::optional<int64_t> quant_min,
    std::optional<int64_t> quant_max,
    std::string_view round_mode,
    bool reciprocal) {
  check_input(input, kFloats);
  check_dtype("dtype", dtype, kCodes);
  const AffineGrid grid =
      affine_grid(dtype, quant_min, quant_max, round_mode, reciprocal);

  Call call(input, axis, block_size);
  call.set_scale(scale, input.scalar_type());
  call.set_zero_point(zero_point, grid.codes, "dtype, quant_min and quant_max");
  at::Tensor codes = call.new_output(dtype);
  call.run(QuantizeAffine{grid});
  return codes;
}

at::Tensor dequantize_affine(
    const at::Tensor& input,
    const at::Tensor& scale,
    const OptionalTensor& zero_point,
    std::optional<int64_t> axis,
    std::optional<int64_t> block_size,
    c10::ScalarType dtype) {
  check_input(input, kCodes, {c10::kHalf});
  check_dtype("dtype", dtype, kFloats);

  Call call(input, axis, block_size);
  // float16 is only converted. LiteRT gives such a tensor a scale of 0.
  if (input.scalar_type() != c10::kHalf) {
    call.set_scale(scale, dtype);
    call.set_zero_point(zero_point, codes_of(input.scalar_type()), kInputDType);
  }
  at::Tensor output = call.new_output(dtype);
  call.run(DequantizeAffine{});
  return output;
}

at::Tensor dequantize_affine_backward(
    const at::Tensor& grad,
    const at::Tensor& input,
    const at::Tensor& scale,
    const OptionalTensor& zero_point,
    std::optional<int64_t> axis,
    std::optional<int64_t> block_size) {
  check_input(input, kCodes);
  Call call(input, axis, block_size);
  call.set_other({"grad", grad}, kFloats);
  call.set_scale(scale, grad.scalar_type());
  call.set_zero_point(zero_point, codes_of(input.scalar_type()), kInputDType);
  return gradient_of(scale, call.run_and_sum(DequantizeAffineBackward{}));
}

at::Tensor fake_quantize_affine(
    const at::Tensor& input,
    const at::Tensor& scale,
    const OptionalTensor& zero_point,
    int64_t quant_min,
    int64_t quant_max,
    std::optional<int64_t> axis,
    std::optional<int64_t> block_size,
    std::string_view round_mode,
    bool reciprocal) {
  check_input(input, kFloats);
  const AffineGrid grid =
      affine_grid(c10::kInt, quant_min, quant_max, round_mode, reciprocal);

  Call call(input, axis, block_size);
  call.set_scale(scale, input.scalar_type());
  call.set_zero_point(zero_point, grid.codes, kQuantLimits);
  at::Tensor output = call.new_output(input.scalar_type());
  call.run(FakeQuantizeAffine{grid});
  return output;
}

// grad_scale is empty unless scale_needs_grad.
std::tuple<at::Tensor, at::Tensor> fake_quantize_affine_backward(
    const at::Tensor& grad,
    const at::Tensor& input,
    const at::Tensor& scale,
    const OptionalTensor& zero_point,
    int64_t quant_min,
    int64_t quant_max,
    std::optional<int64_t> axis,
    std::optional<int64_t> block_size,
    std::string_view round_mode,
    bool reciprocal,
    bool scale_needs_grad) {
  check_input(input, kFloats);
  const AffineGrid grid =
      affine_grid(c10::kInt, quant_min, quant_max, round_mode, reciprocal);

  Call call(input, axis, block_size);
  call.set_other({"grad", grad}, kFloats);
  check_same_dtype({"grad", grad}, input);
  call.set_scale(scale, input.scalar_type());
  call.set_zero_point(zero_point, grid.codes, kQuantLimits);
  at::Tensor grad_input = call.new_output(input.scalar_type());
  if (!scale_needs_grad) {
    call.run(FakeQuantizeAffineBackward<Gradients::Input>{grid});
    return {grad_input, scale.new_empty({0})};
  }
  const at::Tensor sums = call.run_and_sum(
      FakeQuantizeAffineBackward<Gradients::InputAndScale>{grid});
  return {grad_input, gradient_of(scale, sums)};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> fake_quantize_dynamic(
    const at::Tensor& input,
    const OptionalTensor& gain,
    const OptionalTensor& min_scale,
    int64_t quant_min,
    int64_t quant_max,
    std::optional<int64_t> axis,
    std::optional<int64_t> block_size,
    std::string_view round_mode,
    bool reciprocal,
    bool symmetric) {
  check_input(input, kFloats);
  const AffineGrid grid =
      affine_grid(c10::kInt, quant_min, quant_max, round_mode, reciprocal);
  const FakeQuantizeDynamic formula = fitted_to(grid, symmetric);

  Call call(input, axis, block_size);
  call.set_fit(gain, min_scale);
  at::Tensor output = call.new_output(input.scalar_type());
  auto [scale, zero_point] = call.run_and_fit(formula);
  return {output, scale, zero_point};
}

// fake_quantize_dynamic of a weight times its factors, with each code moved by
// its offset. Returns the output and the scale.
std::tuple<at::Tensor, at::Tensor> fake_quantize_refined(
    const at::Tensor& input,
    const OptionalTensor& offsets,
    const OptionalTensor& row_factors,
    const OptionalTensor& column_factors,
    const OptionalTensor& gain,
    const OptionalTensor& min_scale,
    int64_t quant_min,
    int64_t quant_max,
    std::optional<int64_t> axis,
    std::optional<int64_t> block_size,
    std::string_view round_mode,
    bool reciprocal,
    bool symmetric) {
  check_input(input, kFloats);
  const AffineGrid grid =
      affine_grid(c10::kInt, quant_min, quant_max, round_mode, reciprocal);
  const FakeQuantizeRefined formula{fitted_to(grid, symmetric)};

  Call call(input, axis, block_size);
  if (is_given(offsets)) {
    call.set_other({"offsets", *offsets}, {c10::kChar});
  }
  call.set_factors(row_factors, column_factors);
  call.set_fit(gain, min_scale);
  at::Tensor output = call.new_output(input.scalar_type());
  return {output, call.run_and_fit(formula).first};
}

// Checks parameters and derives their grid, for a kernel that Inductor writes.
std::vector<at::Tensor> derive_affine_grid(
    const at::Tensor& scale,
    const OptionalTensor& zero_point,
    int64_t groups,
    int64_t quant_min,
    int64_t quant_max) {
  const AffineGrid grid = affine_grid(
      c10::kInt, quant_min, quant_max, kHalfToEven.name, /*reciprocal=*/true);
  Call call(
      groups_only(
          groups,
          {{"scale", scale},
           {"zero_point", zero_point.value_or(at::Tensor())}}),
      0);
  call.set_scale(scale, c10::kFloat);
  call.set_zero_point(zero_point, grid.codes, kQuantLimits);
  return call.derive(grid);
}

} // namespace

TORCH_LIBRARY_FRAGMENT(torch_qdq, library) {
  // A schema has no name for int8; it is ScalarType 1.
  static_assert(static_cast<int>(c10::kChar) == 1);
  define_op(
      library,
      "quantize_affine(Tensor input, Tensor scale, Tensor? zero_point=None, "
      "ScalarType dtype=1, *, int? axis=None, int? block_size=None, "
      "int? quant_min=None, int? quant_max=None, "
      "str round_mode='HALF_TO_EVEN', bool reciprocal=False) -> Tensor",
      TORCH_FN(quantize_affine), without_gradient());
  define_op(
      library,
      "dequantize_affine(Tensor input, Tensor scale, Tensor? zero_point=None, "
      "*, int? axis=None, int? block_size=None, ScalarType dtype=float) "
      "-> Tensor",
      TORCH_FN(dequantize_affine), with_gradient());
  define_op(
      library,
      "_dequantize_affine_backward(Tensor grad, Tensor input, Tensor scale, "
      "Tensor? zero_point, int? axis, int? block_size) -> Tensor",
      TORCH_FN(dequantize_affine_backward), with_gradient());
  define_op(
      library,
      "fake_quantize_affine(Tensor input, Tensor scale, "
      "Tensor? zero_point=None, *, int quant_min=-128, int quant_max=127, "
      "int? axis=None, int? block_size=None, str round_mode='HALF_TO_EVEN', "
      "bool reciprocal=False) -> Tensor",
      TORCH_FN(fake_quantize_affine), with_gradient());
  define_op(
      library,
      "_fake_quantize_affine_backward(Tensor grad, Tensor input, Tensor scale, "
      "Tensor? zero_point, int quant_min, int quant_max, int? axis, "
      "int? block_size, str round_mode, bool reciprocal, "
      "bool scale_needs_grad) -> (Tensor grad_input, Tensor grad_scale)",
      TORCH_FN(fake_quantize_affine_backward), with_gradient());
  define_op(
      library,
      "fake_quantize_dynamic(Tensor input, Tensor? gain=None, "
      "Tensor? min_scale=None, *, int quant_min=-128, int quant_max=127, "
      "int? axis=None, int? block_size=None, str round_mode='HALF_TO_EVEN', "
      "bool reciprocal=False, bool symmetric=False) "
      "-> (Tensor output, Tensor scale, Tensor zero_point)",
      TORCH_FN(fake_quantize_dynamic), with_gradient());
  define_op(
      library,
      "_fake_quantize_refined(Tensor input, Tensor? offsets, "
      "Tensor? row_factors, Tensor? column_factors, Tensor? gain, "
      "Tensor? min_scale, int quant_min, int quant_max, int? axis, "
      "int? block_size, str round_mode, bool reciprocal, bool symmetric) "
      "-> (Tensor output, Tensor scale)",
      TORCH_FN(fake_quantize_refined), without_gradient());
  define_op(
      library,
      "_affine_grid(Tensor scale, Tensor? zero_point, SymInt groups, "
      "int quant_min, int quant_max) -> Tensor[]",
      TORCH_FN(derive_affine_grid), without_gradient());
}

} // namespace qdq
