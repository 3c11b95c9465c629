// Host parameters travel as kernel arguments. A copy from pageable memory could
// wait for the GPU, and a captured copy would read host memory long since
// freed.
#include <algorithm>

#include "cuda/pack.cuh"

namespace qdq::cuda {
namespace {

// A kernel's arguments may take 4096 bytes.
struct Parcel {
  uint8_t bytes[4000];
};

__global__ void upload_kernel(uint8_t* to, int count, const Parcel parcel) {
  const int64_t index = thread_index();
  if (index < count) {
    to[index] = parcel.bytes[index];
  }
}

} // namespace

void upload(void* to, const void* from, int64_t bytes, Stream& stream) {
  Parcel parcel{};
  for (int64_t done = 0; done < bytes; done += sizeof parcel) {
    const int count = int(std::min<int64_t>(sizeof parcel, bytes - done));
    memcpy(parcel.bytes, static_cast<const uint8_t*>(from) + done, count);
    start(
        upload_kernel, Grid::covering(count), stream,
        static_cast<uint8_t*>(to) + done, count, parcel);
  }
}

} // namespace qdq::cuda
