// Carries a launch to a worker process and its results back. Both ends are
// 64-bit and little-endian, so the structs travel as they are.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "core/formulas/table.h"
#include "core/ops.h"

namespace qdq::wire {

struct Request {
  bool is_table;
  Op op;
  Operands operands;
  TableOperands table;
};

inline void send(FILE* stream, const void* data, size_t bytes) {
  if (fwrite(data, 1, bytes, stream) != bytes || fflush(stream) != 0) {
    abort();
  }
}

inline bool receive(FILE* stream, void* data, size_t bytes) {
  return fread(data, 1, bytes, stream) == bytes;
}

inline int64_t size_of(DType dtype) {
  int64_t bytes = 0;
  visit_any(dtype, [&]<class Stored>() { bytes = sizeof(Stored); });
  return bytes;
}

// Calls visit(pointer, bytes) for each buffer. Those of inputs are const.
template <class Visitor>
void for_each_buffer(Request& request, Visitor visit_present) {
  const auto visit = [&](auto*& pointer, int64_t bytes) {
    if (pointer) {
      visit_present(pointer, bytes);
    }
  };
  if (request.is_table) {
    TableOperands& table = request.table;
    const int64_t width = table.interpolates ? 2 : 1;
    const bool widens = table.interpolates && table.layout == TableLayout::Tosa;
    visit(table.input, table.count * width);
    visit(
        table.table, table.interpolates ? kInt16TableSize * 2 : kByteTableSize);
    visit(table.output, table.count * (widens ? 4 : width));
    return;
  }
  Operands& operands = request.operands;
  const int64_t elements = operands.layout.elements();
  const int64_t groups = operands.layout.groups();
  visit(operands.input, elements * size_of(operands.dtypes.input));
  visit(operands.other, elements * size_of(operands.dtypes.other));
  for (Parameter* parameter :
       {&operands.first, &operands.second, &operands.gain,
        &operands.min_scale}) {
    visit(parameter->data, groups * size_of(parameter->dtype));
  }
  visit(operands.output, elements * size_of(operands.dtypes.output));
  visit(operands.sums, groups * sizeof(double));
  visit(operands.lows, groups * sizeof(float));
  visit(operands.highs, groups * sizeof(float));
  visit(operands.fitted_scales, groups * sizeof(float));
  visit(operands.fitted_zero_points, groups * sizeof(int32_t));
}

} // namespace qdq::wire
