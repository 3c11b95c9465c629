// Steps through a Tile a vector at a time.
#pragma once

#include <utility>

#include "core/layout.h"
#include "core/storage.h"
#include "cpu/tile.h"

namespace qdq::cpu {
namespace {

// Where a vector is, and how much of it belongs to the current run or row.
// Lanes past `used` are still read and written while they are in the tile: what
// comes next overwrites them, and that is far cheaper than a partial store.
template <class V, bool kIsTail>
struct Step {
  static constexpr bool kIsWhole = !kIsTail;

  int64_t element;
  int64_t offset; // From the start of the run or row.
  int64_t used;
  bool at_edge; // A whole vector would reach outside the tile.

  template <class Stored>
  QDQ_INLINE V read(const Stored* data) const {
    data += element;
    Stored padded[kLanes<V>];
    if (kIsTail && at_edge) {
      memset(padded, 0, sizeof padded);
      memcpy(padded, data, used * sizeof(Stored));
      data = padded;
    }
    return load<V>(data);
  }

  template <class Stored>
  QDQ_INLINE void write(Stored* data, V v) const {
    Stored padded[kLanes<V>];
    const bool is_partial = kIsTail && at_edge;
    store(is_partial ? padded : data + element, v);
    if (is_partial) {
      memcpy(data + element, padded, used * sizeof(Stored));
    }
  }

  template <class Stored>
  QDQ_INLINE void prefetch(const Stored* data, int64_t elements_ahead) const {
    __builtin_prefetch(data + element + elements_ahead);
  }

  QDQ_INLINE V zero_unused(V v) const {
    if constexpr (kIsTail) {
      static constexpr Scalar<V> kLaneIndex[kMostLanes] = {
          0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      return load<V>(kLaneIndex) < splat<V>(used) ? v : V{};
    }
    return v;
  }
};

// Order::source(lane, lanes) is the index of each result among the lanes of a
// and then b.
template <class Order, class V, int... kLane>
QDQ_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(a, b, Order::source(kLane, kLanes<V>)...);
#else // GCC 11 has only this form, which Clang lacks.
  using Index = Scalar<decltype(a == b)>;
  return __builtin_shuffle(
      a, b, Like<Index, V>{Index(Order::source(kLane, kLanes<V>))...});
#endif
}

template <class Order, class V>
QDQ_INLINE V shuffle(V a, V b) {
  return shuffle<Order>(a, b, std::make_integer_sequence<int, kLanes<V>>{});
}

// Merges a vector's lanes, half onto half.
template <class V, class Merge>
QDQ_INLINE Scalar<V> merge_lanes(V v, Merge merge) {
  if constexpr (kLanes<V> == 1) {
    return v;
  } else {
    const auto halves = reinterpret<Halves<V>>(v);
    return merge_lanes(merge(halves.low, halves.high), merge);
  }
}

// Far enough ahead to cover the latency of memory.
constexpr int64_t kPrefetchBytes = 2048;

// Whether every whole vector of the tile starts at a multiple of kMostLanes.
QDQ_INLINE bool is_aligned(const Tile& tile) {
  const int64_t pitches = tile.stride > 1 ? tile.stride | tile.columns
      : tile.bands > 1                    ? tile.band | tile.depth
                                          : 0;
  return (tile.start | pitches) % kMostLanes == 0;
}

#define QDQ_INLINE_LAMBDA __attribute__((always_inline))

// Elements start..start + count, in memory that is ours up to `limit`.
template <class V, class Visitor>
QDQ_INLINE void walk_vectors(
    int64_t start, int64_t count, int64_t limit, Visitor visit) {
  constexpr int64_t kWidth = kLanes<V>;
  int64_t offset = 0;
  for (; offset + kWidth <= count; offset += kWidth) {
    visit(Step<V, false>{start + offset, offset, kWidth, false});
  }
  if (offset < count) {
    const int64_t element = start + offset;
    const bool at_edge = element + kWidth > limit;
    visit(Step<V, true>{element, offset, count - offset, at_edge});
  }
}

// Calls visit(band's index, first element, rows).
template <class Visitor>
QDQ_INLINE void walk_bands(const Tile& tile, Visitor visit) {
  int64_t element = tile.start;
  int64_t rows_left = tile.depth - tile.first_row;
  for (int64_t band = 0; band < tile.bands; ++band) {
    const int64_t rows = at_most(tile.band, rows_left);
    visit(band, element, rows);
    element += rows * tile.stride;
    rows_left = rows < rows_left ? rows_left - rows : tile.depth;
  }
}

// A Short run is a few vectors, of which even the last is all in the tile. A
// Whole one is a multiple of kMostLanes.
enum class Run { Any, Short, Whole };

// Calling it visits each vector of a run.
template <class V, Run kRun>
struct RunWalk {
  static constexpr bool kIsShort = kRun == Run::Short;

