// Multiplies the rows of an input by one panel of the weights after another.
#pragma once

#include "cpu/packed/decoder.h"

namespace qdq::cpu {
namespace {

// Fetches the next panel's memory a little at a time, while this one computes.
struct Prefetch {
  static constexpr int kToL2 = 2;
  const uint8_t* next;

  QDQ_INLINE void advance(int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) {
      __builtin_prefetch(next + at, 0, kToL2);
    }
    next += bytes;
  }

  // Of at most a line.
  QDQ_INLINE void step(int64_t bytes) {
    __builtin_prefetch(next, 0, kToL2);
    next += bytes;
  }
};

// What the loop for one row may be told at compile time.
enum class Case {
  Any,
  InputZero, // The plan has one.
  SumPerLoad, // Each load is a whole sum, and there are no zero points.
};

template <class Isa, class Dot>
class Multiplier {
  using S = Shape<Isa, Dot>;
  using W = Words<Isa>;
  using F = Floats<Isa>;
  using Adder = typename AdderOf<Dot>::type;
  using Sums = W[kPanelVectors];
  static constexpr int kUnitWords = kUnit / S::kPerWord;
  // Floats need no register for their products.
  static constexpr int kTileRows = Isa::kTileRows * (S::kIsFloat ? 3 : 2) / 2;

 public:
  QDQ_INLINE Multiplier(const PackedPlan& plan, float* scratch)
      : plan_(plan), grids_(plan, scratch) {}

  template <bool kHasNibbles, class Stored>
  QDQ_INLINE void run(int64_t first_output) {
    using D = Decoder<Isa, Dot, kHasNibbles, Stored>;
    first_output_ = first_output;
    const bool has_room = grids_.read(plan_, first_output);
    memset(totals_, 0, plan_.rows * sizeof totals_[0]);
    codes_ahead_ = {
        plan_.codes.at(first_output) + S::kPanelRows * plan_.codes.stride};
    scales_ahead_ = {
        plan_.scales.at(first_output) + S::kPanelRows * plan_.scales.stride};
    const int64_t length = plan_.product.weights.length;
    if (plan_.rows == 1 && (plan_.run | length) % D::kColumns == 0) {
      multiply_one_row<kHasNibbles, Stored>(has_room);
    } else {
      tile_pace_ = tile_pace<D>();
      for (begin_ = 0; begin_ < plan_.length; begin_ = end_) {
        end_ = at_most(begin_ + S::kSpan, plan_.length);
        decode_span<D>();
        multiply_rows<kTileRows>(0);
      }
    }
    write(RoundedWeight<Stored>::kFactor);
  }

 private:
  template <int kRows, class Visitor>
  static QDQ_INLINE void each_sum(Visitor visit) {
    unrolled<kRows * kPanelVectors>([&](int index) QDQ_INLINE_LAMBDA {
      visit(index / kPanelVectors, index % kPanelVectors);
    });
  }

  static QDQ_INLINE void add(W& sums, W weights, const uint8_t* inputs) {
    sums = Dot::add(sums, weights, splat<W>(load_bits<int32_t>(inputs)));
    Isa::keep_in_register(sums);
  }

  static QDQ_INLINE W with_ones(W sums, W weights) {
    return Adder::add(sums, weights, splat<W>(0x01010101));
  }

  // How far a whole tile prefetches for each unit. Memory can keep up only if
  // that is spread over all the time that a panel takes.
  template <class D>
  QDQ_INLINE int64_t tile_pace() const {
    const int64_t tiles = at_least<int64_t>(plan_.rows / kTileRows, 1);
    return at_most<int64_t>(
        ceil_div(S::kPanelRows * kUnit / D::kPerByte, tiles), 64);
  }

