// Products with packed weights, for an Isa that has:
//
//   kTileRows                      rows of the input whose sums fit registers
//   load_pieces<W>(first, stride)  16 bytes from each of several rows
//   shuffle_bytes(table, indices)  within each 16 bytes
//   multiply_pairs(a, b)           the sums of two products of int16
//   multiply_add(a, b, c)
#pragma once

#include "cpu/packed/inputs.h"
#include "cpu/packed/panel.h"

namespace qdq::cpu {
namespace {

template <class Isa, class Dot>
class Multiplier : Shape<Isa, Dot> {
  using S = Shape<Isa, Dot>;
  using W = Words<Isa>;
  using F = Floats<Isa>;

 public:
  QDQ_INLINE Multiplier(const PackedPlan& plan, float* scratch)
      : plan_(plan), panel_(plan, scratch) {}

  QDQ_INLINE void run(int64_t first_output) {
    const int64_t next = first_output + S::kPanelRows;
    const bool has_next = next < plan_.product.weights.rows;
    const auto of_next = [&](PaddedRows rows) QDQ_INLINE_LAMBDA {
      const uint8_t* first = has_next ? rows.at(next) : nullptr;
      return Prefetch{
          first, has_next ? first + S::kPanelRows * rows.stride : first};
    };
    prefetch_ = of_next(plan_.codes);
    Prefetch scales = of_next(plan_.scales), nothing{};
    const bool is_mostly_decoding = plan_.rows < 2 * Isa::kTileRows;

    panel_.start(first_output);
    memset(totals_, 0, plan_.rows * sizeof totals_[0]);
    for (begin_ = 0; begin_ < plan_.length; begin_ = end_) {
      end_ = at_most(begin_ + S::kSpan, plan_.length);
      panel_.decode(begin_, end_, is_mostly_decoding ? prefetch_ : nothing);
      scales.lines(ceil_div(S::kSpan * S::kPanelRows * 4, 64 * plan_.run));
      multiply_rows<Isa::kTileRows>(0);
    }
    write(first_output);
  }

 private:
  template <int kRows>
  QDQ_INLINE void multiply_rows(int64_t row) {
    for (; row + kRows <= plan_.rows; row += kRows) {
      multiply_tile<kRows>(row);
    }
    if constexpr (kRows > 1) {
      multiply_rows<kRows / 2>(row);
    }
  }

  template <int kRows, class Visitor>
  static QDQ_INLINE void each_sum(Visitor visit) {
    unrolled<kRows * kPanelVectors>([&](int index) QDQ_INLINE_LAMBDA {
      visit(index / kPanelVectors, index % kPanelVectors);
    });
  }

  template <int kRows>
  __attribute__((noinline)) void multiply_tile(int64_t first_row) {
    constexpr int kUnitWords = kUnit / S::kPerWord;
    // A few rows have too few sums to hide the latency of a float's addition.
    constexpr int kChains = S::kIsFloat && kRows < 4 ? 4 / kRows : 1;
    const uint8_t* inputs = plan_.arranged +
        (begin_ / S::kSpan * plan_.rows + first_row) * S::kSpanWords * 4;
    const auto* words = panel_.words;
    const int64_t run = S::kIsFloat ? S::kSpan : plan_.run;
    const int64_t first_run = begin_ / run;
    Prefetch prefetch = prefetch_;

    for (int64_t left = end_ - begin_, index = 0; left > 0;
         left -= run, ++index) {
      W sums[kChains][kRows][kPanelVectors] = {};
      for (int64_t units = at_most(left, run) / kUnit; units > 0; --units) {
        unrolled<kUnitWords>([&](int word) QDQ_INLINE_LAMBDA {
          each_sum<kRows>([&](int row, int vector) QDQ_INLINE_LAMBDA {
            const W input = splat<W>(
                load_bits<int32_t>(inputs + (row * S::kSpanWords + word) * 4));
            W& sum = sums[word % kChains][row][vector];
            sum = Dot::add(sum, words[word][vector], input);
          });
        });
        inputs += kUnitWords * 4;
        words += kUnitWords;
        if constexpr (kRows == Isa::kTileRows) {
          prefetch.lines(1);
        }
      }
      if constexpr (S::kIsFloat) {
        unrolled<kChains>([&](int chain) QDQ_INLINE_LAMBDA {
          each_sum<kRows>([&](int row, int vector) QDQ_INLINE_LAMBDA {
            totals_[first_row + row][vector] += F(sums[chain][row][vector]);
          });
        });
      } else {
        finish_run<kRows>(sums[0], first_row, first_run + index, index);
      }
    }
    prefetch_ = prefetch;
  }

