// Decodes rows of packed weights into words whose lanes are those rows.
#pragma once

#include "cpu/packed/dots.h"

namespace qdq::cpu {
namespace {

// Within each four lanes, interleaves pieces of one half of two vectors.
template <int kHalf, int kPiece>
struct Interleave {
  static constexpr int source(int lane, int lanes) {
    const int piece = lane % 4 / kPiece;
    return piece % 2 * lanes + lane / 4 * 4 + 2 * kHalf + piece / 2 * kPiece +
        lane % kPiece;
  }
};

// Calls visit(index, word) for the four words of a load from each row.
template <class Isa, class Visitor>
QDQ_INLINE void load_columns(
    const uint8_t* first, int64_t stride, Visitor visit) {
  using W = Words<Isa>;
  W rows[4];
  unrolled<4>([&](int row) QDQ_INLINE_LAMBDA {
    rows[row] = Isa::template load_pieces<W>(first + row * stride, 4 * stride);
  });
  unrolled<2>([&](auto half) QDQ_INLINE_LAMBDA {
    const W upper = shuffle<Interleave<half, 1>>(rows[0], rows[1]);
    const W lower = shuffle<Interleave<half, 1>>(rows[2], rows[3]);
    visit(2 * half, shuffle<Interleave<0, 2>>(upper, lower));
    visit(2 * half + 1, shuffle<Interleave<1, 2>>(upper, lower));
  });
}

template <class Isa, class W>
QDQ_INLINE W byte_of(W word, int index) {
  if (Isa::kBytes > 16 && (index == 1 || index == 2)) {
    static constexpr int32_t kFirsts[kMostLanes] = {0, 4, 8, 12, 0, 4, 8, 12,
                                                    0, 4, 8, 12, 0, 4, 8, 12};
    // An index with its top bit set gives 0.
    return Isa::shuffle_bytes(word, load_bits<W>(kFirsts) + (index - 256));
  }
  const W shifted = W(Like<uint32_t, W>(word) >> 8 * index);
  return index == 3 ? shifted : shifted & 255;
}

// A weight as a model of that dtype has it, over kFactor.
template <class Stored>
struct RoundedWeight {
  static constexpr bool kIsBFloat16 = std::is_same_v<Stored, BFloat16>;
  static constexpr float kFactor = kIsBFloat16 ? 0x1p16f : 1;

  template <class F>
  static QDQ_INLINE F of(F weights) {
    if constexpr (kIsBFloat16) {
      // The product drops the last 16 bits of what it takes off, ties to even.
      return weights - weights * (1 - 1 / kFactor);
    } else if constexpr (std::is_same_v<Stored, Float16>) {
      return Float16Codec<F>::widen(Float16Codec<F>::narrow(weights));
    }
    return weights;
  }
};

// Floats are rounded as for `Stored`. Other Dots get the bytes. Plain weights
// are integers with no zero points, which take fewer instructions.
template <
    class Isa,
    class Dot,
    bool kHasNibbles,
    class Stored,
    bool kIsPlain = false>
class Decoder {
  using S = Shape<Isa, Dot>;
  using W = Words<Isa>;
  using F = Floats<Isa>;
  static constexpr uint32_t kEachByte = 0x01010101;

 public:
  static constexpr int kPerByte = kHasNibbles ? 2 : 1;
  static constexpr int kColumns = kLoadBytes * kPerByte;
  static constexpr int kWords = kColumns / S::kPerWord;

  static constexpr bool kLooksUp =
      kHasNibbles && !(kIsPlain && Dot::kWeightShift == 0);

  QDQ_INLINE explicit Decoder(const PackedPlan& plan)
      : stride_(plan.codes.stride),
        table_(
            (kLooksUp ? Isa::template load_pieces<W>(plan.coding.of_nibbles, 0)
                      : splat<W>(
                            kEachByte *
                            (kHasNibbles ? plan.coding.offset * 17
                                         : plan.coding.flip))) ^
            splat<W>(kEachByte * Dot::kWeightShift)) {}

