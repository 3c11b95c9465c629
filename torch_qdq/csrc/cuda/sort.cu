// Turns a codebook into its SearchTree.
#include "cuda/platform.cuh"

namespace qdq::cuda {
namespace {

// One block, with a thread for each leaf that a tree can have.
template <class T>
__global__ void sort_kernel(const CodebookSort sort) {
  const int leaf = threadIdx.x;
  if (leaf < sort.count) {
    QDQ_ASSERT(
        is_finite(static_cast<const T*>(sort.codebook)[leaf]) &&
        "codebook must be finite");
  }
  if (leaf < sort.leaves) {
    sort.place_entry<T>(leaf);
  }
  __syncthreads();
  if (leaf < sort.leaves) {
    sort.place_node<T>(leaf);
  }
}

} // namespace

void launch(const CodebookSort& sort, Stream& stream) {
  start(
      sort.is_double ? sort_kernel<double> : sort_kernel<float>,
      {1, kMostEntries}, stream, sort);
}

} // namespace qdq::cuda
