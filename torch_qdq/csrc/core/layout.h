// The one plan to which every shape, stride order, axis and block size reduces.
#pragma once

#include "core/lanes.h"

namespace qdq {

QDQ_INLINE int64_t ceil_div(int64_t count, int64_t size) {
  return count / size + (count % size != 0);
}

// Dense memory seen as [repeats][slabs][depth][width]. Each slab's rows are cut
// into bands of `band` rows, of which the last may be short. A group is one
// column of one band, across all repeats; groups are numbered in memory order.
//
// That leaves two loop forms. With width 1 a band is a *run* of neighbours that
// share parameters. Otherwise parameters go by *column*, and rows reuse them.
struct Layout {
  int64_t repeats = 1;
  int64_t slabs = 1;
  int64_t depth = 1;
  int64_t band = 1;
  int64_t width = 1;

  static QDQ_INLINE Layout per_tensor(int64_t count) {
    return count == 0 ? empty(1) : Layout{.depth = count, .band = count};
  }

  static QDQ_INLINE Layout empty(int64_t groups) {
    return {.repeats = 0, .width = groups};
  }

  // The axis has `length` indices, `inner` elements apart, `outer` times over.
  static QDQ_INLINE Layout
  per_axis(int64_t outer, int64_t length, int64_t inner) {
    if (length == 1) {
      return per_tensor(outer * inner);
    }
    if (inner == 1) {
      return {.depth = outer, .band = outer, .width = length};
    }
    return {.repeats = outer, .slabs = length, .depth = inner, .band = inner};
  }

  static QDQ_INLINE Layout
  per_block(int64_t outer, int64_t length, int64_t inner, int64_t block) {
    block = at_most(block, length);
    if (block == 1) {
      return {.width = outer * length * inner};
    }
    return {.slabs = outer, .depth = length, .band = block, .width = inner};
  }

  QDQ_INLINE int64_t bands_per_slab() const {
    return ceil_div(depth, band);
  }

  QDQ_INLINE int64_t bands() const {
    return slabs * bands_per_slab();
  }

  QDQ_INLINE int64_t groups() const {
    return bands() * width;
  }

  QDQ_INLINE int64_t elements_per_repeat() const {
    return slabs * depth * width;
  }

  QDQ_INLINE int64_t elements() const {
    return repeats * elements_per_repeat();
  }

  // The row at which a band starts, counted through all slabs.
  QDQ_INLINE int64_t first_row(int64_t band_index) const {
    const int64_t per_slab = bands_per_slab();
    return band_index / per_slab * depth + band_index % per_slab * band;
  }
};

} // namespace qdq
