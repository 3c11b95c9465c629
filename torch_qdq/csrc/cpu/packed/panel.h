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

template <class W>
QDQ_INLINE W byte_of(W word, int index) {
  return W(Like<uint32_t, W>(word) >> 8 * index) & 255;
}

// Fetches the next panel's memory a little at a time, while this one computes.
struct Prefetch {
  const uint8_t* next;
  const uint8_t* end;

  QDQ_INLINE void lines(int count) {
    for (; count > 0 && next < end; --count, next += 64) {
      __builtin_prefetch(next, 0, 2);
    }
  }
};

template <class Isa, class Dot>
class Panel : Shape<Isa, Dot> {
  using S = Shape<Isa, Dot>;
  using W = Words<Isa>;
  using F = Floats<Isa>;
  using S::kWidth;

 public:
  W words[S::kSpanWords][kPanelVectors];
  W sums[S::kSpan / kUnit][kPanelVectors]; // Of each run, if the plan asks.

  QDQ_INLINE Panel(const PackedPlan& plan, float* scratch)
      : plan_(plan),
        scales_(scratch),
        zeros_(scratch + plan.blocks * S::kPanelRows) {}

  QDQ_INLINE F scale(int64_t block, int vector) const {
    return load_bits<F>(scales_ + slot(block, vector));
  }

  // The decoded value that stands for 0, if there are zero points.
  QDQ_INLINE W zero(int64_t block, int vector) const {
    return load_bits<W>(zeros_ + slot(block, vector));
  }

