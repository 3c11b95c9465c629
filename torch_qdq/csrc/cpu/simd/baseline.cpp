// The loops with no intrinsics, for any little-endian CPU.
#include "cpu/packed/loops.h"
#include "cpu/simd/loops.h"
#include "cpu/simd/table_loops.h"

namespace qdq::cpu {
namespace {

struct Baseline {
  static constexpr int kBytes = 16;
  static constexpr bool kCanStream = false;
  static constexpr int kTileRows = 4;
  static constexpr bool kFusesMultiplyAdd = false;

  template <class W>
  static QDQ_INLINE void keep_in_register(W&) {}

  template <class W>
  static QDQ_INLINE W load_pieces(const uint8_t* first, int64_t) {
    return load_bits<W>(first);
  }

  template <class W>
  static QDQ_INLINE W shuffle_bytes(W table, W indices) {
    using Bytes = Vec<uint8_t, kBytes>;
    Bytes found;
    for (int lane = 0; lane < kBytes; ++lane) {
      found[lane] = Bytes(table)[Bytes(indices)[lane]];
    }
    return W(found);
  }

  template <class W>
  static QDQ_INLINE W multiply_pairs(W a, W b) {
    return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
  }

  template <class F>
  static QDQ_INLINE F multiply_add(F a, F b, F c) {
    return a * b + c;
  }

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
    "baseline", loops_for<Baseline>, look_up<Baseline>,
    kPackedKernels<Baseline>};

} // namespace qdq::cpu
