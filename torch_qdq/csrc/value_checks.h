// Checks the values of parameters that are in host memory.
#pragma once

#include <c10/util/ArrayRef.h>

#include "core/operands.h"

namespace qdq {

struct NamedParameter {
  const char* name;
  Parameter values;
  c10::IntArrayRef shape = {}; // Empty if all groups have the same value.
};

// Ranges and scales are judged as the working type holds them. `hint` ends the
// message.
void check_range(
    const NamedParameter& lo,
    const NamedParameter& hi,
    DType working,
    const char* hint);

void check_scale(const NamedParameter& scale, DType working);

void check_ratio(const NamedParameter& ratio, DType working);

void check_finite(const NamedParameter& parameter, DType working);

bool are_all_below(const NamedParameter& parameter, double bound);

// `set_by` names the arguments that the codes come from.
void check_zero_point(
    const NamedParameter& zero_point, CodeRange codes, const char* set_by);

} // namespace qdq
