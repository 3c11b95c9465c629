#include "value_checks.h"

#include <c10/util/accumulate.h>

#include <array>
#include <optional>

#include "checks.h"
#include "core/rules.h"
#include "cpu/parameters.h"

namespace qdq {
namespace {

// Values that are not stored as T are converted into `room`.
template <class T>
const T* values_of(
    const Parameter& parameter, int64_t first_group, int64_t count, T* room) {
  constexpr DType kDType = kIsSingle<T> ? DType::Float32 : DType::Float64;
  if (parameter.data && parameter.dtype == kDType) {
    return static_cast<const T*>(parameter.data) + first_group;
  }
  cpu::read_parameter(parameter, first_group, count, room);
  return room;
}

// The values of the first group for which is_valid does not hold.
template <class T, class Rule>
std::optional<std::array<T, 2>> first_invalid(
    const NamedParameter& first, const NamedParameter& second, Rule is_valid) {
  constexpr int64_t kBatch = 512;
  const int64_t groups = c10::multiply_integers(
      first.values.per_group ? first.shape : second.shape);
  T room[2][kBatch];
  for (int64_t group = 0; group < groups; group += kBatch) {
    const int64_t count = std::min(kBatch, groups - group);
    const T* a = values_of(first.values, group, count, room[0]);
    const T* b = values_of(second.values, group, count, room[1]);
    int any_invalid = 0; // With no early exit, the loop vectorises.
    for (int64_t i = 0; i < count; ++i) {
      any_invalid |= !is_valid(a[i], b[i]);
    }
    for (int64_t i = 0; any_invalid && i < count; ++i) {
      if (!is_valid(a[i], b[i])) {
        return std::array{a[i], b[i]};
      }
    }
  }
  return std::nullopt;
}

template <class T>
const char* type_name() {
  return kIsSingle<T> ? "float32" : "float64";
}

template <class T>
void check_range_as(
    const NamedParameter& lo, const NamedParameter& hi, const char* hint) {
  const auto invalid = first_invalid<T>(
      lo, hi, [](T low, T high) { return is_valid_range(low, high); });
  if (!invalid) {
    return;
  }
  const auto [low, high] = *invalid;
  for (const auto& [name, bound] : {std::pair{lo.name, low}, {hi.name, high}}) {
    TORCH_CHECK_VALUE(
        is_finite(bound), "Invalid range: ", name, " must be finite in ",
        type_name<T>(), ", but got ", to_text(bound), hint);
  }
  TORCH_CHECK_VALUE(
      false, "Invalid range: ", lo.name, " ", to_text(low), " > ", hi.name, " ",
      to_text(high), hint);
}

template <class T>
void check_scale_as(const NamedParameter& scale) {
  const auto invalid = first_invalid<T>(
      scale, {}, [](T value, T) { return is_valid_scale(value); });
  TORCH_CHECK_VALUE(
      !invalid, scale.name, " must be positive and finite in ", type_name<T>(),
      ", but got ", to_text(invalid->front()));
}

template <class T>
void check_ratio_as(const NamedParameter& ratio) {
  const auto invalid = first_invalid<T>(
      ratio, {}, [](T value, T) { return is_valid_ratio(value); });
  TORCH_CHECK_VALUE(
      !invalid, ratio.name, " must be finite in ", type_name<T>(),
      " and not negative, but got ", to_text(invalid->front()));
}

template <class T>
void check_finite_as(const NamedParameter& parameter) {
  const auto invalid = first_invalid<T>(
      parameter, {}, [](T value, T) { return is_finite(value); });
  TORCH_CHECK_VALUE(
      !invalid, parameter.name, " must be finite in ", type_name<T>(),
      ", but got ", to_text(invalid->front()));
}

} // namespace

void check_range(
    const NamedParameter& lo,
    const NamedParameter& hi,
    DType working,
    const char* hint) {
  working == DType::Float64 ? check_range_as<double>(lo, hi, hint)
                            : check_range_as<float>(lo, hi, hint);
}

void check_scale(const NamedParameter& scale, DType working) {
  working == DType::Float64 ? check_scale_as<double>(scale)
                            : check_scale_as<float>(scale);
}

void check_ratio(const NamedParameter& ratio, DType working) {
  working == DType::Float64 ? check_ratio_as<double>(ratio)
                            : check_ratio_as<float>(ratio);
}

void check_finite(const NamedParameter& parameter, DType working) {
  working == DType::Float64 ? check_finite_as<double>(parameter)
                            : check_finite_as<float>(parameter);
}

bool are_all_below(const NamedParameter& parameter, double bound) {
  return !first_invalid<double>(
      parameter, {}, [&](double value, double) { return value < bound; });
}

void check_zero_point(
    const NamedParameter& zero_point, CodeRange codes, const char* set_by) {
  const auto invalid = first_invalid<double>(
      zero_point, {},
      [&](double value, double) { return is_valid_zero_point(value, codes); });
  TORCH_CHECK_VALUE(
      !invalid, zero_point.name, " must be within the codes ", codes.min, "..",
      codes.max, " set by ", set_by, ", but got ",
      std::llrint(invalid->front()));
}

} // namespace qdq
