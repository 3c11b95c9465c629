// One call of an op, from tensors to a kernel: checks parameters, allocates
// outputs and launches on the input's device.
#pragma once

#include <ATen/core/Tensor.h>

#include "checks.h"
#include "core/ops.h"
#include "cpu/parameters.h"
#include "device.h"
#include "grouping.h"
#include "outputs.h"
#include "value_checks.h"

namespace qdq {

using OptionalTensor = std::optional<at::Tensor>;

inline bool is_given(const OptionalTensor& tensor) {
  return tensor && tensor->defined();
}

struct NamedTensor {
  const char* name;
  const at::Tensor& tensor;
};

// Checks that kernels can take the tensor's layout and device.
void check_tensor(const char* name, const at::Tensor& tensor);

// Parameters may be on the CPU or on the input's device.
void check_parameter_device(NamedTensor parameter, const at::Tensor& input);

void check_same_dtype(NamedTensor other, const at::Tensor& input);

// A CPU tensor with no elements, and that many groups along axis 0. Checks
// that those of the parameters that are defined fit the groups.
at::Tensor groups_only(
    int64_t groups, std::initializer_list<NamedTensor> parameters);

void check_input(
    const at::Tensor& input, DTypeList allowed, DTypeList also_allowed = {});

class Call {
 public:
  // The input has passed check_input.
  Call(
      const at::Tensor& input,
      std::optional<int64_t> axis,
      std::optional<int64_t> block_size = std::nullopt);

  // Arithmetic is in float64 if `floats` is float64, and else in float32.
  void set_range(
      NamedTensor lo,
      NamedTensor hi,
      c10::ScalarType floats,
      const char* hint = "");
  void set_scale(const OptionalTensor& scale, c10::ScalarType floats);
  void set_signed_scale(const at::Tensor& scale, c10::ScalarType floats);
  // Returns whether every ratio is known to be below `bound`.
  bool set_ratio(NamedTensor ratio, c10::ScalarType floats, double bound);
  // `set_by` names the arguments that the codes come from.
  void set_zero_point(
      const OptionalTensor& zero_point, CodeRange codes, const char* set_by);

  void set_fit(const OptionalTensor& gain, const OptionalTensor& min_scale);
  // A gain that all groups share.
  void set_tensor_scale(const OptionalTensor& tensor_scale);

  void set_device_num_bits(const at::Tensor& num_bits);

  // A second operand with the input's shape.
  void set_other(NamedTensor other, DTypeList allowed);

  // For a contiguous input, with a value for each index of its first axis, and
  // for each element at one such index. Either may be absent.
  void set_factors(const OptionalTensor& rows, const OptionalTensor& columns);

  // May be the caller's `out`, unless the op can still fail after it has run.
  at::Tensor new_output(c10::ScalarType dtype, bool may_fail_later = false);
  std::pair<at::Tensor, at::Tensor> new_ranges();

  void run(const Op& op);

  // Each field of the formula's Groups in float32, shaped as the groups are.
  // Only for a CPU input, whose elements are not read.
  template <class F>
  std::vector<at::Tensor> derive(const F& formula) const {
    constexpr size_t kFields =
        sizeof(typename F::template Group<float>) / sizeof(float);
    std::vector<at::Tensor> fields(kFields);
    std::array<float*, kFields> outputs;
    for (size_t field = 0; field < kFields; ++field) {
      fields[field] =
          grouping_.input().new_empty(grouping_.shape(), c10::kFloat);
      outputs[field] = static_cast<float*>(fields[field].mutable_data_ptr());
    }
    for (int64_t index = 0, count = fields[0].numel(); index < count; ++index) {
      float first, second;
      cpu::read_parameter(operands_.first, index, 1, &first);
      cpu::read_parameter(operands_.second, index, 1, &second);
      const auto values = reinterpret<std::array<float, kFields>>(
          formula.template derive<float>(first, second));
      for (size_t field = 0; field < kFields; ++field) {
        outputs[field][index] = values[field];
      }
    }
    return fields;
  }

  // Returns float64 sums: one per group, or a 0-d total if the parameters make
  // no difference between groups.
  at::Tensor run_and_sum(const Op& op);

  // Returns the scale and the zero point that the formula fits to each group.
  std::pair<at::Tensor, at::Tensor> run_and_fit(const Op& op);

 private:
  // A parameter where the caller put it, with its values in group order.
  struct Given : NamedParameter {
    at::Tensor tensor; // Undefined for a constant.

    bool is_checked_by_kernel() const {
      return tensor.defined() && !is_on_host(tensor);
    }
  };

  Given parameter(NamedTensor given, DTypeList allowed, DTypeList also_allowed);
  Parameter for_kernel(const Given& given, Rule rule);
  void set_gain(NamedTensor gain);

  at::Tensor new_per_group(c10::ScalarType dtype) const;

  bool groups_differ() const {
    return operands_.first.per_group || operands_.second.per_group;
  }

  Grouping grouping_;
  Operands operands_;
  c10::SmallVector<at::Tensor, 3> kept_alive_;
};

// Reduces the result of run_and_sum to the gradient of a parameter.
at::Tensor gradient_of(const at::Tensor& parameter, const at::Tensor& sums);

} // namespace qdq
