// Chooses a kernel, and strings together the launches of a sliced reduction.
#include "cuda/launch.h"

#include "cuda/kernels.h"

namespace qdq::cuda {
namespace {

Parameter per_group(const double* values) {
  return {.data = values, .dtype = DType::Float64, .per_group = true};
}

template <class Planner, class Kernel>
void launch_with(
    Planner make_plan,
    Kernel kernel,
    const Kernels& kernels,
    const Op& op,
    Operands operands,
    Stream& stream) {
  const Reduction reduction = kernels.reduction;
  auto plan = make_plan(operands.layout, kernels.pack_size, reduction);
  plan.common.observes = reduction == Reduction::Range;
  if (reduction == Reduction::None || plan.common.parts == 1) {
    plan.common.results = operands.sums;
    return kernel(op, operands, plan, stream);
  }

  plan.common.results = stream.scratch(
      plan.common.parts * plan.common.groups * (plan.common.observes ? 2 : 1));
  kernel(op, operands, plan, stream);
  const double* merged =
      merge_parts(plan.common, reduction, operands.sums, stream);
  if (plan.common.observes) {
    operands.first = per_group(merged);
    operands.second = per_group(merged + plan.common.groups);
    plan = make_plan(operands.layout, kernels.pack_size, Reduction::None);
    kernel(op, operands, plan, stream);
  }
}

} // namespace

void launch(const Op& op, const Operands& operands, Stream& stream) {
  const Layout& layout = operands.layout;
  const bool is_empty = layout.elements() == 0;
  // An empty input still has its groups' ranges, sums and grids.
  if (is_empty && !operands.lows && !operands.sums && !operands.fitted_scales) {
    return;
  }
  const Kernels kernels = select_kernels(op, operands.dtypes);
  if (layout.width == 1 && !is_empty) {
    launch_with(plan_runs, kernels.runs, kernels, op, operands, stream);
  } else {
    launch_with(plan_columns, kernels.columns, kernels, op, operands, stream);
  }
}

} // namespace qdq::cuda
