#include "checks.h"

#include <algorithm>
#include <charconv>
#include <iterator>

namespace qdq {
namespace {

bool contains(DTypeList list, c10::ScalarType dtype) {
  return std::find(list.begin(), list.end(), dtype) != list.end();
}

template <class T>
std::string shortest_text(T value) {
  char text[32];
  return {text, std::to_chars(text, std::end(text), value).ptr};
}

} // namespace

void check_dtype(
    const char* name,
    c10::ScalarType dtype,
    DTypeList allowed,
    DTypeList also_allowed) {
  if (contains(allowed, dtype) || contains(also_allowed, dtype)) {
    return;
  }
  std::vector<std::string> names;
  for (const DTypeList list : {allowed, also_allowed}) {
    std::transform(
        list.begin(), list.end(), std::back_inserter(names), dtype_name);
  }
  const char* hint = c10::isQIntType(dtype)
      ? ". Codes are plain integers here; int_repr() gives those of a "
        "quantized tensor"
      : "";
  C10_THROW_ERROR(
      TypeError,
      c10::str(
          name, " must be ", either(names), ", but got ", dtype_name(dtype),
          hint));
}

std::string dtype_name(c10::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

DType kernel_dtype(c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kHalf:
      return DType::Float16;
    case c10::kBFloat16:
      return DType::BFloat16;
    case c10::kFloat:
      return DType::Float32;
    case c10::kDouble:
      return DType::Float64;
    case c10::kByte:
      return DType::UInt8;
    case c10::kChar:
      return DType::Int8;
    case c10::kUInt16:
      return DType::UInt16;
    case c10::kShort:
      return DType::Int16;
    case c10::kInt:
      return DType::Int32;
    default:
      TORCH_INTERNAL_ASSERT(dtype == c10::kLong);
      return DType::Int64;
  }
}

CodeRange codes_of(c10::ScalarType dtype) {
  CodeRange codes{};
  visit_code(kernel_dtype(dtype), [&]<class Code>() {
    codes = {
        std::numeric_limits<Code>::min(), std::numeric_limits<Code>::max()};
  });
  return codes;
}

CodeRange codes_between(
    std::optional<int64_t> quant_min,
    std::optional<int64_t> quant_max,
    c10::ScalarType dtype) {
  const CodeRange limits = codes_of(dtype);
  const CodeRange codes{
      quant_min.value_or(limits.min), quant_max.value_or(limits.max)};
  for (const auto& [name, code] :
       {std::pair{"quant_min", codes.min}, {"quant_max", codes.max}}) {
    TORCH_CHECK_VALUE(
        limits.min <= code && code <= limits.max, name, " must be within ",
        limits.min, "..", limits.max, ", the range of dtype ",
        dtype_name(dtype), ", but got ", code);
  }
  TORCH_CHECK_VALUE(
      codes.min <= codes.max, "quant_min must not exceed quant_max, but got ",
      codes.min, " > ", codes.max);
  return codes;
}

std::string to_text(float value) {
  return shortest_text(value);
}

std::string to_text(double value) {
  return shortest_text(value);
}

std::string either(const std::vector<std::string>& words) {
  std::string text = words.front();
  for (size_t i = 1; i < words.size(); ++i) {
    text += (i + 1 < words.size() ? ", " : " or ") + words[i];
  }
  return text;
}

} // namespace qdq
