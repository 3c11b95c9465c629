// The loops for every formula, for vectors of Isa::kBytes.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/bundles.h"
#include "cpu/simd/estimate.h"
#include "cpu/simd/walk.h"

namespace qdq::cpu {
namespace {

template <class Group, class V, size_t... kField>
QDQ_INLINE Group column_group(
    const Slots<Scalar<V>>& slots,
    int64_t slot,
    std::index_sequence<kField...>) {
  return {load<V>(slots.fields[kField] + slot)...};
}

template <class Group, class V, size_t... kField>
QDQ_INLINE Group run_group(
    const Slots<Scalar<V>>& slots,
    int64_t slot,
    std::index_sequence<kField...>) {
  return {splat<V>(slots.fields[kField][slot])...};
}

// Every other piece of kPiece lanes. Each kSpan lanes of the result come from
// the same span of the two vectors.
template <int kFirst, int kPiece, int kSpan>
struct EveryOther {
  static constexpr int source(int lane, int lanes) {
    const int piece = 2 * (lane % kSpan / kPiece) + kFirst;
    const int in_both = piece * kPiece + lane % kPiece;
    return in_both / kSpan * lanes + lane / kSpan * kSpan + in_both % kSpan;
  }
};

// Lane i of the result merges the lanes of vector i.
template <int kCount = 0, class V, class Merge>
QDQ_INLINE V merge_each(const V* vectors, Merge merge) {
  constexpr int kHalf = (kCount == 0 ? kLanes<V> : kCount) / 2;
  if constexpr (kHalf == 0) {
    return *vectors;
  } else {
    const V a = merge_each<kHalf>(vectors, merge);
    const V b = merge_each<kHalf>(vectors + kHalf, merge);
    // Shuffles are quick if they stay within 16 bytes, or move 16 as a whole.
    constexpr int kQuick = 16 / sizeof(Scalar<V>);
    constexpr int kPiece = kHalf < kQuick ? 1 : kQuick;
    constexpr int kSpan = kHalf < kQuick ? kQuick : kLanes<V>;
    return merge(
        shuffle<EveryOther<0, kPiece, kSpan>>(a, b),
        shuffle<EveryOther<1, kPiece, kSpan>>(a, b));
  }
}

template <class V>
QDQ_INLINE void accumulate(double* sums, V terms) {
  store(sums, load<Like<double, V>>(sums) + cast<double>(terms));
}

template <class V, class F, class T>
void derive(const Op& op, int64_t slot_count, Slots<Scalar<V>>& slots) {
  const F formula = *std::get_if<F>(&op);
  // A row's last vector may start at the last slot.
  for (int64_t slot = slot_count; slot < slot_count + 2 * kLanes<V>; ++slot) {
    slots.first[slot] = slots.second[slot] = 1;
  }
  using Given = ParameterType<Scalar<V>>;
  using P = Vec<Given, sizeof(V) / sizeof(Given)>;
  using Field = Like<Scalar<V>, P>;
  for (int64_t slot = 0; slot < slot_count + kLanes<V>; slot += kLanes<P>) {
    const auto group = formula.template derive<T>(
        load<P>(slots.first + slot), load<P>(slots.second + slot));
    constexpr size_t kFields = sizeof group / sizeof(Field);
    static_assert(kFields <= Slots<Scalar<V>>::kMostFields);
    Field fields[kFields];
    memcpy(fields, &group, sizeof group);
    for (size_t field = 0; field < kFields; ++field) {
      store(slots.fields[field] + slot, fields[field]);
    }
  }
}

template <class V, class F>
void fit(const Op& op, int64_t count, Slots<Scalar<V>>& slots) {
  const F formula = *std::get_if<F>(&op);
  for (int64_t slot = count; slot < count + kLanes<V>; ++slot) {
    slots.first[slot] = slots.second[slot] = 0;
    slots.fields[0][slot] = slots.fields[1][slot] = 1;
  }
  for (int64_t slot = 0; slot < count; slot += kLanes<V>) {
    const Fitted<V> fitted = formula.fit(
        load<V>(slots.first + slot), load<V>(slots.second + slot),
        load<V>(slots.fields[0] + slot), load<V>(slots.fields[1] + slot));
    store(slots.first + slot, fitted.first);
    store(slots.second + slot, fitted.second);
  }
}

template <class V, class Input, bool kSkipsInfinity, bool kOnlyReach = false>
void observe_tile(
    const Operands& operands,
    const Tile& shared_tile,
    Slots<Scalar<V>>& slots) {
  const Tile tile = shared_tile;
  const auto* input = static_cast<const Input*>(operands.input);
  const auto take_in = [&](auto step, V& lo, V& hi) QDQ_INLINE_LAMBDA {
    if (step.kIsWhole || step.offset == 0) {
      step.prefetch(input, kPrefetchBytes / sizeof(Input));
    }
    const V x = step.zero_unused(step.read(input));
    if constexpr (kOnlyReach) {
      static_assert(!kSkipsInfinity);
      hi = at_least(hi, magnitude(x));
    } else {
      observe<kSkipsInfinity>(x, lo, hi);
    }
  };
  if (tile.stride > 1) {
    walk_columns<V>(tile, [&](int64_t slot, auto step) QDQ_INLINE_LAMBDA {
      V lo = load<V>(slots.first + slot);
      V hi = load<V>(slots.second + slot);
      take_in(step, lo, hi);
      if constexpr (!kOnlyReach) {
        store(slots.first + slot, lo);
      }
      store(slots.second + slot, hi);
    });
    return;
  }
  // Merging the lanes of as many runs as there are lanes is far cheaper.
  V lows[kLanes<V>], highs[kLanes<V>];
  const auto observe_run = [&](int64_t slot, auto walk) QDQ_INLINE_LAMBDA {
    V lo = splat<V>(slots.first[slot]), hi = splat<V>(slots.second[slot]);
    walk([&](auto step) QDQ_INLINE_LAMBDA { take_in(step, lo, hi); });
    const int64_t lane = slot & (kLanes<V> - 1);
    if constexpr (!kOnlyReach) {
      lows[lane] = lo;
    }
    highs[lane] = hi;
    if (lane == kLanes<V> - 1) {
      if constexpr (!kOnlyReach) {
        store(slots.first + slot - lane, merge_each(lows, Lower{}));
      }
      store(slots.second + slot - lane, merge_each(highs, Higher{}));
    }
  };
  walk_runs<V, kSkipsInfinity ? 0 : kShortRun, !kSkipsInfinity>(
      tile, true, observe_run);
  const int64_t merged = tile.bands & -kLanes<V>;
  for (int64_t lane = 0; merged + lane < tile.bands; ++lane) {
    if constexpr (!kOnlyReach) {
      slots.first[merged + lane] = merge_lanes(lows[lane], Lower{});
    }
    slots.second[merged + lane] = merge_lanes(highs[lane], Higher{});
  }
}

// Indexed as the input is.
template <class Input>
QDQ_INLINE Input* products_of(const Operands& operands, const Tile& tile) {
  return tile.products ? static_cast<Input*>(tile.products) - tile.start
                       : static_cast<Input*>(operands.output);
}

template <class V, class Input>
void multiply(
    const Operands& operands, int64_t begin, int64_t end, Input* products) {
  const Factors factors = operands.factors;
  const auto* input = static_cast<const Input*>(operands.input);
  for (int64_t row = begin / factors.width; begin < end; ++row) {
    const int64_t column = begin - row * factors.width;
    const int64_t count = at_most(end - begin, factors.width - column);
    const float of_row = factors.of_row(row);
    walk_vectors<V>(0, count, count, [&](auto step) QDQ_INLINE_LAMBDA {
      const V x = step.read(input + begin);
      const V of_column = step.read(factors.columns + column);
      step.write(products + begin, Factors::times(x, of_row, of_column));
    });
    begin += count;
  }
}

template <class V, class Input, bool kSkipsInfinity>
void multiply_and_observe(
    const Operands& operands, const Tile& tile, Slots<Scalar<V>>& slots) {
  Operands observed = operands;
  if (operands.factors.columns) {
    Input* const products = products_of<Input>(operands, tile);
    if (tile.columns == tile.stride) {
      multiply<V>(operands, tile.start, tile.end, products);
    } else {
      for (int64_t row = tile.start; row < tile.end; row += tile.stride) {
        multiply<V>(operands, row, row + tile.columns, products);
      }
    }
    observed.input = products;
  }
  observe_tile<V, Input, kSkipsInfinity>(observed, tile, slots);
}

// A formula with its operands, copied so that no store can alias them.
template <class Isa, class V, class F, class S>
struct Elementwise {
  using Group = typename F::template Group<V>;
  using Input = typename S::Input;
  using Other = typename S::Other;
  using Output = typename S::Output;
  using B = Bundle<Isa, V, Input, Output>;
  static constexpr int kBundle = kIsPresent<Other> ? 0 : B::kElements;

