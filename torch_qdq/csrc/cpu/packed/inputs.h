// Quantizes a row of the input, and lays it out as the panels have their words.
#pragma once

#include "cpu/packed/dots.h"

namespace qdq::cpu {
namespace {

// Decoding takes the even nibbles of a word and then the odd ones, and widening
// does the same to bytes.
template <bool kHasNibbles, bool kIsWidened>
struct DecodedOrder {
  static constexpr int source(int lane, int) {
    if (kIsWidened) {
      lane = lane / 4 * 4 + lane % 2 * 2 + lane % 4 / 2;
    }
    return kHasNibbles ? lane / 8 * 8 + lane % 4 * 2 + lane % 8 / 4 : lane;
  }
};

template <class F, class Stored>
QDQ_INLINE void widen_row(const Stored* from, int64_t count, float* to) {
  walk_vectors<F>(0, count, count, [&](auto step) QDQ_INLINE_LAMBDA {
    store(to + step.element, step.read(from));
  });
}

template <class Isa, class Dot>
void quantize_row(
    const PackedPlan& plan,
    int64_t row,
    const float* floats,
    typename Dot::Value* values) {
  using F = Floats<Isa>;
  const PackedProduct& product = plan.product;
  const FakeQuantizeDynamic fitter = product.quantizer;
  const QuantizeAffine quantizer{fitter.affine};
  const int32_t weight_offset =
      product.weights.zero_points ? 1 : plan.coding.offset - Dot::kWeightShift;
  const bool takes_codes = product.takes_codes();
  const int64_t block = product.input_block < product.weights.length
      ? product.input_block
      : plan.length;
  InputRun* run = plan.input_runs + row;

  for (int64_t begin = 0; begin < plan.length; begin += block) {
    const int64_t end = at_most(begin + block, plan.length);
    Fitted<float> grid{product.input_scale, float(product.input_zero_point)};
    if (product.grid == InputGrid::Fitted) {
      F lo{}, hi{};
      for (int64_t at = begin; at < end; at += kLanes<F>) {
        observe(load<F>(floats + at), lo, hi);
      }
      grid = fitter.fit(
          merge_lanes(lo, Lower{}), merge_lanes(hi, Higher{}), 1.0f, 0.0f);
    }
    const auto group =
        quantizer.derive<float>(splat<F>(grid.first), splat<F>(grid.second));
    const float base = sizeof *values == 1 ? plan.middle_code : grid.second;
    // A code has no NaN, so the scale passes it on.
    Words<Isa> has_nan{};
    for (int64_t at = begin; at < end; run += plan.rows) {
      F steps{};
      for (const int64_t stop = at_most(at + plan.run, end); at < stop;
           at += kLanes<F>) {
        const F x = load<F>(floats + at);
        const F codes = takes_codes ? x : quantizer.apply<float>(group, x);
        has_nan |= ~is_number(x);
        steps += codes - group.zero_point;
        store(values + at, codes - base);
      }
      const bool is_lost = merge_lanes(has_nan, Lower{}) < 0;
      *run = {
          is_lost ? NAN : grid.first, int32_t(grid.second - base),
          int32_t(merge_lanes(steps, Plus{})) * weight_offset};
    }
  }
}

template <class Isa, class Dot>
void arrange_row(const PackedPlan& plan, int64_t row, float* scratch) {
  using S = Shape<Isa, Dot>;
  using Value = typename Dot::Value;
  const PackedProduct& product = plan.product;
  const int64_t length = product.weights.length;
  visit_any(product.dtype, [&]<class Stored>() {
    if constexpr (sizeof(Stored) <= 4) {
      const auto* input = static_cast<const Stored*>(product.input);
      widen_row<Floats<Isa>>(
          input + (plan.first_row + row) * length, length, scratch);
    }
  });
  // Whatever follows a row of the weights is multiplied by zero.
  for (int64_t at = length; at < plan.length; ++at) {
    scratch[at] = product.takes_codes() ? product.input_zero_point : 0;
  }

  auto* values = reinterpret_cast<Value*>(scratch);
  if constexpr (!S::kIsFloat) {
    values = reinterpret_cast<Value*>(scratch + plan.length);
    quantize_row<Isa, Dot>(plan, row, scratch, values);
  }
  using Piece = Vec<Value, 16 / sizeof(Value)>;
  constexpr bool kIsWidened = sizeof(Value) == 2;
  const bool has_nibbles = product.weights.has_nibbles;
  auto* to = reinterpret_cast<Value*>(plan.arranged) + row * S::kSpan;
  for (int64_t begin = 0; begin < plan.length; begin += S::kSpan) {
    const int64_t count = at_most<int64_t>(plan.length - begin, S::kSpan);
    for (int64_t at = 0; at < count; at += kLanes<Piece>) {
      Piece piece = load_bits<Piece>(values + begin + at);
      if constexpr (!S::kIsFloat) {
        piece = has_nibbles
            ? shuffle<DecodedOrder<true, kIsWidened>>(piece, piece)
            : shuffle<DecodedOrder<false, kIsWidened>>(piece, piece);
      }
      memcpy(to + at, &piece, sizeof piece);
    }
    to += plan.rows * S::kSpan;
  }
}

} // namespace
} // namespace qdq::cpu
