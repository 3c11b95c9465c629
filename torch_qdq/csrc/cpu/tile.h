#pragma once

#include <cstdint>

namespace qdq::cpu {

// No instruction set has more lanes. Cuts fall on multiples of it, whichever
// set runs, so that sums are taken in the same order on all of them.
constexpr int64_t kMostLanes = 16;

// Below this length, partly filled vectors are a large part of the work.
constexpr int64_t kShortRun = 32;

// Wider rows are cut into strips. Strips much narrower than this would defeat
// the hardware's prefetching.
constexpr int64_t kMostSlots = 4096;

// A batch of bands stays in the L2 cache between observing and applying.
constexpr int64_t kBatchElements = 16384;

// A pass over this much leaves nothing useful in the cache, so its output is
// written around it, which saves reading each line first.
constexpr int64_t kStreamingBytes = 32 << 20;

// A piece of a Layout for one call of a loop: consecutive bands, or part of
// one.
struct Tile {
  int64_t start; // The first element.
  int64_t end; // Past the last row.
  int64_t bands;
  int64_t band; // Rows in a band, unless the slab ends sooner.
  int64_t depth; // Rows in a slab.
  int64_t first_row; // Within its slab.
  int64_t columns;
  int64_t stride; // From row to row; 1 for runs.
  // Where its input times the Factors waits between observing and applying. If
  // null, that is in the output.
  void* products = nullptr;
};

} // namespace qdq::cpu
