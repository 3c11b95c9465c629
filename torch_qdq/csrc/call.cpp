#include "call.h"

#include <ATen/ops/empty.h>

namespace qdq {

void check_tensor(const char* name, const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(tensor.defined(), name, " must be a tensor, but got None");
  TORCH_CHECK_TYPE(
      !tensor.is_nested(), name,
      " must be a strided tensor, but got a nested one");
  TORCH_CHECK_TYPE(
      tensor.layout() == c10::kStrided, name,
      " must be a strided tensor, but got layout ", tensor.layout());
  check_device(name, tensor);
}

void check_parameter_device(NamedTensor parameter, const at::Tensor& input) {
  const auto& [name, tensor] = parameter;
  TORCH_CHECK_VALUE(
      tensor.is_cpu() || tensor.device() == input.device(), name,
      " must be on the CPU or on the input's device, ", input.device(),
      ", but is on ", tensor.device());
}

void check_same_dtype(NamedTensor other, const at::Tensor& input) {
  const auto& [name, tensor] = other;
  TORCH_CHECK_TYPE(
      tensor.scalar_type() == input.scalar_type(), name,
      " must have the input's dtype, ", dtype_name(input.scalar_type()),
      ", but got ", dtype_name(tensor.scalar_type()));
}

at::Tensor groups_only(
    int64_t groups, std::initializer_list<NamedTensor> parameters) {
  TORCH_CHECK_VALUE(groups >= 0, "groups must be 0 or more, but got ", groups);
  for (const auto& [name, tensor] : parameters) {
    if (tensor.defined()) {
      check_tensor(name, tensor);
      TORCH_CHECK_VALUE(
          tensor.dim() == 0 || tensor.sizes() == at::IntArrayRef(groups), name,
          " must be 0-d or have a value for each of ", groups,
          " groups, but got shape ", tensor.sizes());
    }
  }
  return at::empty({groups, 0}, at::device(c10::kCPU).dtype(c10::kFloat));
}

void check_input(
    const at::Tensor& input, DTypeList allowed, DTypeList also_allowed) {
  check_tensor("input", input);
  check_dtype("input", input.scalar_type(), allowed, also_allowed);
}

Call::Call(
    const at::Tensor& input,
    std::optional<int64_t> axis,
    std::optional<int64_t> block_size)
    : grouping_(input, axis, block_size) {
  operands_.input = grouping_.input().const_data_ptr();
  operands_.dtypes.input = kernel_dtype(input.scalar_type());
  operands_.first.constant = 1; // The default scale.
}

Call::Given Call::parameter(
    NamedTensor given, DTypeList allowed, DTypeList also_allowed) {
  const auto& [name, tensor] = given;
  check_tensor(name, tensor);
  check_parameter_device(given, grouping_.input());
  check_dtype(name, tensor.scalar_type(), allowed, also_allowed);
  grouping_.check_parameter_shape(name, tensor);

  const bool per_group = tensor.numel() != 1;
  at::Tensor ordered = per_group ? grouping_.in_group_order(tensor) : tensor;
  const Parameter values{
      ordered.const_data_ptr(), kernel_dtype(tensor.scalar_type()), per_group};
  if (!per_group && is_on_host(tensor)) {
    Parameter shared;
    cpu::read_parameter(values, 0, 1, &shared.constant);
    return {{name, shared}, {}};
  }
  return {{name, values, tensor.sizes()}, std::move(ordered)};
}

Parameter Call::for_kernel(const Given& given, Rule rule) {
  Parameter values = given.values;
  if (given.is_checked_by_kernel()) {
    operands_.rule = rule;
  }
  if (given.tensor.defined()) {
    kept_alive_.push_back(moved_to(grouping_.input().device(), given.tensor));
    values.data = kept_alive_.back().const_data_ptr();
  }
  return values;
}

void Call::set_range(
    NamedTensor lo, NamedTensor hi, c10::ScalarType floats, const char* hint) {
  const Given lows = parameter(lo, kFloats, kIntegers);
  const Given highs = parameter(hi, kFloats, kIntegers);
  // A host bound whose partner is on a GPU is checked against itself.
  if (!lows.is_checked_by_kernel() || !highs.is_checked_by_kernel()) {
    check_range(
        lows.is_checked_by_kernel() ? highs : lows,
        highs.is_checked_by_kernel() ? lows : highs, kernel_dtype(floats),
        hint);
  }
  operands_.first = for_kernel(lows, Rule::Range);
  operands_.second = for_kernel(highs, Rule::Range);
}

void Call::set_scale(const OptionalTensor& scale, c10::ScalarType floats) {
  if (!scale) {
    return;
  }
  const Given scales = parameter({"scale", *scale}, kFloats, kIntegers);
  if (!scales.is_checked_by_kernel()) {
    check_scale(scales, kernel_dtype(floats));
  }
  operands_.first = for_kernel(scales, Rule::Affine);
}

void Call::set_signed_scale(const at::Tensor& scale, c10::ScalarType floats) {
  const Given scales = parameter({"scale", scale}, kFloats, kIntegers);
  if (!scales.is_checked_by_kernel()) {
    check_finite(scales, kernel_dtype(floats));
  }
  operands_.first = for_kernel(scales, Rule::Affine);
}

bool Call::set_ratio(NamedTensor ratio, c10::ScalarType floats, double bound) {
  const Given ratios = parameter(ratio, kFloats, kIntegers);
  if (!ratios.is_checked_by_kernel()) {
    check_ratio(ratios, kernel_dtype(floats));
  }
  operands_.first = for_kernel(ratios, Rule::Affine);
  return !ratios.is_checked_by_kernel() && are_all_below(ratios, bound);
}

void Call::set_zero_point(
    const OptionalTensor& zero_point, CodeRange codes, const char* set_by) {
  const Given zero_points = is_given(zero_point)
      ? parameter({"zero_point", *zero_point}, kIntegers, {})
      : Given{{"zero_point", {}}, {}};
  if (!zero_points.is_checked_by_kernel()) {
    check_zero_point(zero_points, codes, set_by);
  }
  operands_.second = for_kernel(zero_points, Rule::Affine);
  operands_.zero_points = codes;
}

void Call::set_gain(NamedTensor gain) {
  const Given gains = parameter(gain, kFloats, kIntegers);
  if (!gains.is_checked_by_kernel()) {
    check_scale(gains, DType::Float32);
  }
  operands_.gain = for_kernel(gains, Rule::None);
}

void Call::set_fit(
    const OptionalTensor& gain, const OptionalTensor& min_scale) {
  if (is_given(gain)) {
    set_gain({"gain", *gain});
  }
  if (is_given(min_scale)) {
    operands_.min_scale = for_kernel(
        parameter({"min_scale", *min_scale}, kFloats, kIntegers), Rule::None);
  }
}

void Call::set_tensor_scale(const OptionalTensor& tensor_scale) {
  if (!is_given(tensor_scale)) {
    return;
  }
  const at::Tensor& value = *tensor_scale;
  check_tensor("tensor_scale", value);
  TORCH_CHECK_VALUE(
      value.dim() <= 1 && value.numel() == 1,
      "tensor_scale must be a single value, but got shape ", value.sizes());
  set_gain({"tensor_scale", value.dim() == 0 ? value : value.squeeze()});
}

void Call::set_device_num_bits(const at::Tensor& num_bits) {
  operands_.num_bits = parameter({"num_bits", num_bits}, kIntegers, {}).values;
}

void Call::set_other(NamedTensor other, DTypeList allowed) {
  const auto& [name, tensor] = other;
  const at::Tensor& input = grouping_.input();
  check_tensor(name, tensor);
  check_dtype(name, tensor.scalar_type(), allowed);
  TORCH_CHECK_VALUE(
      tensor.sizes() == input.sizes(), name, " must have the input's shape ",
      input.sizes(), ", but got ", tensor.sizes());
  TORCH_CHECK_VALUE(
      tensor.device() == input.device(), name,
      " must be on the input's device, ", input.device(), ", but is on ",
      tensor.device());
  const at::Tensor& aligned = kept_alive_.emplace_back(
      have_same_memory_order(input, tensor)
          ? tensor
          : empty_as(input, tensor.scalar_type()).copy_(tensor));
  operands_.other = aligned.const_data_ptr();
  operands_.dtypes.other = kernel_dtype(tensor.scalar_type());
}

void Call::set_factors(
    const OptionalTensor& rows, const OptionalTensor& columns) {
  if (!is_given(rows) && !is_given(columns)) {
    return;
  }
  const at::Tensor& input = grouping_.input();
  TORCH_CHECK_VALUE(
      input.dim() > 0 && input.numel() > 0 && input.is_contiguous(),
      "input must be contiguous and have rows, if it is to take factors");
  const auto values = [&](NamedTensor given, int64_t count) {
    const auto& [name, tensor] = given;
    check_tensor(name, tensor);
    check_parameter_device(given, input);
    check_dtype(name, tensor.scalar_type(), {c10::kFloat});
    TORCH_CHECK_VALUE(
        tensor.sizes() == at::IntArrayRef(count), name, " must have shape [",
        count, "] for an input of shape ", input.sizes(), ", but got ",
        tensor.sizes());
    kept_alive_.push_back(moved_to(input.device(), tensor.contiguous()));
    return kept_alive_.back().const_data_ptr<float>();
  };
  const int64_t width = input.numel() / input.size(0);
  operands_.factors = {
      is_given(rows) ? values({"row_factors", *rows}, input.size(0)) : nullptr,
      values(
          {"column_factors",
           is_given(columns) ? *columns : input.new_ones({width}, c10::kFloat)},
          width),
      width};
}

at::Tensor Call::new_output(c10::ScalarType dtype, bool may_fail_later) {
  at::Tensor output =
      (may_fail_later ? empty_as : output_for)(grouping_.input(), dtype);
  operands_.output = output.mutable_data_ptr();
  operands_.dtypes.output = kernel_dtype(dtype);
  return output;
}

at::Tensor Call::new_per_group(c10::ScalarType dtype) const {
  return at::empty(grouping_.shape(), grouping_.input().options().dtype(dtype));
}

std::pair<at::Tensor, at::Tensor> Call::new_ranges() {
  const at::Tensor lows = new_per_group(c10::kFloat);
  const at::Tensor highs = new_per_group(c10::kFloat);
  operands_.lows = lows.mutable_data_ptr<float>();
  operands_.highs = highs.mutable_data_ptr<float>();
  return {lows, highs};
}

void Call::run(const Op& op) {
  const bool needs_groups = std::visit(
      []<class F>(const F&) { return F::kObservesRange || F::kReportsRange; },
      op);
  operands_.layout = needs_groups || groups_differ()
      ? grouping_.layout()
      : Layout::per_tensor(grouping_.input().numel());
  launch(grouping_.input().device(), op, operands_);
}

at::Tensor Call::run_and_sum(const Op& op) {
  const auto options = grouping_.input().options().dtype(c10::kDouble);
  const at::Tensor sums = at::empty(
      groups_differ() ? grouping_.shape() : at::IntArrayRef{}, options);
  if (sums.numel() > 0) {
    operands_.sums = sums.mutable_data_ptr<double>();
    run(op);
  }
  return groups_differ() ? grouping_.from_group_order(sums) : sums;
}

std::pair<at::Tensor, at::Tensor> Call::run_and_fit(const Op& op) {
  const at::Tensor scales = new_per_group(c10::kFloat);
  const at::Tensor zero_points = new_per_group(c10::kInt);
  if (scales.numel() > 0) {
    operands_.fitted_scales = scales.mutable_data_ptr<float>();
    operands_.fitted_zero_points = zero_points.mutable_data_ptr<int32_t>();
    run(op);
  }
  return {
      grouping_.from_group_order(scales).contiguous(),
      grouping_.from_group_order(zero_points).contiguous()};
}

at::Tensor gradient_of(const at::Tensor& parameter, const at::Tensor& sums) {
  at::Tensor gradient = at::empty(parameter.sizes(), parameter.options());
  return gradient.copy_(sums.numel() == gradient.numel() ? sums : sums.sum());
}

} // namespace qdq
