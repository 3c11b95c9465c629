#pragma once

#include <algorithm>

#include "core/operands.h"
#include "core/storage.h"

namespace qdq::cpu {

// Converts the values of `count` groups to T. The parameter is in host memory.
template <class T>
void read_parameter(
    const Parameter& parameter, int64_t first_group, int64_t count, T* values) {
  if (!parameter.data) {
    std::fill_n(values, count, static_cast<T>(parameter.constant));
    return;
  }
  visit_any(parameter.dtype, [&]<class Stored>() {
    const auto* from = static_cast<const Stored*>(parameter.data) + first_group;
    if constexpr (std::is_same_v<Stored, T>) {
      std::copy_n(from, count, values);
    } else {
      for (int64_t i = 0; i < count; ++i) {
        values[i] = load<T>(from + i);
      }
    }
  });
}

} // namespace qdq::cpu
