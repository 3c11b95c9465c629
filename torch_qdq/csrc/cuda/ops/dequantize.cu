#include "cuda/kernels.cuh"

namespace qdq::cuda {

template Kernels kernels_for(const Dequantize&, DTypes);

} // namespace qdq::cuda