  // Takes out what the two zeros have added. Where a sum ends, scales it.
  template <int kRows>
  QDQ_INLINE void finish_run(
      W (&sums)[kRows][kPanelVectors],
      int64_t first_row,
      int64_t index,
      int64_t index_in_span) {
    using U = Like<uint32_t, W>; // The parts may wrap around, but not the sum.
    const WeightRun run = plan_.runs[index];
    const InputRun* inputs = plan_.input_runs + index * plan_.rows + first_row;
    const auto add = [&](auto term) QDQ_INLINE_LAMBDA {
      each_sum<kRows>([&](int row, int vector) QDQ_INLINE_LAMBDA {
        sums[row][vector] = W(U(sums[row][vector]) + U(term(row, vector)));
      });
    };
    each_sum<kRows>([&](int row, int vector) QDQ_INLINE_LAMBDA {
      sums[row][vector] = Dot::total(sums[row][vector]);
    });
    if (plan_.product.weights.zero_points) {
      add([&](int row, int vector) QDQ_INLINE_LAMBDA {
        return -(panel_.zero(run.block, vector) * inputs[row].steps);
      });
    } else {
      add([&](int row, int)
              QDQ_INLINE_LAMBDA { return -splat<W>(inputs[row].steps); });
    }
    if (plan_.has_input_zero) {
      add([&](int row, int vector) QDQ_INLINE_LAMBDA {
        return -(panel_.sums[index_in_span][vector] * inputs[row].zero);
      });
    }
    if (!run.starts) {
      add([&](int row, int vector) QDQ_INLINE_LAMBDA {
        return unfinished_[first_row + row][vector];
      });
    }
    if (!run.ends || plan_.product.takes_codes()) {
      return each_sum<kRows>([&](int row, int vector) QDQ_INLINE_LAMBDA {
        unfinished_[first_row + row][vector] = sums[row][vector];
      });
    }
    each_sum<kRows>([&](int row, int vector) QDQ_INLINE_LAMBDA {
      const F scale = panel_.scale(run.block, vector) * inputs[row].scale;
      totals_[first_row + row][vector] +=
          cast<float>(sums[row][vector]) * scale;
    });
  }

  QDQ_INLINE void write(int64_t first_output) {
    const PackedProduct& product = plan_.product;
    const int64_t outputs = product.weights.rows;
    const int64_t count =
        at_most<int64_t>(outputs - first_output, S::kPanelRows);
    const auto start = [&](int64_t row) QDQ_INLINE_LAMBDA {
      return (plan_.first_row + row) * outputs + first_output;
    };
    if (product.takes_codes()) {
      for (int64_t row = 0; row < plan_.rows; ++row) {
        auto* output = static_cast<int32_t*>(product.output);
        memcpy(output + start(row), unfinished_[row], count * 4);
      }
      return;
    }
    visit_float(product.dtype, [&]<class Stored>() {
      const auto* bias = static_cast<const Stored*>(product.bias);
      for (int64_t row = 0; row < plan_.rows; ++row) {
        auto* output = static_cast<Stored*>(product.output) + start(row);
        walk_vectors<F>(0, count, count, [&](auto step) QDQ_INLINE_LAMBDA {
          const F total = totals_[row][step.element / S::kWidth];
          step.write(
              output, bias ? total + step.read(bias + first_output) : total);
        });
      }
    });
  }

