#include "cuda/kernels.cuh"

namespace qdq::cuda {

template Kernels kernels_for(const FakeQuantizeCodebook&, DTypes);
template Kernels kernels_for(
    const FakeQuantizeCodebookBackward<Gradients::Input>&, DTypes);
template Kernels kernels_for(
    const FakeQuantizeCodebookBackward<Gradients::InputAndScale>&, DTypes);

} // namespace qdq::cuda