  F formula;
  const Input* source; // Before any factors.
  const Input* input;
  const Other* other;
  Output* output;
  int64_t ahead; // How far to prefetch, when streaming.
  bool streams = false;
  bool is_in_place;

  QDQ_INLINE Elementwise(
      const Op& op, const Operands& operands, const Tile& tile)
      : formula(*std::get_if<F>(&op)),
        source(static_cast<const Input*>(operands.input)),
        input(
            F::kTakesFactors && operands.factors.columns
                ? products_of<Input>(operands, tile)
                : source),
        other(static_cast<const Other*>(operands.other)),
        output(static_cast<Output*>(operands.output)),
        ahead(kPrefetchBytes / sizeof(Input)),
        is_in_place(operands.output == input) {
    const int64_t bytes =
        operands.layout.elements() * (sizeof(Input) + sizeof(Output));
    if constexpr (Isa::kCanStream) {
      // In place, its lines have just been read.
      streams = Isa::streams(bytes) && !is_in_place && is_aligned(tile) &&
          reinterpret_cast<uintptr_t>(output) % Isa::kBytes == 0;
    }
    if (F::kObservesRange && tile.end - tile.start <= kBatchElements) {
      ahead = tile.end - tile.start; // This tile is in the cache already.
    }
  }

  template <class Step>
  QDQ_INLINE auto evaluate(const Group& group, Step step) const {
    using T = typename S::Working;
    if constexpr (kIsPresent<Other>) {
      return formula.template apply<T>(
          group, step.read(input), step.read(other));
    } else {
      return formula.template apply<T>(group, step.read(input));
    }
  }

