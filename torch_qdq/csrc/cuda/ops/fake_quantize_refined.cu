#include "cuda/kernels.cuh"

namespace qdq::cuda {

template Kernels kernels_for(const FakeQuantizeRefined&, DTypes);

} // namespace qdq::cuda