  // One row uses each word once, so storing it would only cost time.
  template <bool kHasNibbles, class Stored>
  QDQ_INLINE void multiply_one_row(bool scales_have_room) {
    using Any = Decoder<Isa, Dot, kHasNibbles, Stored>;
    using Plain = Decoder<Isa, Dot, kHasNibbles, Stored, true>;
    const PackedWeights& weights = plan_.product.weights;
    if constexpr (S::kPerWord == 4) {
      if (plan_.has_input_zero) {
        return multiply_directly<Any, Case::InputZero>();
      }
    }
    if (weights.zero_points || weights.codebook || !scales_have_room) {
      return multiply_directly<Any, Case::Any>();
    }
    if constexpr (kHasNibbles && S::kPerWord == 4) {
      if (at_most(weights.block, plan_.product.input_block) ==
          Plain::kColumns) {
        return multiply_directly<Plain, Case::SumPerLoad>();
      }
    }
    multiply_directly<Plain, Case::Any>();
  }

  template <class D, Case kCase>
  __attribute__((noinline)) void multiply_directly() {
    constexpr bool kSumsWeights = kCase == Case::InputZero;
    constexpr bool kIsShort = kCase == Case::SumPerLoad;
    // A float's addition takes several cycles, which other sums fill.
    constexpr int kChains = S::kIsFloat ? 4 : 1;
    const PackedPlan plan = plan_;
    const PanelGrids grids = kIsShort ? grids_.without_zero_points() : grids_;
    const int64_t run = kIsShort ? D::kColumns : plan.run;
    const D decoder(plan);
    Prefetch codes_ahead = codes_ahead_, scales_ahead = scales_ahead_;
    const int64_t scale_bytes =
        plan.run < plan.length && plan.runs[0].ends ? 4 * S::kPanelRows : 0;
    const uint8_t* codes = plan.codes.at(first_output_);
    const uint8_t* inputs = plan.arranged;
    F totals[1][kPanelVectors] = {};
    W unfinished[1][kPanelVectors] = {};

    int64_t index = 0;
    for (int64_t left = plan.length; left > 0; left -= run, ++index) {
      const int64_t loads =
          kIsShort ? 1 : uint64_t(at_most(left, run)) / D::kColumns;
      Sums sums[1], weight_sums = {};
      unrolled<kPanelVectors>([&](int vector) QDQ_INLINE_LAMBDA {
        const uint8_t* from = codes + vector * S::kWidth * plan.codes.stride;
        const auto grid = S::kIsFloat ? grids.at(plan.runs[index].block, vector)
                                      : Grid<Isa>{};
        W chains[kChains] = {};
        int64_t load = 0;
        do {
          W of_load{};
          decoder.decode(
              from + load * kLoadBytes,
              [&](int) QDQ_INLINE_LAMBDA { return grid; },
              [&](int word, W weights) QDQ_INLINE_LAMBDA {
                add(chains[word / D::kPerByte % kChains], weights,
                    inputs + (load * D::kWords + word) * 4);
                if constexpr (kSumsWeights) {
                  of_load = with_ones(of_load, weights);
                }
              });
          weight_sums[vector] += Adder::total(of_load);
          codes_ahead.advance(S::kWidth * kLoadBytes);
        } while (++load < loads);
        if constexpr (S::kIsFloat) {
          totals[0][vector] +=
              (F(chains[0]) + F(chains[1])) + (F(chains[2]) + F(chains[3]));
        }
        sums[0][vector] = chains[0];
      });
      if constexpr (!S::kIsFloat) {
        finish_run<1>(
            kIsShort ? WeightRun{plan.runs[index].block, true, true}
                     : plan.runs[index],
            grids, plan.input_runs + index,
            kSumsWeights ? weight_sums : nullptr, sums, unfinished, totals);
      }
      codes += loads * kLoadBytes;
      inputs += loads * D::kWords * 4;
      scales_ahead.advance(kIsShort ? 4 * S::kPanelRows : scale_bytes);
    }
    each_sum<1>([&](int, int vector) QDQ_INLINE_LAMBDA {
      totals_[0][vector] = totals[0][vector];
      unfinished_[0][vector] = unfinished[0][vector];
    });
  }

