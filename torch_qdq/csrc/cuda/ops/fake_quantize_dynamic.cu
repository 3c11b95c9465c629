#include "cuda/kernels.cuh"

namespace qdq::cuda {

template Kernels kernels_for(const FakeQuantizeDynamic&, DTypes);

} // namespace qdq::cuda
