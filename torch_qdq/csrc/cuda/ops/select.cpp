#include "cuda/kernels.h"

namespace qdq::cuda {

Kernels select_kernels(const Op& op, DTypes dtypes) {
  return std::visit(
      [&](const auto& formula) { return kernels_for(formula, dtypes); }, op);
}

} // namespace qdq::cuda
