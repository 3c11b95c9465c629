// Element types, and the step from one known at run time to a C++ type.
#pragma once

#include <cstdint>
#include <type_traits>

namespace qdq {

enum class DType {
  Float16,
  BFloat16,
  Float32,
  Float64,
  UInt8,
  Int8,
  UInt16,
  Int16,
  Int32,
  Int64,
};

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

// The element type of an operand that a formula does not have.
enum class Absent : uint8_t {};

template <class T>
constexpr bool kIsPresent = !std::is_same_v<T, Absent>;

template <class Stored>
using WorkingType =
    std::conditional_t<std::is_same_v<Stored, double>, double, float>;

struct CodeRange {
  int64_t min;
  int64_t max;
};

// Each calls visit.operator()<T>() for the T that dtype names. The argument
// checks have made sure that it is of the right kind.
template <class Visitor>
void visit_float(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::Float16:
      return visit.template operator()<Float16>();
    case DType::BFloat16:
      return visit.template operator()<BFloat16>();
    case DType::Float32:
      return visit.template operator()<float>();
    default:
      return visit.template operator()<double>();
  }
}

template <class Visitor>
void visit_code(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::UInt8:
      return visit.template operator()<uint8_t>();
    case DType::Int8:
      return visit.template operator()<int8_t>();
    case DType::UInt16:
      return visit.template operator()<uint16_t>();
    case DType::Int16:
      return visit.template operator()<int16_t>();
    default:
      return visit.template operator()<int32_t>();
  }
}

template <class Visitor>
void visit_code_or_float16(DType dtype, Visitor visit) {
  if (dtype == DType::Float16) {
    return visit.template operator()<Float16>();
  }
  visit_code(dtype, visit);
}

template <class Visitor>
void visit_any(DType dtype, Visitor visit) {
  if (dtype == DType::Int64) {
    return visit.template operator()<int64_t>();
  }
  if (dtype <= DType::Float64) {
    return visit_float(dtype, visit);
  }
  visit_code(dtype, visit);
}

} // namespace qdq
