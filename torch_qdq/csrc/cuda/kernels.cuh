// Compiles the two kernels for each Signature of a formula.
#pragma once

#include "cuda/columns.cuh"
#include "cuda/kernels.h"
#include "cuda/runs.cuh"

namespace qdq::cuda {

template <class F, class S>
struct KernelsOf {
  static void runs(
      const Op& op,
      const Operands& operands,
      const RunPlan& plan,
      Stream& stream) {
    start(
        run_kernel<F, S>, plan.common.grid, stream, std::get<F>(op), operands,
        plan);
  }

  static void columns(
      const Op& op,
      const Operands& operands,
      const ColumnPlan& plan,
      Stream& stream) {
    start(
        column_kernel<F, S>, plan.common.grid, stream, std::get<F>(op),
        operands, plan);
  }

  static Kernels get() {
    const Reduction reduction = F::kObservesRange
        ? Reduction::Range
        : (F::kSums ? Reduction::Sum : Reduction::None);
    return {Job<F, S>::kPackSize, reduction, runs, columns};
  }
};

template <class F>
Kernels kernels_for(const F& formula, DTypes dtypes) {
  Kernels kernels{};
  formula.select(dtypes, [&](auto signature) {
    kernels = KernelsOf<F, decltype(signature)>::get();
  });
  return kernels;
}

} // namespace qdq::cuda