  template <class Step>
  QDQ_INLINE void write(Step step, V v) const {
    if constexpr (F::kTakesFactors) {
      // The next tile arrives while the longer arithmetic leaves memory idle.
      step.prefetch(source, ahead);
    }
    if constexpr (Isa::kCanStream && Step::kIsWhole) {
      if (streams) {
        if constexpr (!F::kTakesFactors) {
          step.prefetch(input, ahead);
        }
        if constexpr (kIsPresent<Other>) {
          step.prefetch(other, ahead);
        }
        return Isa::stream(output + step.element, narrow<Output>(v));
      }
    }
    step.at_edge |= is_in_place; // What comes next has not been read yet.
    step.write(output, v);
  }

  template <class Packed>
  QDQ_INLINE void write_bundle(int64_t element, Packed packed) const {
    if constexpr (Isa::kCanStream) {
      if (streams) {
        __builtin_prefetch(input + element + ahead);
        __builtin_prefetch(input + element + ahead + kBundle / 2);
        // A run is aligned only to half a bundle.
        const auto halves = reinterpret<Halves<BitsOf<V>>>(packed);
        Isa::stream(output + element, halves.low);
        Isa::stream(output + element + kBundle / 2, halves.high);
        return;
      }
    }
    memcpy(output + element, &packed, sizeof packed);
  }

  QDQ_INLINE void apply_bundle(const Group& group, int64_t element) const {
    const auto apply = [&](V x) QDQ_INLINE_LAMBDA {
      return formula.template apply<typename S::Working>(group, x);
    };
    write_bundle(element, B::map(input + element, apply));
  }

  // Does as much of a run as whole bundles cover, and returns how much that is.
  QDQ_INLINE int64_t
  bundles(const Group& group, int64_t start, int64_t count) const {
    const int64_t last = start + count - kBundle;
    int64_t element = start;
    const auto apply_up_to = [&](int64_t limit) QDQ_INLINE_LAMBDA {
      for (; element <= limit; element += kBundle) {
        apply_bundle(group, element);
      }
    };
    if constexpr (F::kRoundsLine) {
      // One bundle would not repay the division in the slope.
      if (count >= 2 * kBundle) {
        const Estimate<Isa, V, Output> estimate(formula, group);
        while (element <= last) {
          BitsOf<V> packed;
          if (estimate.find(input + element, packed)) [[likely]] {
            write_bundle(element, packed);
            element += kBundle;
          } else {
            // Data on a coarse grid is full of ties, so it stops trying for a
            // while.
            apply_up_to(at_most(element + 7 * kBundle, last));
          }
        }
      }
    }
    apply_up_to(last);
    return element - start;
  }

