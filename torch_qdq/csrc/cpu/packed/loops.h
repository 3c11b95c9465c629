// Products with packed weights, for an Isa that has:
//
//   kTileRows                      rows of the input whose sums fit registers
//   load_pieces<W>(first, stride)  16 bytes from each of several rows
//   shuffle_bytes(table, indices)  within each 16 bytes
//   multiply_pairs(a, b)           the sums of two products of int16
//   multiply_add(a, b, c)          with one rounding if kFusesMultiplyAdd
//   keep_in_register(sums)         or the compiler reorders sums, and spills
#pragma once

#include "cpu/packed/inputs.h"
#include "cpu/packed/multiplier.h"

namespace qdq::cpu {
namespace {

template <class Isa, class Dot>
void multiply_panels(
    const PackedPlan& plan, int64_t begin, int64_t end, float* scratch) {
  using S = Shape<Isa, Dot>;
  Multiplier<Isa, Dot> multiplier(plan, scratch);
  const auto run = [&]<class Stored>() {
    for (int64_t panel = begin; panel < end; ++panel) {
      plan.product.weights.has_nibbles
          ? multiplier.template run<true, Stored>(panel * S::kPanelRows)
          : multiplier.template run<false, Stored>(panel * S::kPanelRows);
    }
  };
  if constexpr (S::kIsFloat) {
    if (plan.product.dtype == DType::BFloat16) {
      return run.template operator()<BFloat16>();
    }
    if (plan.product.dtype == DType::Float16) {
      return run.template operator()<Float16>();
    }
  }
  run.template operator()<float>();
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

template <bool kHasNibbles, bool kHasCodebook>
QDQ_INLINE void unpack_levels(
    PackedWeights weights,
    const uint8_t* __restrict codes,
    int64_t count,
    float* __restrict levels) {
  constexpr int kPerByte = kHasNibbles ? 2 : 1;
  // As constants, so that the loop is vectorized.
  weights.has_nibbles = kHasNibbles;
  weights.codebook = kHasCodebook ? weights.codebook : nullptr;
  for (int64_t byte = 0; byte < ceil_div(count, kPerByte); ++byte) {
    for (int at = 0; at < kPerByte; ++at) {
      levels[byte * kPerByte + at] =
          weights.level(weights.bits_at(codes + byte, at));
    }
  }
}

template <class Isa>
void dequantize_rows(
    const PackedDequantization& job, int64_t begin, int64_t end) {
  constexpr int64_t kPiece = 2048;
  const PackedWeights weights = job.weights;
  float levels[kPiece + kMostLanes] = {};
  const auto unpack = [&]<bool kHasNibbles>(
                          int64_t row, int64_t first, int64_t count) {
    const uint8_t* codes =
        weights.codes + row * weights.row_bytes() + (first >> kHasNibbles);
    weights.codebook
        ? unpack_levels<kHasNibbles, true>(weights, codes, count, levels)
        : unpack_levels<kHasNibbles, false>(weights, codes, count, levels);
  };
  visit_float(job.dtype, [&]<class Stored>() {
    using T = WorkingType<Stored>;
    using V = Vec<T, Isa::kBytes / sizeof(T)>;
    for (int64_t row = begin; row < end; ++row) {
      int64_t group = row * weights.scales_per_row, block_end = weights.block;
      for (int64_t first = 0; first < weights.length; first += kPiece) {
        const int64_t count = at_most(weights.length - first, kPiece);
        weights.has_nibbles
            ? unpack.template operator()<true>(row, first, count)
            : unpack.template operator()<false>(row, first, count);
        auto* output =
            static_cast<Stored*>(job.output) + row * weights.length + first;
        for (int64_t at = 0, stop; at < count; at = stop) {
          if (first + at == block_end) {
            ++group, block_end += weights.block;
          }
          stop = at_most(block_end - first, count);
          const auto grid = weights.grid<V>(group);
          walk_vectors<V>(
              at, stop - at, count, [&](auto step) QDQ_INLINE_LAMBDA {
                step.write(
                    output,
                    DequantizeAffine{}.apply<T>(grid, step.read(levels)));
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
