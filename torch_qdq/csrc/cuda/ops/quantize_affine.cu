#include "cuda/kernels.cuh"

namespace qdq::cuda {

template Kernels kernels_for(const QuantizeAffine&, DTypes);

} // namespace qdq::cuda
