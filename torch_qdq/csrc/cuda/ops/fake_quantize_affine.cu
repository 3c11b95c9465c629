#include "cuda/kernels.cuh"

namespace qdq::cuda {

template Kernels kernels_for(const FakeQuantizeAffine&, DTypes);
template Kernels kernels_for(
    const FakeQuantizeAffineBackward<Gradients::Input>&, DTypes);
template Kernels kernels_for(
    const FakeQuantizeAffineBackward<Gradients::InputAndScale>&, DTypes);

} // namespace qdq::cuda
