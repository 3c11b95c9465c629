#pragma once

#include "core/formulas/table.h"
#include "core/ops.h"
#include "core/packed.h"

namespace qdq::cpu {

void launch(const Op& op, const Operands& operands);

void launch(const TableOperands& operands);

inline void launch(const CodebookSort& sort) {
  const auto run = [&]<class T>(T) {
    for (int leaf = 0; leaf < sort.leaves; ++leaf) {
      sort.place_entry<T>(leaf);
    }
    for (int leaf = 0; leaf < sort.leaves; ++leaf) {
      sort.place_node<T>(leaf);
    }
  };
  sort.is_double ? run(double{}) : run(float{});
}

void launch(const PackedDequantization& job);

// False, with nothing written, for a product that the kernels do not take, or
// that torch's matmul does faster.
bool try_launch(const PackedProduct& product);

} // namespace qdq::cpu