  // Calls visit(index, word) for each of kWords. For floats, grid(unit) gives
  // the Grid of each unit in turn.
  template <class Grids, class Visitor>
  QDQ_INLINE void decode(
      const uint8_t* from, Grids grid_of, Visitor visit) const {
    Grid<Isa> grid{};
    // Four codes, the first in that column and the others kPerByte apart.
    const auto put = [&](int column, W bytes) QDQ_INLINE_LAMBDA {
      const int index = column / (4 * kPerByte) * kPerByte + column % kPerByte;
      if constexpr (S::kPerWord == 4) {
        visit(index, bytes);
      } else if constexpr (S::kPerWord == 2) {
        visit(2 * index, bytes & 0x00ff00ff);
        visit(2 * index + 1, W(Vec<uint16_t, 2 * S::kWidth>(bytes) >> 8));
      } else {
        grid = column % kUnit == 0 ? grid_of(column / kUnit) : grid;
        // The offset is a power of two, so this is exact.
        const F of_zero = -cast<float>(grid.zero) * grid.scale;
        unrolled<4>([&](int byte) QDQ_INLINE_LAMBDA {
          const W code = byte_of<Isa>(bytes, byte);
          const F weights = kIsPlain && Isa::kFusesMultiplyAdd
              ? Isa::multiply_add(cast<float>(code), grid.scale, of_zero)
              : real_value<float>(cast<float>(code - grid.zero), grid.scale);
          visit(
              column + byte * kPerByte, W(RoundedWeight<Stored>::of(weights)));
        });
      }
    };
    load_columns<Isa>(from, stride_, [&](int index, W word) QDQ_INLINE_LAMBDA {
      word = kLooksUp ? word : word ^ table_;
      unrolled<kPerByte>([&](int half) QDQ_INLINE_LAMBDA {
        const W codes = kHasNibbles ? word >> 4 * half & 15 * kEachByte : word;
        put(4 * kPerByte * index + half,
            kLooksUp ? Isa::shuffle_bytes(table_, codes) : codes);
      });
    });
  }

 private:
  int64_t stride_;
  W table_; // Or the bits to flip.
};

// The scales and zero points of a panel's blocks, with rows as lanes.
template <class Isa, class Dot>
class PanelGrids {
  using S = Shape<Isa, Dot>;
  using W = Words<Isa>;
  using F = Floats<Isa>;

 public:
  QDQ_INLINE PanelGrids(const PackedPlan& plan, float* scratch)
      : scales_(scratch),
        zeros_(
            plan.product.weights.zero_points
                ? scratch + plan.blocks * S::kPanelRows
                : nullptr),
        offset_(plan.coding.offset - Dot::kWeightShift) {}

  QDQ_INLINE PanelGrids without_zero_points() const {
    PanelGrids grids = *this;
    grids.zeros_ = nullptr;
    return grids;
  }

  QDQ_INLINE bool has_zero_points() const {
    return zeros_;
  }

  QDQ_INLINE F scale(int64_t block, int vector) const {
    return load_bits<F>(scales_ + slot(block, vector));
  }

  QDQ_INLINE W zero(int64_t block, int vector) const {
    return load_bits<W>(zeros_ + slot(block, vector));
  }

  QDQ_INLINE Grid<Isa> at(int64_t block, int vector) const {
    return {
        scale(block, vector), zeros_ ? zero(block, vector) : splat<W>(offset_)};
  }

  // Returns whether any byte times any of the scales is finite.
  QDQ_INLINE bool read(const PackedPlan& plan, int64_t first_row) const {
    F largest_scale{};
    const int64_t blocks =
        at_least<int64_t>(plan.product.weights.scales_per_row, 1);
    const F factor = splat<F>(plan.coding.factor);
    const int32_t flip = plan.coding.flip;
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      const auto each_word = [&](PaddedRows rows, int per_word,
                                 auto visit) QDQ_INLINE_LAMBDA {
        const uint8_t* from = rows.at(first_row + vector * S::kWidth);
        for (int64_t block = 0; block < blocks; block += 4 * per_word) {
          load_columns<Isa>(
              from, rows.stride, [&](int index, W word) QDQ_INLINE_LAMBDA {
                visit(slot(block + index * per_word, vector), word);
              });
          from += kLoadBytes;
        }
      };
      each_word(plan.scales, 1, [&](int64_t first, W word) QDQ_INLINE_LAMBDA {
        store(scales_ + first, F(word) * factor);
        if constexpr (S::kIsFloat) {
          largest_scale = at_least(largest_scale, magnitude(F(word)));
        }
      });
      if (zeros_) {
        each_word(
            plan.zero_points, 4, [&](int64_t first, W word) QDQ_INLINE_LAMBDA {
              unrolled<4>([&](int byte) QDQ_INLINE_LAMBDA {
                const W zero =
                    (byte_of<Isa>(word, byte) ^ flip) + (offset_ - flip);
                store(zeros_ + first + slot(byte, 0), F(zero));
              });
            });
      }
    }
    return merge_lanes(largest_scale, Higher{}) < 0x1p120f;
  }

 private:
  static QDQ_INLINE int64_t slot(int64_t block, int vector) {
    return (block * kPanelVectors + vector) * S::kWidth;
  }

  float* scales_;
  float* zeros_;
  int32_t offset_;
};

} // namespace
} // namespace qdq::cpu
