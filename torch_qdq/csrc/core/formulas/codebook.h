// Fake quantization to the nearest entry of a table, times a scale of any sign.
#pragma once

#include "core/formula.h"

namespace qdq {

constexpr int kMostEntries = 256;
constexpr int kFewEntries = 16; // As many as a search keeps in registers.

// A codebook as it is searched, in the working type: the sorted entries, even
// ones first; their midpoints, as a binary tree whose level of n nodes starts
// at n; and the two limits of the gradient.
struct SearchTree {
  const void* data;
  int leaves; // A power of two, and at least kFewEntries.

  QDQ_INLINE int length() const {
    return 2 * leaves + 2;
  }

  template <class V>
  QDQ_INLINE V nearest(V ratio) const {
    const auto* nodes = static_cast<const Scalar<V>*>(data) + leaves;
    // Counting takes two levels at once, and no comparison waits for another.
    auto index = passes(splat<V>(nodes[1]), ratio) +
        passes(splat<V>(nodes[2]), ratio) + passes(splat<V>(nodes[3]), ratio);
    index += index + passes(Gather<V, 4>::from(nodes + 4, index), ratio);
    if (leaves == kFewEntries) {
      return nearer_of_pair<Gather<V, 8>>(8, index, ratio);
    }
    using Any = Gather<V, kMostEntries>;
    for (int level = 8; level < leaves / 2; level *= 2) {
      index += index + passes(Any::from(nodes + level, index), ratio);
    }
    return nearer_of_pair<Any>(leaves / 2, index, ratio);
  }

  template <class V>
  QDQ_INLINE auto covers(V ratio) const {
    const auto* limits = static_cast<const Scalar<V>*>(data) + 2 * leaves;
    return (splat<V>(limits[0]) <= ratio) & (ratio <= splat<V>(limits[1]));
  }

 private:
  template <class V>
  static QDQ_INLINE BitsOf<V> passes(V midpoint, V ratio) {
    return indicator<BitsOf<V>>(midpoint <= ratio);
  }

  // The last level, at which the three lookups overlap.
  template <class Lookup, class V>
  QDQ_INLINE V nearer_of_pair(int pairs, BitsOf<V> index, V ratio) const {
    const auto* evens = static_cast<const Scalar<V>*>(data);
    return Lookup::from(evens + 3 * pairs, index) <= ratio
        ? Lookup::from(evens + pairs, index)
        : Lookup::from(evens, index);
  }
};

// Writes a SearchTree where the codebook is, so that nothing waits for a GPU.
// Each step is taken for every leaf, in any order, before the next step starts.
struct CodebookSort {
  const void* codebook;
  void* tree;
  int count;
  int leaves;
  bool is_double;

  // Equal entries keep their order.
  template <class T>
  QDQ_INLINE void place_entry(int leaf) const {
    const T* given = static_cast<const T*>(codebook);
    if (leaf >= count) {
      entry<T>(leaf) = 0;
      return;
    }
    int rank = 0;
    for (int other = 0; other < count; ++other) {
      rank += other < leaf ? given[other] <= given[leaf]
                           : given[other] < given[leaf];
    }
    entry<T>(rank) = given[leaf];
  }

  // The node below this leaf. No ratio passes a NaN, so none reaches padding.
  template <class T>
  QDQ_INLINE void place_node(int leaf) const {
    T* nodes = static_cast<T*>(tree) + leaves;
    if (leaf == 0) {
      nodes[0] = 0; // No search reads it.
      nodes[leaves] = limit<T>(0, 1);
      nodes[leaves + 1] = limit<T>(count - 1, -1);
      return;
    }
    nodes[(leaves + leaf) / (2 * (leaf & -leaf))] =
        leaf < count ? entry<T>(leaf - 1) / 2 + entry<T>(leaf) / 2 : T(NAN);
  }

 private:
  template <class T>
  QDQ_INLINE T& entry(int rank) const {
    return static_cast<T*>(tree)[rank / 2 + rank % 2 * leaves / 2];
  }

  // Past an end by half the gap to the next entry that differs from it.
  template <class T>
  QDQ_INLINE T limit(int rank, int inward) const {
    const T end = entry<T>(rank);
    T next = end;
    for (int step = 1; step < count && next == end; ++step) {
      next = entry<T>(rank + step * inward);
    }
    return clamp(end + (end / 2 - next / 2), -largest<T>(), largest<T>());
  }
};

struct CodebookGrid : Formula {
  static constexpr bool kTakesSignedScale = true;

  SearchTree tree;

  QDQ_INLINE bool has_default_options() const {
    return tree.leaves == kFewEntries;
  }

  template <class V>
  struct Group {
    V scale;
  };

  template <class T, class V>
  QDQ_INLINE Group<V> derive(V scale, V) const {
    return {scale};
  }
};

struct FakeQuantizeCodebook : CodebookGrid {
  // Under a scale of 0 the ratio may be NaN, and any entry gives a zero.
  template <class T, class V>
  QDQ_INLINE V apply(const Group<V>& group, V x) const {
    const V value = tree.nearest(x / group.scale) * group.scale;
    return is_number(x) ? value : x;
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    visit_float(dtypes.input, [&]<class Float>() {
      visit(Signature<WorkingType<Float>, Float, Float>{});
    });
  }
};

template <Gradients kGradients>
struct FakeQuantizeCodebookBackward : CodebookGrid {
  static constexpr bool kSums = kGradients == Gradients::InputAndScale;

  template <class T, class V>
  QDQ_INLINE auto apply(const Group<V>& group, V x, V grad) const {
    const V ratio = x / group.scale;
    const auto inside = tree.covers(ratio);
    // Or a block of zeros, whose scale is 0, could never train.
    const V grad_input =
        grad * indicator<V>(inside | ((group.scale == V{}) & is_number(x)));
    if constexpr (kSums) {
      const V term = grad * (tree.nearest(ratio) - (inside ? ratio : V{}));
      return Summed<V>{grad_input, is_number(ratio) ? term : V{}};
    } else {
      return grad_input;
    }
  }

  template <class Visitor>
  void select(DTypes dtypes, Visitor visit) const {
    visit_float(dtypes.input, [&]<class Float>() {
      visit(Signature<WorkingType<Float>, Float, Float, Float>{});
    });
  }
};

} // namespace qdq
