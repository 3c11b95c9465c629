// Argument checks that several ops share. A bad value is a ValueError and a bad
// dtype a TypeError; the message has the name, what is expected and what came.
#pragma once

#include <c10/core/ScalarType.h>

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/rounding.h"

namespace qdq {

using DTypeList = std::initializer_list<c10::ScalarType>;

inline constexpr DTypeList kFloats = {
    c10::kHalf, c10::kBFloat16, c10::kFloat, c10::kDouble};

inline constexpr DTypeList kCodes = {
    c10::kByte, c10::kChar, c10::kUInt16, c10::kShort, c10::kInt};

inline constexpr DTypeList kIntegers = {c10::kByte,  c10::kChar, c10::kUInt16,
                                        c10::kShort, c10::kInt,  c10::kLong};

void check_dtype(
    const char* name,
    c10::ScalarType dtype,
    DTypeList allowed,
    DTypeList also_allowed = {});

std::string dtype_name(c10::ScalarType dtype);

// For a dtype that has passed check_dtype.
DType kernel_dtype(c10::ScalarType dtype);
CodeRange codes_of(c10::ScalarType dtype);

// Checks the two limits, of which a missing one is the dtype's.
CodeRange codes_between(
    std::optional<int64_t> quant_min,
    std::optional<int64_t> quant_max,
    c10::ScalarType dtype);

// The shortest text that reads back as the same number.
std::string to_text(float value);
std::string to_text(double value);

template <class Value>
struct Choice {
  std::string_view name;
  Value value;
};

inline constexpr Choice<Rounding> kHalfToEven{
    "HALF_TO_EVEN", Rounding::HalfToEven};
inline constexpr Choice<Rounding> kHalfAwayFromZero{
    "HALF_AWAY_FROM_ZERO", Rounding::HalfAwayFromZero};
inline constexpr Choice<Rounding> kHalfUp{"HALF_UP", Rounding::HalfUp};

// "a", "a or b", "a, b or c".
std::string either(const std::vector<std::string>& words);

template <class Value>
Value parse_choice(
    const char* name,
    std::string_view text,
    std::initializer_list<Choice<Value>> choices) {
  for (const auto& choice : choices) {
    if (choice.name == text) {
      return choice.value;
    }
  }
  std::vector<std::string> quoted;
  for (const auto& choice : choices) {
    quoted.push_back(c10::str("'", choice.name, "'"));
  }
  C10_THROW_ERROR(
      ValueError,
      c10::str(name, " must be ", either(quoted), ", but got '", text, "'"));
}

} // namespace qdq
