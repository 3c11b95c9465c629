// The kernel for columns. A thread derives its columns' parameters once, and
// keeps them in registers as it goes down the rows.
#pragma once

#include "cuda/job.cuh"

namespace qdq::cuda {

// One thread's share of a ColumnPlan.
template <int kPackSize>
class Columns {
 public:
  QDQ_DEVICE Columns(const ColumnPlan& plan, int64_t thread) : plan_(plan) {
    const int64_t row_team = thread / plan.packs;
    const int64_t position = (thread - row_team * plan.packs) * kPackSize;
    band_ = row_team / plan.common.slices;
    const int64_t slice = row_team - band_ * plan.common.slices;
    const int64_t folded_row = position / plan.width;
    const int64_t row_size = plan.width * plan.fold;
    const Interval rows = plan.common.rows_of(band_);
    column_ = position - folded_row * plan.width;
    part_ = slice * plan.fold + folded_row;
    lanes_ = int(at_most<int64_t>(row_size - position, kPackSize));
    begin = rows.begin * plan.width + slice * row_size + position;
    end = rows.end * plan.width;
    stride = plan.common.slices * row_size;
  }

  QDQ_DEVICE bool is_spare() const {
    return band_ >= plan_.common.bands;
  }

  // Calls visit(lane, group, part) for each lane that has a column.
  template <class Visitor>
  QDQ_DEVICE void for_each_lane(Visitor visit) const {
    int64_t column = column_;
    int64_t part = part_;
#pragma unroll
    for (int lane = 0; lane < kPackSize; ++lane) {
      if (lane < lanes_) {
        visit(lane, band_ * plan_.width + column, part);
      }
      if (++column == plan_.width) {
        column = 0;
        ++part;
      }
    }
  }

  QDQ_DEVICE Place place(int64_t element) const {
    return Place::before(end, element, lanes_);
  }

  int64_t begin;
  int64_t end;
  int64_t stride;

 private:
  const ColumnPlan& plan_;
  int64_t band_;
  int64_t column_;
  int64_t part_;
  int lanes_;
};

// Calls visit(loaded, place) for each of the thread's rows.
template <class J, class Visitor>
QDQ_DEVICE void for_each_row(
    const J& job, const Columns<J::kPackSize>& columns, Visitor visit) {
  const int64_t stride = columns.stride;
  for (int64_t at = columns.begin; at < columns.end;
       at += J::kInFlight * stride) {
    typename J::Loaded loaded[J::kInFlight];
#pragma unroll
    for (int row = 0; row < J::kInFlight; ++row) {
      loaded[row] = job.read(columns.place(at + row * stride));
    }
#pragma unroll
    for (int row = 0; row < J::kInFlight; ++row) {
      visit(loaded[row], columns.place(at + row * stride));
    }
  }
}

// Without the 1 in its bounds, the compiler spills registers to fit more
// blocks.
template <class F, class S>
__global__ void __launch_bounds__(kBlockThreads, 1) column_kernel(
    const F formula, const Operands operands, const ColumnPlan plan) {
  using J = Job<F, S>;
  using V = typename J::V;
  const J job(formula, operands);
  const Columns<J::kPackSize> columns(plan, thread_index());
  if (columns.is_spare()) {
    return;
  }

  typename J::Group groups[J::kPackSize] = {};
  if (F::kObservesRange && plan.common.observes) {
    V lo[J::kPackSize] = {};
    V hi[J::kPackSize] = {};
    for_each_row(job, columns, [&](const auto& loaded, Place) {
#pragma unroll
      for (int lane = 0; lane < J::kPackSize; ++lane) {
        observe(loaded.x(lane), lo[lane], hi[lane]);
      }
    });
    if (plan.common.results) {
      return columns.for_each_lane([&](int lane, int64_t group, int64_t part) {
        plan.common.results[2 * part * plan.common.groups + group] = lo[lane];
        plan.common.results[(2 * part + 1) * plan.common.groups + group] =
            hi[lane];
      });
    }
    columns.for_each_lane([&](int lane, int64_t group, int64_t) {
      groups[lane] = job.observed_group(lo[lane], hi[lane], group, true);
    });
  } else {
    columns.for_each_lane([&](int lane, int64_t group, int64_t part) {
      groups[lane] = job.given_group(group, part == 0);
    });
  }

  double sums[J::kPackSize] = {};
  for_each_row(job, columns, [&](const auto& loaded, Place place) {
    job.apply(loaded, place, groups, sums);
  });
  if constexpr (F::kSums) {
    columns.for_each_lane([&](int lane, int64_t group, int64_t part) {
      plan.common.results[part * plan.common.groups + group] = sums[lane];
    });
  }
}

} // namespace qdq::cuda
