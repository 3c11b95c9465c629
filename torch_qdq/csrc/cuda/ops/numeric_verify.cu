#include "cuda/kernels.cuh"

namespace qdq::cuda {

template Kernels kernels_for(const NumericVerify&, DTypes);

} // namespace qdq::cuda
