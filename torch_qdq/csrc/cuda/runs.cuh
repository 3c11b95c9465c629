// The kernel for runs: neighbouring elements that share their parameters.
#pragma once

#include "cuda/job.cuh"

namespace qdq::cuda {

// Gives every thread its team's result. The whole block must call it, and at
// most once with each Merge, which has its own shared memory.
template <class V, class Merge>
QDQ_DEVICE V merge_team(V v, int team, Merge merge) {
  const auto merge_lanes = [&](int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2) {
      v = merge(v, __shfl_xor_sync(0xffffffff, v, distance));
    }
  };
  merge_lanes(at_most(team, kWarpThreads));
  if (team > kWarpThreads) {
    __shared__ V of_warp[kMostThreads / kWarpThreads];
    if (threadIdx.x % kWarpThreads == 0) {
      of_warp[threadIdx.x / kWarpThreads] = v;
    }
    __syncthreads();
    const int warps = team / kWarpThreads;
    v = of_warp[threadIdx.x & (warps - 1)];
    merge_lanes(warps);
  }
  return v;
}

// Steps one thread through its team's visits.
template <int kPackSize, int kInFlight>
class Visits {
 public:
  QDQ_DEVICE Visits(const RunPlan& plan, int64_t band, int64_t slice, int rank)
      : plan_(plan), run_(plan.common.rows_of(band)), rank_(rank) {
    const int64_t first = slice * plan.visits_per_slice;
    left_ = at_most(plan.visits_per_slice, plan.visits - first);
    const int64_t repeat = first < plan.chunks ? 0 : first / plan.chunks;
    chunk_ = first - repeat * plan.chunks;
    skip_repeats(repeat);
    locate();
  }

  QDQ_DEVICE int64_t left() const {
    return left_;
  }

  QDQ_DEVICE void advance() {
    --left_;
    if (++chunk_ == plan_.chunks) {
      chunk_ = 0;
      skip_repeats(1);
    }
    locate();
  }

  QDQ_DEVICE Place place(int pack) const {
    const int offset = pack * kPackSize << plan_.team_shift;
    return {
        element_ + offset, pack == 0 ? before_run_ : 0,
        at_most(to_end_ - offset, kPackSize)};
  }

 private:
  // Once a visit, so that each pack's place takes only 32-bit arithmetic.
  QDQ_DEVICE void locate() {
    const int64_t pack = (chunk_ * kInFlight << plan_.team_shift) + rank_;
    element_ = (run_.begin & -kPackSize) + pack * kPackSize;
    before_run_ = pack == 0 ? int(run_.begin & (kPackSize - 1)) : 0;
    to_end_ = int(at_most<int64_t>(run_.end - element_, INT32_MAX));
  }

  QDQ_DEVICE void skip_repeats(int64_t repeats) {
    run_.begin += repeats * plan_.repeat_stride;
    run_.end += repeats * plan_.repeat_stride;
  }

  const RunPlan& plan_;
  Interval run_;
  int rank_;
  int64_t chunk_;
  int64_t left_;
  int64_t element_;
  int before_run_;
  int to_end_;
};

template <class F>
constexpr int kMostRunThreads =
    F::kObservesRange ? kMostThreads : kBlockThreads;

// Blocks that must fit on a multiprocessor together, which limits registers. An
// observing block reads and writes by turns, so it needs another to overlap it.
// Factors would spill under that limit.
template <class F, class S>
constexpr int kResidentBlocks =
    F::kObservesRange && !F::kTakesFactors && kIsSingle<typename S::Carrier>
    ? 2
    : 1;

template <class F, class S>
__global__ void __launch_bounds__(kMostRunThreads<F>, (kResidentBlocks<F, S>))
    run_kernel(const F formula, const Operands operands, const RunPlan plan) {
  using J = Job<F, S>;
  using V = typename J::V;
  const J job(formula, operands);
  const int team = 1 << plan.team_shift;
  const int rank = threadIdx.x & (team - 1);
  const int64_t team_index = thread_index() >> plan.team_shift;
  const int64_t slice =
      team_index < plan.common.bands ? 0 : team_index / plan.common.bands;
  const int64_t band = team_index - slice * plan.common.bands;
  // Spare teams in the last block have no visits, but must join the shuffles.
  const bool leads = rank == 0 && slice < plan.common.slices;

  Visits<J::kPackSize, J::kInFlight> visits(plan, band, slice, rank);
  typename J::Loaded loaded[J::kInFlight] = {};
  const auto read = [&](const auto& visit) {
    if (visit.left() > 0) {
#pragma unroll
      for (int pack = 0; pack < J::kInFlight; ++pack) {
        loaded[pack] = job.read(visit.place(pack));
      }
    }
  };
  read(visits); // First, so that it overlaps the reading of parameters.

  typename J::Group group[1];
  if (F::kObservesRange && plan.common.observes) {
    V lo = 0;
    V hi = 0;
    for (auto ahead = visits; ahead.left() > 0; ahead.advance(), read(ahead)) {
#pragma unroll
      for (int i = 0; i < J::kInFlight * J::kPackSize; ++i) {
        observe(loaded[i / J::kPackSize].x(i % J::kPackSize), lo, hi);
      }
    }
    lo = merge_team(lo, team, Lower{});
    hi = merge_team(hi, team, Higher{});
    if (plan.common.results) {
      if (leads) {
        plan.common.results[2 * slice * plan.common.groups + band] = lo;
        plan.common.results[(2 * slice + 1) * plan.common.groups + band] = hi;
      }
      return;
    }
    if (visits.left() > 1) {
      read(visits); // Otherwise the whole group is still in registers.
    }
    group[0] = job.observed_group(lo, hi, band, leads);
  } else {
    group[0] = job.given_group(band, leads && slice == 0);
  }

  double sum[1] = {};
  for (; visits.left() > 0; visits.advance(), read(visits)) {
#pragma unroll
    for (int pack = 0; pack < J::kInFlight; ++pack) {
      job.apply(loaded[pack], visits.place(pack), group, sum);
    }
  }
  if constexpr (F::kSums) {
    const double total = merge_team(sum[0], team, Plus{});
    if (leads) {
      plan.common.results[slice * plan.common.groups + band] = total;
    }
  }
}

} // namespace qdq::cuda
