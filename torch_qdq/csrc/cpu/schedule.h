// Cuts a Layout into tasks for threads, and tasks into tiles for loops.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/layout.h"
#include "cpu/tile.h"

namespace qdq::cpu {

// Less work than this is not worth a thread.
constexpr int64_t kGrain = 32768;

struct Interval {
  int64_t begin;
  int64_t end;

  int64_t size() const {
    return end - begin;
  }
};

// Consecutive groups, and one slice of their elements.
struct Task {
  Interval groups;
  int64_t slice;
  int64_t slot_count;
  Interval bands;
  Interval columns;
};

class Schedule {
 public:
  // Groups are sliced only where there are too few to share among the workers.
  Schedule(const Layout& layout, int64_t workers);

  int64_t slices() const {
    return repeat_slices_ * row_slices_;
  }

  int64_t tasks() const {
    return batches_ * strips_ * slices();
  }

  // Tasks that together are worth a thread.
  int64_t grain() const {
    return ceil_div(kGrain * tasks(), layout_.elements());
  }

  Task task(int64_t index) const;

  // Whether it has a single tile, which spans at most kBatchElements.
  bool is_one_small_tile(const Task& task) const {
    const auto [body, rest] = first_repeat_tiles(task);
    return layout_.repeats == 1 && rest.start == rest.end &&
        body.end - body.start <= kBatchElements;
  }

  template <class Visitor>
  void for_each_tile(const Task& task, Visitor visit) const {
    const Interval repeats =
        share(layout_.repeats, repeat_slices_, task.slice / row_slices_, 1);
    const auto [body, rest] = first_repeat_tiles(task);
    for (int64_t repeat = repeats.begin; repeat < repeats.end; ++repeat) {
      for (Tile tile : {body, rest}) {
        tile.start += repeat * layout_.elements_per_repeat();
        tile.end += repeat * layout_.elements_per_repeat();
        if (tile.start < tile.end) {
          visit(tile);
        }
      }
    }
  }

  // Turns a value per group of the task into one per slot, in place.
  template <class T>
  void expand(const Task& task, T* values) const {
    if (spread_ > 1) {
      for (int64_t group = task.groups.size() - 1; group >= 0; --group) {
        std::fill_n(values + group * spread_, spread_, T{values[group]});
      }
    }
    for (int64_t row = 1; row < fold_; ++row) {
      std::copy_n(values, layout_.width, values + row * layout_.width);
    }
  }

  // The reverse, merging the slots of each group.
  template <class T, class Merge>
  void contract(const Task& task, T* values, Merge merge) const {
    for (int64_t row = 1; row < fold_; ++row) {
      const T* folded = values + row * layout_.width;
      std::transform(values, values + layout_.width, folded, values, merge);
    }
    if (spread_ > 1) {
      for (int64_t group = 0; group < task.groups.size(); ++group) {
        const T* slots = values + group * spread_;
        values[group] =
            std::accumulate(slots + 1, slots + spread_, slots[0], merge);
      }
    }
  }

 private:
  static Interval share(
      int64_t count, int64_t parts, int64_t index, int64_t multiple);

  // The second tile has the rows that are left over after folding.
  std::pair<Tile, Tile> first_repeat_tiles(const Task& task) const;

  Layout layout_;
  int64_t spread_ = 1; // Neighbouring columns that are one group.
  int64_t fold_ = 1; // Narrow rows that a loop sees as one.
  int64_t strips_ = 1; // Pieces of a row that is too wide for the slots.
  int64_t bands_per_batch_ = 1;
  int64_t batches_ = 1;
  int64_t repeat_slices_ = 1;
  int64_t row_slices_ = 1;
};

} // namespace qdq::cpu