  template <class Step>
  QDQ_INLINE void operator()(
      const Group& group, Step step, double* sums) const {
    const auto result = evaluate(group, step);
    if constexpr (F::kSums) {
      accumulate(sums, step.zero_unused(result.term));
      if constexpr (kIsPresent<Output>) {
        write(step, result.value);
      }
    } else {
      write(step, result);
    }
  }
};

template <bool kIsCommon, class Isa, class V, class F, class S>
QDQ_INLINE void walk_tile(
    const Elementwise<Isa, V, F, S>& apply,
    const Tile& tile,
    Slots<Scalar<V>>& slots) {
  using Group = typename F::template Group<V>;
  constexpr std::make_index_sequence<sizeof(Group) / sizeof(V)> kFields;
  constexpr int kBundle = Elementwise<Isa, V, F, S>::kBundle;
  if (tile.stride > 1) {
    walk_columns<V>(tile, [&](int64_t slot, auto step) QDQ_INLINE_LAMBDA {
      const Group group = column_group<Group, V>(slots, slot, kFields);
      apply(group, step, slots.sums + slot);
    });
  } else {
    const auto apply_run = [&](int64_t slot, auto walk) QDQ_INLINE_LAMBDA {
      const Group group = run_group<Group, V>(slots, slot, kFields);
      // The same partial sums for any vector width give the same total.
      alignas(64) double sums[kMostLanes] = {};
      if constexpr (kIsCommon && kBundle > 0 && !decltype(walk)::kIsShort) {
        walk.skip(apply.bundles(group, walk.start, walk.count));
      }
      walk([&](auto step) QDQ_INLINE_LAMBDA {
        apply(group, step, sums + (step.offset & (kMostLanes - 1)));
      });
      if constexpr (F::kSums) {
        slots.sums[slot] +=
            merge_lanes(load<Vec<double, kMostLanes>>(sums), Plus{});
      }
    };
    // A short run's last vector is a tail even if it is full. Tails are never
    // streamed, and are slow in place.
    const bool may_be_short =
        !apply.streams && !(apply.is_in_place && tile.band % kLanes<V> == 0);
    constexpr int kShortBelow = !kIsCommon ? 0 : kBundle ? kBundle : kShortRun;
    walk_runs<V, kShortBelow, kIsCommon && F::kObservesRange>(
        tile, may_be_short, apply_run);
  }
}

template <class Isa, class V, class F, class S>
void apply_tile(
    const Op& op,
    const Operands& operands,
    const Tile& shared_tile,
    Slots<Scalar<V>>& slots) {
  const Tile tile = shared_tile;
  const Elementwise<Isa, V, F, S> apply(op, operands, tile);
  // The dtypes of training, and sums that become bytes, are worth a second copy
  // of the loops.
  using Input = typename S::Input;
  constexpr bool kIsCommon = sizeof(Scalar<V>) == 4 &&
      (std::is_same_v<Input, float> || std::is_same_v<Input, BFloat16> ||
       (std::is_same_v<Input, int32_t> && sizeof(typename S::Output) == 1));
  if (kIsCommon && apply.formula.has_default_options()) {
    walk_tile<true>(apply, tile, slots);
  } else {
    walk_tile<kIsCommon>(apply, tile, slots);
  }
  if constexpr (Isa::kCanStream) {
    if (apply.streams) {
      Isa::finish_streaming();
    }
  }
}

template <class Isa, class F, class S>
AnyLoops loops_of() {
  using Carrier = typename S::Carrier;
  using V = Vec<Carrier, Isa::kBytes / sizeof(Carrier)>;
  Loops<Carrier> loops{
      nullptr, nullptr, nullptr, derive<V, F, typename S::Working>,
      apply_tile<Isa, V, F, S>};
  if constexpr (F::kTakesFactors) {
    loops.observe = multiply_and_observe<V, typename S::Input, true>;
    loops.observe_all = multiply_and_observe<V, typename S::Input, false>;
  } else if constexpr (F::kObservesRange) {
    loops.observe = observe_tile<V, typename S::Input, true>;
    loops.observe_all =
        observe_tile<V, typename S::Input, false, F::kNeedsOnlyReach>;
  }
  if constexpr (F::kFitsGrid) {
    loops.fit = fit<V, F>;
  }
  return loops;
}

template <class Isa>
AnyLoops loops_for(const Op& op, DTypes dtypes) {
  AnyLoops loops;
  std::visit(
      [&]<class F>(const F& formula) {
        formula.select(
            dtypes, [&]<class S>(S) { loops = loops_of<Isa, F, S>(); });
      },
      op);
  return loops;
}

} // namespace
} // namespace qdq::cpu
