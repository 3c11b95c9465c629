#include "call.h"
#include "registration.h"

namespace qdq {
namespace {

SmallFloat float_format(std::string_view format) {
  return parse_choice<SmallFloat>(
      "format", format,
      {{"e4m3", kE4M3},
       {"e5m2", kE5M2},
       {"e2m3", kE2M3},
       {"e3m2", kE3M2},
       {"e2m1", kE2M1}});
}

struct Microscaled {
  SmallFloat elements;
  int64_t block_size;
  std::optional<SmallFloat> scales = {}; // Without it, powers of two.
};

Microscaled microscaled_format(std::string_view format) {
  return parse_choice<Microscaled>(
      "format", format,
      {{"mxfp8_e4m3", {kE4M3, 32}},
       {"mxfp8_e5m2", {kE5M2, 32}},
       {"mxfp6_e2m3", {kE2M3, 32}},
       {"mxfp6_e3m2", {kE3M2, 32}},
       {"mxfp4", {kE2M1, 32}},
       {"nvfp4", {kE2M1, 16, kE4M3}}});
}

at::Tensor fake_quantize_float(
    const at::Tensor& input,
    const OptionalTensor& scale,
    std::string_view format,
    std::optional<int64_t> axis,
    std::optional<int64_t> block_size) {
  check_input(input, kFloats);
  const SmallFloat elements = float_format(format);

  Call call(input, axis, block_size);
  at::Tensor output = call.new_output(input.scalar_type());
  if (is_given(scale)) {
    call.set_scale(scale, c10::kFloat);
    call.run(FakeQuantizeFloat<Range::Given>{{}, elements});
  } else {
    call.run(FakeQuantizeFloat<Range::Observed>{{}, elements});
  }
  return output;
}

at::Tensor fake_quantize_float_backward(
    const at::Tensor& grad,
    const at::Tensor& input,
    const at::Tensor& scale,
    std::string_view format,
    std::optional<int64_t> axis,
    std::optional<int64_t> block_size) {
  check_input(input, kFloats);
  const SmallFloat elements = float_format(format);

  Call call(input, axis, block_size);
  call.set_other({"grad", grad}, kFloats);
  check_same_dtype({"grad", grad}, input);
  call.set_scale(scale, c10::kFloat);
  at::Tensor grad_input = call.new_output(input.scalar_type());
  call.run(FakeQuantizeFloatBackward{{}, elements.top});
  return grad_input;
}

// As in torch, a 0-d tensor has the axes 0 and -1. It is a block of one.
Call call_in_blocks(const at::Tensor& input, int64_t axis, int64_t block_size) {
  if (input.dim() > 0) {
    return Call(input, axis, block_size);
  }
  TORCH_CHECK_VALUE(
      axis == 0 || axis == -1, "axis must be 0 or -1 for a 0-d input, but got ",
      axis);
  return Call(input, std::nullopt);
}

at::Tensor fake_quantize_microscaled(
    const at::Tensor& input,
    const OptionalTensor& tensor_scale,
    std::string_view format,
    int64_t axis,
    std::string_view scale_rounding) {
  check_input(input, kFloats);
  const auto [elements, block_size, scales] = microscaled_format(format);
  const BlockScale power = parse_choice<BlockScale>(
      "scale_rounding", scale_rounding,
      {{"FLOOR", BlockScale::PowerBelow}, {"RCEIL", BlockScale::PowerAbove}});
  TORCH_CHECK_VALUE(
      !scales || power == BlockScale::PowerBelow,
      "scale_rounding must be left at 'FLOOR' for format '", format,
      "', whose scales are not powers of two, but got '", scale_rounding, "'");
  TORCH_CHECK_VALUE(
      scales || !is_given(tensor_scale),
      "tensor_scale must be None for format '", format,
      "', as only 'nvfp4' has one");

  Call call = call_in_blocks(input, axis, block_size);
  call.set_tensor_scale(tensor_scale);
  at::Tensor output = call.new_output(input.scalar_type());
  call.run(
      scales
          ? FakeQuantizeMicroscaled{{}, elements, BlockScale::SmallFloat, *scales}
          : FakeQuantizeMicroscaled{{}, elements, power, {}});
  return output;
}

} // namespace

TORCH_LIBRARY_FRAGMENT(torch_qdq, library) {
  define_op(
      library,
      "fake_quantize_float(Tensor input, Tensor? scale=None, *, "
      "str format='e4m3', int? axis=None, int? block_size=None) -> Tensor",
      TORCH_FN(fake_quantize_float), with_gradient());
  define_op(
      library,
      "_fake_quantize_float_backward(Tensor grad, Tensor input, Tensor scale, "
      "str format, int? axis, int? block_size) -> Tensor",
      TORCH_FN(fake_quantize_float_backward), with_gradient());
  define_op(
      library,
      "fake_quantize_microscaled(Tensor input, Tensor? tensor_scale=None, *, "
      "str format='mxfp4', int axis=-1, str scale_rounding='FLOOR') -> Tensor",
      TORCH_FN(fake_quantize_microscaled), with_gradient());
}

} // namespace qdq
