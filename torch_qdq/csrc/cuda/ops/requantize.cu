#include "cuda/kernels.cuh"

namespace qdq::cuda {

template Kernels kernels_for(const RequantizeInIntegers&, DTypes);
template Kernels kernels_for(const RequantizeInFloats&, DTypes);

} // namespace qdq::cuda
