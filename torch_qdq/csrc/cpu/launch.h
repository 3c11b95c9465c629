#pragma once

#include "core/formulas/table.h"
#include "core/ops.h"
#include "core/packed.h"

namespace qdq::cpu {

void launch(const Op& op, const Operands& operands);

void launch(const TableOperands& operands);

void launch(const PackedDequantization& job);

// False, with nothing written, for a product that the kernels do not take, or
// that torch's matmul does faster.
bool try_launch(const PackedProduct& product);

} // namespace qdq::cpu