  template <class D>
  __attribute__((noinline)) void decode_span() {
    const D decoder(plan_);
    const PanelGrids grids = grids_;
    const int64_t run = plan_.run, count = end_ - begin_;
    const WeightRun* runs = plan_.runs + begin_ / run;
    const int run_bits = __builtin_ctzll(run);
    // What the tiles will not fetch.
    const int64_t pace = S::kWidth * kLoadBytes -
        tile_pace_ * (plan_.rows / kTileRows) * D::kColumns / kUnit /
            kPanelVectors;
    Prefetch ahead = codes_ahead_;
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      const uint8_t* from = plan_.codes.at(first_output_ + vector * S::kWidth) +
          begin_ / D::kColumns * kLoadBytes;
      W* to = words_[vector];
      for (int64_t column = 0; column < count; column += D::kColumns) {
        const auto grid_of = [&](int unit) QDQ_INLINE_LAMBDA {
          const int64_t first = at_most(column + unit * kUnit, count - 1);
          return grids.at(runs[first >> run_bits].block, vector);
        };
        decoder.decode(
            from, grid_of,
            [&](int word, W weights) QDQ_INLINE_LAMBDA { to[word] = weights; });
        from += kLoadBytes;
        to += D::kWords;
        ahead.advance(at_least<int64_t>(pace, 0));
      }
    }
    codes_ahead_ = ahead;
    // What follows a row may overflow at its scale, and 0 * inf is NaN.
    const int64_t length = plan_.product.weights.length;
    if (S::kIsFloat && length < end_) {
      for (W* words : words_) {
        memset(words + (length - begin_), 0, (end_ - length) * sizeof(W));
      }
    }
    if (runs[0].ends && end_ - begin_ > run) {
      scales_ahead_.advance(4 * S::kPanelRows * (count >> run_bits));
    }
    if constexpr (S::kPerWord == 4) {
      if (plan_.has_input_zero) {
        sum_weights(count / 4, run / 4);
      }
    }
  }

  QDQ_INLINE void sum_weights(int64_t count, int64_t per_run) {
    for (int64_t word = 0, run = 0; word < count; ++run) {
      Sums running = {};
      for (const int64_t end = at_most(word + per_run, count); word < end;
           word += kUnitWords) {
        each_sum<1>([&](int, int vector) QDQ_INLINE_LAMBDA {
          W of_unit{};
          unrolled<kUnitWords>([&](int at) QDQ_INLINE_LAMBDA {
            of_unit = with_ones(of_unit, words_[vector][word + at]);
          });
          running[vector] += Adder::total(of_unit);
        });
      }
      each_sum<1>([&](int, int vector) QDQ_INLINE_LAMBDA {
        weight_sums_[run][vector] = running[vector];
      });
    }
  }

  template <int kRows>
  QDQ_INLINE void multiply_rows(int64_t row) {
    for (; row + kRows <= plan_.rows; row += kRows) {
      multiply_tile<kRows>(row);
    }
    if constexpr (kRows > 1) {
      multiply_rows<(kRows % 3 == 0 ? kRows / 3 * 2 : kRows / 2)>(row);
    }
  }

  template <int kRows>
  __attribute__((noinline)) void multiply_tile(int64_t first_row) {
    const PanelGrids grids = grids_;
    const int64_t rows = plan_.rows;
    const int64_t run = S::kIsFloat ? S::kSpan : plan_.run;
    const int64_t first_run = begin_ >> __builtin_ctzll(run);
    const uint8_t* inputs = plan_.arranged +
        (begin_ / S::kSpan * rows + first_row) * S::kSpanWords * 4;
    const W* words = words_[0];
    const WeightRun* runs = plan_.runs + first_run;
    const InputRun* input_runs =
        plan_.input_runs + first_run * rows + first_row;
    const Sums* weight_sums = plan_.has_input_zero ? weight_sums_ : nullptr;
    Prefetch ahead = codes_ahead_;
    const int64_t pace = tile_pace_;

    for (int64_t left = end_ - begin_; left > 0; left -= run) {
      Sums sums[kRows] = {};
      int64_t units = uint64_t(at_most(left, run)) / kUnit;
      do {
        unrolled<kUnitWords>([&](int word) QDQ_INLINE_LAMBDA {
          each_sum<kRows>([&](int row, int vector) QDQ_INLINE_LAMBDA {
            add(sums[row][vector], words[vector * S::kSpanWords + word],
                inputs + (row * S::kSpanWords + word) * 4);
          });
        });
        inputs += kUnitWords * 4;
        words += kUnitWords;
        if constexpr (kRows == kTileRows) {
          ahead.step(pace);
        }
      } while (--units > 0);
      if constexpr (S::kIsFloat) {
        each_sum<kRows>([&](int row, int vector) QDQ_INLINE_LAMBDA {
          totals_[first_row + row][vector] += F(sums[row][vector]);
        });
      } else {
        finish_run<kRows>(
            *runs++, grids, input_runs, weight_sums ? *weight_sums++ : nullptr,
            sums, unfinished_ + first_row, totals_ + first_row);
        input_runs += rows;
      }
    }
    codes_ahead_ = ahead;
  }