  const PackedPlan& plan_;
  Panel<Isa, Dot> panel_;
  F totals_[kMostInputRows][kPanelVectors];
  W unfinished_[kMostInputRows][kPanelVectors];
  int64_t begin_ = 0, end_ = 0; // The span's columns.
  Prefetch prefetch_{};
};

template <class Isa, class Dot>
void multiply_panels(
    const PackedPlan& plan, int64_t begin, int64_t end, float* scratch) {
  Multiplier<Isa, Dot> multiplier(plan, scratch);
  for (int64_t panel = begin; panel < end; ++panel) {
    multiplier.run(panel * Shape<Isa, Dot>::kPanelRows);
  }
}

template <class Isa, class Dot, class... Slower>
PackedLoops first_that_fits(
    InOrder<Dot, Slower...>, int32_t highest, int32_t reach) {
  using S = Shape<Isa, Dot>;
  const int64_t longest = Dot::longest_run(highest, reach);
  if constexpr (sizeof...(Slower) > 0) {
    if (longest < kUnit) {
      return first_that_fits<Isa>(InOrder<Slower...>{}, highest, reach);
    }
  }
  int64_t run = S::kSpan;
  while (run > longest) {
    run /= 2;
  }
  return {
      S::kPanelRows,
      S::kSpan,
      sizeof(typename S::Value),
      run,
      arrange_row<Isa, Dot>,
      multiply_panels<Isa, Dot>};
}

template <class Isa, class... Dots>
PackedLoops packed_loops_for(int32_t highest, int32_t reach) {
  if (reach == 0) {
    return first_that_fits<Isa>(InOrder<FloatDot<Isa>>{}, highest, reach);
  }
  return first_that_fits<Isa>(
      InOrder<Dots..., WidenedDot<Isa>>{}, highest, reach);
}

template <class Isa>
void dequantize_rows(
    const PackedDequantization& job, int64_t begin, int64_t end) {
  constexpr int64_t kPiece = 2048;
  const PackedWeights weights = job.weights;
  float levels[kPiece + kMostLanes] = {};
  visit_float(job.dtype, [&]<class Stored>() {
    using T = WorkingType<Stored>;
    using V = Vec<T, Isa::kBytes / sizeof(T)>;
    for (int64_t row = begin; row < end; ++row) {
      int64_t group = row * weights.scales_per_row, block_end = weights.block;
      for (int64_t first = 0; first < weights.length; first += kPiece) {
        const int64_t count = at_most(weights.length - first, kPiece);
        const uint8_t* codes = weights.codes + row * weights.row_bytes();
        if (weights.has_nibbles) {
          for (int64_t at = 0; at < (count + 1) / 2; ++at) {
            levels[2 * at] =
                weights.level(weights.bits_at(codes + first / 2 + at, 0));
            levels[2 * at + 1] =
                weights.level(weights.bits_at(codes + first / 2 + at, 1));
          }
        } else {
          for (int64_t at = 0; at < count; ++at) {
            levels[at] = weights.level(codes[first + at]);
          }
        }
        auto* output =
            static_cast<Stored*>(job.output) + row * weights.length + first;
        for (int64_t at = 0, stop; at < count; at = stop) {
          if (first + at == block_end) {
            ++group, block_end += weights.block;
          }
          stop = at_most(block_end - first, count);
          walk_vectors<V>(
              at, stop - at, count, [&](auto step) QDQ_INLINE_LAMBDA {
                step.write(output, weights.real<T>(step.read(levels), group));
              });
        }
      }
    }
  });
}

// `Dots` are the Isa's own for bytes, the fastest first.
template <class Isa, class... Dots>
constexpr PackedKernels kPackedKernels{
    packed_loops_for<Isa, Dots...>, dequantize_rows<Isa>};

} // namespace
} // namespace qdq::cpu