  QDQ_INLINE void start(int64_t first_row) {
    const PackedWeights& weights = plan_.product.weights;
    const int64_t blocks = at_least<int64_t>(weights.scales_per_row, 1);
    const ByteCoding& coding = plan_.coding;
    first_row_ = first_row;
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      const int64_t row = first_row + vector * kWidth;
      const auto each_word = [&](PaddedRows rows, int per_word,
                                 auto visit) QDQ_INLINE_LAMBDA {
        const uint8_t* from = rows.at(row);
        for (int64_t block = 0; block < blocks; block += 4 * per_word) {
          load_columns<Isa>(
              from, rows.stride, [&](int index, W word) QDQ_INLINE_LAMBDA {
                visit(block + index * per_word, word);
              });
          from += kLoadBytes;
        }
      };
      const F factor = splat<F>(coding.factor);
      each_word(plan_.scales, 1, [&](int64_t block, W word) QDQ_INLINE_LAMBDA {
        store(scales_ + slot(block, vector), F(word) * factor);
      });
      if (!weights.zero_points) {
        continue;
      }
      const int32_t flip = coding.flip;
      const int32_t offset = coding.offset - Dot::kWeightShift - flip;
      each_word(
          plan_.zero_points, 4, [&](int64_t block, W word) QDQ_INLINE_LAMBDA {
            for (int byte = 0; byte < 4; ++byte) {
              const W zero = (byte_of(word, byte) ^ flip) + offset;
              store(zeros_ + slot(block + byte, vector), F(zero));
            }
          });
    }
  }

  // The span of the columns begin..end.
  QDQ_INLINE void decode(int64_t begin, int64_t end, Prefetch& prefetch) {
    const auto as = [&]<class Stored>() QDQ_INLINE_LAMBDA {
      plan_.product.weights.has_nibbles
          ? decode_as<true, Stored>(begin, end, prefetch)
          : decode_as<false, Stored>(begin, end, prefetch);
    };
    if constexpr (S::kIsFloat) {
      if (plan_.product.dtype == DType::BFloat16) {
        return as.template operator()<BFloat16>();
      }
      if (plan_.product.dtype == DType::Float16) {
        return as.template operator()<Float16>();
      }
    }
    as.template operator()<float>();
    if constexpr (S::kPerWord == 4) {
      if (plan_.has_input_zero) {
        sum_runs((end - begin) / 4);
      }
    }
  }

 private:
  static QDQ_INLINE int64_t slot(int64_t block, int vector) {
    return (block * kPanelVectors + vector) * kWidth;
  }

  // As the simulation has them, in a model of that dtype.
  template <class Stored>
  static QDQ_INLINE F rounded_to(F weights) {
    if constexpr (std::is_same_v<Stored, BFloat16>) {
      return F(BFloat16Codec<F>::rounded_bits(weights) << 16);
    } else if constexpr (std::is_same_v<Stored, Float16>) {
      return Float16Codec<F>::widen(Float16Codec<F>::narrow(weights));
    }
    return weights;
  }

  template <bool kHasNibbles, class Stored>
  __attribute__((noinline)) void decode_as(
      int64_t begin, int64_t end, Prefetch& shared_prefetch) {
    constexpr int kPerByte = kHasNibbles ? 2 : 1;
    constexpr int kPerLoad = kLoadBytes * kPerByte;
    constexpr int32_t kEachByte = 0x01010101;
    const W shift = splat<W>(uint32_t{kEachByte} * Dot::kWeightShift);
    const W table =
        Isa::template load_pieces<W>(plan_.coding.of_nibbles, 0) ^ shift;
    const W flip = splat<W>(uint32_t{kEachByte} * plan_.coding.flip) ^ shift;
    const int64_t stride = plan_.codes.stride;
    const bool has_zero_points = plan_.product.weights.zero_points;
    const int64_t run = plan_.run;
    Prefetch prefetch = shared_prefetch;

    for (int vector = 0; vector < kPanelVectors; ++vector) {
      const uint8_t* from =
          plan_.codes.at(first_row_ + vector * kWidth) + begin / kPerByte;
      auto* to = words;
      const WeightRun* next_run = plan_.runs + begin / run;
      int64_t next_start = begin;
      F scales{};
      W zeros = splat<W>(plan_.coding.offset);

      for (int64_t column = begin; column < end; column += kPerLoad) {
        // Four codes, the first at `first` and the others `kPerByte` apart.
        const auto put = [&](int first, W bytes) QDQ_INLINE_LAMBDA {
          const int index =
              first / (4 * kPerByte) * kPerByte + first % kPerByte;
          if constexpr (S::kPerWord == 4) {
            to[index][vector] = bytes;
          } else if constexpr (S::kPerWord == 2) {
            to[2 * index][vector] = bytes & 0x00ff00ff;
            to[2 * index + 1][vector] =
                W(Vec<uint16_t, 2 * kWidth>(bytes) >> 8);
          } else {
            if (first % kUnit == 0 && column + first == next_start &&
                next_start < end) {
              scales = scale(next_run->block, vector);
              zeros = has_zero_points ? zero(next_run->block, vector) : zeros;
              ++next_run, next_start += run;
            }
            unrolled<4>([&](int byte) QDQ_INLINE_LAMBDA {
              const F steps = cast<float>(byte_of(bytes, byte) - zeros);
              to[first + byte * kPerByte][vector] =
                  W(rounded_to<Stored>(real_value<float>(steps, scales)));
            });
          }
        };
        load_columns<Isa>(
            from, stride, [&](int index, W word) QDQ_INLINE_LAMBDA {
              if constexpr (kHasNibbles) {
                put(8 * index,
                    Isa::shuffle_bytes(table, word & 15 * kEachByte));
                put(8 * index + 1,
                    Isa::shuffle_bytes(table, word >> 4 & 15 * kEachByte));
              } else {
                put(4 * index, word ^ flip);
              }
            });
        from += kLoadBytes;
        to += kPerLoad / S::kPerWord;
        prefetch.lines(ceil_div(kWidth * kLoadBytes, 64));
      }
    }
    shared_prefetch = prefetch;
  }

  QDQ_INLINE void sum_runs(int64_t count) {
    const int64_t per_run = plan_.run / 4;
    const W ones = splat<W>(0x01010101);
    for (int64_t word = 0, run = 0; word < count; ++run) {
      W running[kPanelVectors] = {};
      for (const int64_t end = at_most(word + per_run, count); word < end;
           ++word) {
        unrolled<kPanelVectors>([&](int vector) QDQ_INLINE_LAMBDA {
          running[vector] =
              Dot::add(running[vector], words[word][vector], ones);
        });
      }
      unrolled<kPanelVectors>([&](int vector) QDQ_INLINE_LAMBDA {
        sums[run][vector] = Dot::total(running[vector]);
      });
    }
  }

  const PackedPlan& plan_;
  float* scales_;
  float* zeros_;
  int64_t first_row_ = 0;
};

} // namespace
} // namespace qdq::cpu
