#pragma once

#include "core/formulas/table.h"
#include "core/ops.h"

namespace qdq::cpu {

void launch(const Op& op, const Operands& operands);

void launch(const TableOperands& operands);

} // namespace qdq::cpu