  int64_t start;
  int64_t count;
  int64_t limit;

  QDQ_INLINE void skip(int64_t elements) {
    start += elements;
    count -= elements;
  }

  template <class Visitor>
  QDQ_INLINE void operator()(Visitor visit) const {
    if constexpr (kIsShort) {
      const int64_t used = (count - 1) % kLanes<V> + 1;
      int64_t offset = 0;
      for (; offset + kLanes<V> < count; offset += kLanes<V>) {
        visit(Step<V, false>{start + offset, offset, kLanes<V>, false});
      }
      visit(Step<V, true>{start + offset, offset, used, false});
    } else if constexpr (kRun == Run::Whole) {
      for (int64_t done = 0; done < count; done += kMostLanes) {
#pragma GCC unroll 8
        for (int lane = 0; lane < kMostLanes; lane += kLanes<V>) {
          const int64_t offset = done + lane;
          visit(Step<V, false>{start + offset, offset, kLanes<V>, false});
        }
      }
    } else {
      walk_vectors<V>(start, count, limit, visit);
    }
  }
};

// Calls visit(slot, RunWalk) for each run of a tile. The general loop costs
// more than the work of a short run or block, so those may have simpler ones.
template <class V, int kShortBelow, bool kHasWholeLoop, class Visitor>
QDQ_INLINE void walk_runs(const Tile& tile, bool may_be_short, Visitor visit) {
  Tile rest = tile;
  const auto walk_equal_runs = [&]<Run kRun>(int64_t runs) QDQ_INLINE_LAMBDA {
    for (int64_t slot = 0; slot < runs; ++slot) {
      const int64_t start = tile.start + slot * tile.band;
      visit(slot, RunWalk<V, kRun>{start, tile.band, tile.end});
    }
    rest.start += runs * tile.band;
    rest.bands -= runs;
  };
  if constexpr (kHasWholeLoop) {
    if (tile.band % kMostLanes == 0 && tile.depth % tile.band == 0) {
      return walk_equal_runs.template operator()<Run::Whole>(tile.bands);
    }
  }
  if constexpr (kShortBelow > 0) {
    if (may_be_short && tile.band < kShortBelow &&
        tile.depth % tile.band == 0) {
      const int64_t near_edge = ceil_div(kLanes<V>, tile.band);
      walk_equal_runs.template operator()<Run::Short>(
          at_least<int64_t>(tile.bands - near_edge, 0));
    }
  }
  const int64_t done = tile.bands - rest.bands;
  walk_bands(
      rest, [&](int64_t band, int64_t start, int64_t count) QDQ_INLINE_LAMBDA {
        visit(done + band, RunWalk<V, Run::Any>{start, count, tile.end});
      });
}

// Calls visit(first slot, step) for each vector of a tile of columns.
template <class V, class Visitor>
QDQ_INLINE void walk_columns(const Tile& tile, Visitor visit) {
  walk_bands(
      tile, [&](int64_t band, int64_t start, int64_t rows) QDQ_INLINE_LAMBDA {
        for (; rows > 0; --rows, start += tile.stride) {
          const int64_t limit =
              tile.columns == tile.stride ? tile.end : start + tile.columns;
          walk_vectors<V>(
              start, tile.columns, limit, [&](auto step) QDQ_INLINE_LAMBDA {
                visit(band * tile.columns + step.offset, step);
              });
        }
      });
}

} // namespace
} // namespace qdq::cpu
