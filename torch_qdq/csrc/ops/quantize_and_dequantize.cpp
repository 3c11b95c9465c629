#include "call.h"
#include "registration.h"

namespace qdq {
namespace {

constexpr const char* kRangeGivenHint =
    ". With range_given=False the range is observed instead";

void set_num_bits(Call&, BitWidth& width, int64_t num_bits) {
  width.num_bits = num_bits;
  TORCH_CHECK_VALUE(
      width.is_valid(), "num_bits must be in 1..", width.most_bits(),
      " when signed_input is ", width.is_signed ? "True" : "False",
      ", but got ", num_bits);
}

void set_num_bits(Call& call, BitWidth& width, const at::Tensor& num_bits) {
  check_tensor("num_bits", num_bits);
  check_dtype("num_bits", num_bits.scalar_type(), kCodes, {c10::kLong});
  TORCH_CHECK_VALUE(
      num_bits.dim() == 0, "num_bits must be 0-d, but got shape ",
      num_bits.sizes());
  if (is_on_host(num_bits)) {
    set_num_bits(call, width, num_bits.item<int64_t>());
  } else {
    call.set_device_num_bits(num_bits);
  }
}

template <class Bits>
at::Tensor quantize_and_dequantize(
    const at::Tensor& input,
    const OptionalTensor& input_min,
    const OptionalTensor& input_max,
    bool signed_input,
    Bits num_bits,
    std::optional<bool> range_given,
    std::string_view round_mode,
    bool narrow_range,
    std::optional<int64_t> axis,
    std::optional<int64_t> block_size) {
  check_input(input, kFloats);
  const Rounding rounding =
      parse_choice("round_mode", round_mode, {kHalfToEven, kHalfUp});

  Call call(input, axis, block_size);
  BitWidth width{0, signed_input, narrow_range};
  set_num_bits(call, width, num_bits);
  at::Tensor output = call.new_output(input.scalar_type());
  if (range_given.value_or(is_given(input_min) || is_given(input_max))) {
    TORCH_CHECK_VALUE(
        is_given(input_min) && is_given(input_max),
        "a given range needs both input_min and input_max, but ",
        is_given(input_min) ? "input_max" : "input_min", " is None",
        kRangeGivenHint);
    call.set_range(
        {"input_min", *input_min}, {"input_max", *input_max},
        input.scalar_type(), kRangeGivenHint);
    call.run(QuantizeAndDequantize<Range::Given>{{}, width, rounding});
  } else {
    call.run(QuantizeAndDequantize<Range::Observed>{{}, width, rounding});
  }
  return output;
}

at::Tensor quantize_and_dequantize_backward(
    const at::Tensor& grad,
    const at::Tensor& input,
    const at::Tensor& input_min,
    const at::Tensor& input_max,
    std::optional<int64_t> axis,
    std::optional<int64_t> block_size) {
  check_input(input, kFloats);
  Call call(input, axis, block_size);
  call.set_other({"grad", grad}, kFloats);
  check_same_dtype({"grad", grad}, input);
  call.set_range(
      {"input_min", input_min}, {"input_max", input_max}, input.scalar_type());
  at::Tensor grad_input = call.new_output(input.scalar_type());
  call.run(QuantizeAndDequantizeBackward{});
  return grad_input;
}

// Checks a given range and derives its grid, for a kernel that Inductor writes.
std::vector<at::Tensor> range_grid(
    const at::Tensor& input_min,
    const at::Tensor& input_max,
    int64_t groups,
    bool signed_input,
    int64_t num_bits,
    bool narrow_range) {
  Call call(
      groups_only(groups, {{"input_min", input_min}, {"input_max", input_max}}),
      0);
  BitWidth width{0, signed_input, narrow_range};
  set_num_bits(call, width, num_bits);
  call.set_range(
      {"input_min", input_min}, {"input_max", input_max}, c10::kFloat);
  return call.derive(QuantizeAndDequantize<Range::Given>{{}, width, {}});
}

} // namespace

TORCH_LIBRARY_FRAGMENT(torch_qdq, library) {
  define_op(
      library,
      "quantize_and_dequantize(Tensor input, Tensor? input_min=None, "
      "Tensor? input_max=None, *, bool signed_input=True, int num_bits=8, "
      "bool? range_given=None, str round_mode='HALF_TO_EVEN', "
      "bool narrow_range=False, int? axis=None, int? block_size=None) "
      "-> Tensor",
      TORCH_FN(quantize_and_dequantize<int64_t>), with_gradient());
  define_op(
      library,
      "quantize_and_dequantize.tensor_bits(Tensor input, "
      "Tensor? input_min=None, Tensor? input_max=None, *, "
      "bool signed_input=True, Tensor num_bits, bool? range_given=None, "
      "str round_mode='HALF_TO_EVEN', bool narrow_range=False, "
      "int? axis=None, int? block_size=None) -> Tensor",
      TORCH_FN(quantize_and_dequantize<const at::Tensor&>), with_gradient());
  define_op(
      library,
      "_quantize_and_dequantize_backward(Tensor grad, Tensor input, "
      "Tensor input_min, Tensor input_max, int? axis, int? block_size) "
      "-> Tensor",
      TORCH_FN(quantize_and_dequantize_backward), with_gradient());
  define_op(
      library,
      "_range_grid(Tensor input_min, Tensor input_max, SymInt groups, "
      "bool signed_input, int num_bits, bool narrow_range) -> Tensor[]",
      TORCH_FN(range_grid), without_gradient());
}

} // namespace qdq