  // Takes out what the two zeros have added. Where a sum ends, scales it.
  template <int kRows>
  static QDQ_INLINE void finish_run(
      WeightRun run,
      const PanelGrids<Isa, Dot>& grids,
      const InputRun* inputs,
      const W* weight_sums,
      Sums* sums,
      Sums* unfinished,
      F (*totals)[kPanelVectors]) {
    using U = Like<uint32_t, W>; // The parts may wrap around, but not the sum.
    const auto take_off = [&](auto term) QDQ_INLINE_LAMBDA {
      each_sum<kRows>([&](int row, int vector) QDQ_INLINE_LAMBDA {
        sums[row][vector] = W(U(sums[row][vector]) - U(term(row, vector)));
      });
    };
    each_sum<kRows>([&](int row, int vector) QDQ_INLINE_LAMBDA {
      sums[row][vector] = Dot::total(sums[row][vector]);
    });
    if (grids.has_zero_points()) {
      take_off([&](int row, int vector) QDQ_INLINE_LAMBDA {
        return grids.zero(run.block, vector) * inputs[row].steps;
      });
    } else {
      take_off([&](int row, int)
                   QDQ_INLINE_LAMBDA { return splat<W>(inputs[row].steps); });
    }
    if (weight_sums) {
      take_off([&](int row, int vector) QDQ_INLINE_LAMBDA {
        return weight_sums[vector] * inputs[row].zero;
      });
    }
    if (!run.starts) {
      each_sum<kRows>([&](int row, int vector) QDQ_INLINE_LAMBDA {
        sums[row][vector] += unfinished[row][vector];
      });
    }
    if (!run.ends) {
      return each_sum<kRows>([&](int row, int vector) QDQ_INLINE_LAMBDA {
        unfinished[row][vector] = sums[row][vector];
      });
    }
    each_sum<kRows>([&](int row, int vector) QDQ_INLINE_LAMBDA {
      const F scale = grids.scale(run.block, vector) * inputs[row].scale;
      totals[row][vector] += cast<float>(sums[row][vector]) * scale;
    });
  }

  __attribute__((noinline)) void write(float factor) {
    const PackedProduct& product = plan_.product;
    const int64_t outputs = product.weights.rows;
    const int64_t count =
        at_most<int64_t>(outputs - first_output_, S::kPanelRows);
    const auto start = [&](int64_t row) QDQ_INLINE_LAMBDA {
      return (plan_.first_row + row) * outputs + first_output_;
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
          const F total = totals_[row][step.element / S::kWidth] * factor;
          step.write(
              output, bias ? total + step.read(bias + first_output_) : total);
        });
      }
    });
  }

  W words_[kPanelVectors][S::kSpanWords];
  Sums weight_sums_[S::kSpan / kUnit]; // Of each run, if the input has a zero.
  F totals_[kMostInputRows][kPanelVectors];
  Sums unfinished_[kMostInputRows];
  const PackedPlan& plan_;
  PanelGrids<Isa, Dot> grids_;
  int64_t first_output_ = 0;
  int64_t begin_ = 0, end_ = 0; // The span's columns.
  int64_t tile_pace_ = 0;
  Prefetch codes_ahead_{}, scales_ahead_{};
};

} // namespace
} // namespace qdq::cpu
