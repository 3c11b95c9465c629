// How threads share a Layout. It depends on the layout alone and not on the
// card, so sums are taken in the same order everywhere.
#pragma once

#include "core/layout.h"
#include "cuda/launch.h"

namespace qdq::cuda {

// Elements that a thread moves at once: 16 bytes of the widest operand. The
// narrower ones take less, which keeps a warp's accesses to each contiguous.
constexpr int kPackBytes = 16;

// Packs that a thread loads before it uses the first, to hide the latency.
constexpr int packs_in_flight(int pack_size) {
  return pack_size > 4 ? 2 : 4;
}

enum class Reduction { None, Range, Sum };

struct Interval {
  int64_t begin;
  int64_t end;
};

// What the two kernels' plans have in common. It is a member of each and not a
// base, for the reason given at start() in platform.cuh.
struct Plan {
  Grid grid;
  int64_t bands;
  int64_t bands_per_slab; // 1 unless slabs end in a short band.
  int64_t depth;
  int64_t band;
  int64_t groups;
  int64_t slices; // Pieces of a group that are worked on independently.
  int64_t parts; // Results that a reduction then has for each group.

  // Where a reduction puts them: [parts][groups] sums, or [parts][2][groups]
  // lows and highs. A range with nowhere to go is applied at once.
  double* results = nullptr;
  bool observes = false;

  QDQ_INLINE Interval rows_of(int64_t band_index) const {
    if (bands_per_slab == 1) {
      return {band_index * band, (band_index + 1) * band};
    }
    const int64_t slab = band_index / bands_per_slab;
    const int64_t row = (band_index - slab * bands_per_slab) * band;
    return {slab * depth + row, slab * depth + at_most(row + band, depth)};
  }
};

// A *team* of threads takes one slice of a group. In each *visit* it moves one
// chunk of one repeat of the run.
struct RunPlan {
  Plan common;
  int team_shift; // A team is 2^shift threads: part of a warp, or the block.
  int64_t repeat_stride;
  int64_t chunks;
  int64_t visits;
  int64_t visits_per_slice;
};

// A thread keeps one pack of columns, and takes every slices-th row of a band.
struct ColumnPlan {
  Plan common;
  int64_t width;
  int64_t fold; // Rows seen as one, to make a whole number of packs.
  int64_t packs; // In a folded row.
};

RunPlan plan_runs(const Layout& layout, int pack_size, Reduction reduction);

ColumnPlan plan_columns(
    const Layout& layout, int pack_size, Reduction reduction);

} // namespace qdq::cuda
