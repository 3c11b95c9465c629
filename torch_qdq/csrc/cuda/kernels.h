// The boundary between launch.cpp and the .cu files that compile the kernels.
#pragma once

#include "cuda/plan.h"

namespace qdq::cuda {

// One formula for one Signature.
struct Kernels {
  int pack_size;
  Reduction reduction;
  void (*runs)(const Op&, const Operands&, const RunPlan&, Stream&);
  void (*columns)(const Op&, const Operands&, const ColumnPlan&, Stream&);
};

Kernels select_kernels(const Op& op, DTypes dtypes);

// Instantiated in cuda/ops, in several files so that they compile in parallel.
template <class F>
Kernels kernels_for(const F& formula, DTypes dtypes);

// Reduces a Plan's results to a single part. Returns where that is, which is
// `merged` unless that is null.
const double* merge_parts(
    const Plan& plan, Reduction reduction, double* merged, Stream& stream);

} // namespace qdq::cuda
