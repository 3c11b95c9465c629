// All that the kernels take from CUDA beyond the language. The tests put a host
// version of this one file in its place.
#pragma once

#include <c10/macros/Macros.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "core/storage.h"
#include "cuda/launch.h"

#define QDQ_DEVICE __device__ __forceinline__
#define QDQ_OUTLINED static __device__ __noinline__
#define QDQ_ASSERT(condition) CUDA_KERNEL_ASSERT(condition)

namespace qdq {

template <>
struct Float16Codec<float> {
  static QDQ_INLINE float widen(uint16_t half) {
    return __half2float(__ushort_as_half(half));
  }
  static QDQ_INLINE uint16_t narrow(float v) {
    return __half_as_ushort(__float2half_rn(v));
  }
};

namespace cuda {

template <class T>
using Access = std::conditional_t<
    sizeof(T) == 16,
    uint4,
    std::conditional_t<
        sizeof(T) == 8,
        uint2,
        std::conditional_t<sizeof(T) == 4, unsigned, unsigned short>>>;

// One instruction each. The compiler would split a plain copy into words.
template <class T>
QDQ_DEVICE T load_whole(const T* from) {
  return reinterpret<T>(__ldg(reinterpret_cast<const Access<T>*>(from)));
}

template <class T>
QDQ_DEVICE void store_whole(T* to, T value) {
  __stwb(reinterpret_cast<Access<T>*>(to), reinterpret<Access<T>>(value));
}

// nvcc lays out each argument twice, for the host compiler and for the GPU, and
// never compares the two. They can disagree on whether a member goes in a
// base's tail padding, as with GCC 11. In a standard-layout type, one class of
// each hierarchy has all the members, so the question does not arise.
template <class... Parameters, class... Arguments>
void start(
    void (*kernel)(Parameters...),
    Grid grid,
    Stream& stream,
    const Arguments&... arguments) {
  static_assert(
      (std::is_standard_layout_v<Parameters> && ...),
      "A kernel argument must not add members to a base that has some");
  const auto handle = static_cast<cudaStream_t>(stream.handle());
  kernel<<<grid.blocks, grid.threads, 0, handle>>>(arguments...);
  stream.check_launch();
}

} // namespace cuda
} // namespace qdq
