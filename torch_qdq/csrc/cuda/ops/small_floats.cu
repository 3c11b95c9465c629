#include "cuda/kernels.cuh"

namespace qdq::cuda {

template Kernels kernels_for(const FakeQuantizeFloat<Range::Given>&, DTypes);
template Kernels kernels_for(const FakeQuantizeFloat<Range::Observed>&, DTypes);
template Kernels kernels_for(const FakeQuantizeFloatBackward&, DTypes);
template Kernels kernels_for(const FakeQuantizeMicroscaled&, DTypes);

} // namespace qdq::cuda
