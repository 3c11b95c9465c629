// Carries a launch to a worker process and its results back. Both ends are
// 64-bit and little-endian, so the structs travel as they are.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "core/formulas/table.h"
#include "core/ops.h"
#include "core/packed.h"

namespace qdq::wire {

struct OpLaunch {
  Op op;
  Operands operands;
};

// The answer is whether the kernels took it, and if so the outputs.
using Request =
    std::variant<OpLaunch, TableOperands, PackedDequantization, PackedProduct>;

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

void list_buffers(OpLaunch& launch, auto visit) {
  Operands& operands = launch.operands;
  const int64_t elements = operands.layout.elements();
  const int64_t groups = operands.layout.groups();
  visit(operands.input, elements * size_of(operands.dtypes.input));
  visit(operands.other, elements * size_of(operands.dtypes.other));
  for (Parameter* parameter :
       {&operands.first, &operands.second, &operands.gain,
        &operands.min_scale}) {
    visit(parameter->data, groups * size_of(parameter->dtype));
  }
  if (Factors& factors = operands.factors; factors.columns) {
    visit(factors.rows, elements / factors.width * sizeof(float));
    visit(factors.columns, factors.width * sizeof(float));
  }
  std::visit(
      [&](auto& formula) {
        if constexpr (requires { formula.tree; }) {
          const bool is_double = operands.dtypes.input == DType::Float64;
          visit(formula.tree.data, formula.tree.length() * (is_double ? 8 : 4));
        }
      },
      launch.op);
  visit(operands.output, elements * size_of(operands.dtypes.output));
  visit(operands.sums, groups * sizeof(double));
  visit(operands.lows, groups * sizeof(float));
  visit(operands.highs, groups * sizeof(float));
  visit(operands.fitted_scales, groups * sizeof(float));
  visit(operands.fitted_zero_points, groups * sizeof(int32_t));
}

void list_buffers(TableOperands& table, auto visit) {
  const int64_t width = table.interpolates ? 2 : 1;
  const bool widens = table.interpolates && table.layout == TableLayout::Tosa;
  visit(table.input, table.count * width);
  visit(table.table, table.interpolates ? kInt16TableSize * 2 : kByteTableSize);
  visit(table.output, table.count * (widens ? 4 : width));
}

void list_buffers(PackedWeights& weights, auto visit) {
  visit(weights.codes, weights.rows * weights.row_bytes());
  visit(weights.scales, weights.scale_count() * sizeof(float));
  visit(weights.zero_points, weights.scale_count());
  visit(weights.codebook, weights.entries() * sizeof(float));
}

void list_buffers(PackedDequantization& job, auto visit) {
  list_buffers(job.weights, visit);
  visit(job.output, job.weights.rows * job.weights.length * size_of(job.dtype));
}

void list_buffers(PackedProduct& product, auto visit) {
  const int64_t width = size_of(product.dtype), outputs = product.weights.rows;
  list_buffers(product.weights, visit);
  visit(product.input, product.rows * product.weights.length * width);
  visit(product.bias, outputs * width);
  visit(
      product.output,
      product.rows * outputs * (product.takes_codes() ? 4 : width));
}

// Calls visit(pointer, bytes) for each buffer. Those of inputs are const.
void for_each_buffer(Request& request, auto visit) {
  const auto if_present = [&](auto*& pointer, int64_t bytes) {
    if (pointer) {
      visit(pointer, bytes);
    }
  };
  std::visit([&](auto& job) { list_buffers(job, if_present); }, request);
}

} // namespace qdq::wire
