#include "cuda/kernels.cuh"

namespace qdq::cuda {

template Kernels kernels_for(
    const QuantizeAndDequantize<Range::Given>&, DTypes);
template Kernels kernels_for(
    const QuantizeAndDequantize<Range::Observed>&, DTypes);
template Kernels kernels_for(const QuantizeAndDequantizeBackward&, DTypes);

} // namespace qdq::cuda
