#include "cuda/kernels.cuh"

namespace qdq::cuda {

template Kernels kernels_for(const DequantizeAffine&, DTypes);
template Kernels kernels_for(const DequantizeAffineBackward&, DTypes);

} // namespace qdq::cuda
