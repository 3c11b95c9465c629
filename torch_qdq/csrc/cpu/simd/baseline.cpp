// The loops with no intrinsics, for any little-endian CPU.
#include "cpu/simd/loops.h"
#include "cpu/simd/table_loops.h"

namespace qdq::cpu {
namespace {

struct Baseline {
  static constexpr int kBytes = 16;
  static constexpr bool kCanStream = false;

  struct ByteTable {
    static constexpr int kWidth = 8;
    const uint8_t* entries;

    QDQ_INLINE explicit ByteTable(const uint8_t* entries) : entries(entries) {}

    QDQ_INLINE void look_up(const uint8_t* from, uint8_t* to) const {
      for (int i = 0; i < kWidth; ++i) {
        to[i] = entries[from[i]];
      }
    }
  };
};

} // namespace

constinit const Kernels kBaselineKernels{
    "baseline", loops_for<Baseline>, look_up<Baseline>};

} // namespace qdq::cpu
