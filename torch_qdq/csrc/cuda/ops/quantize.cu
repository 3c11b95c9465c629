#include "cuda/kernels.cuh"

namespace qdq::cuda {

template Kernels kernels_for(const Quantize&, DTypes);

} // namespace qdq::cuda
