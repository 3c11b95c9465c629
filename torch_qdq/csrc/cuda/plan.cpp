#include "cuda/plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace qdq::cuda {
namespace {

// This many threads keep a large card's memory busy, so a reduction that has
// them without slicing is done in one launch.
constexpr int64_t kEnoughThreads = 1 << 16;

// Threads to aim for when slicing. Those of a reduction each leave a result to
// merge, and those with columns each derive several groups.
constexpr int64_t kRunThreads = 1 << 21;
constexpr int64_t kColumnThreads = 1 << 20;
constexpr int64_t kReducingThreads = 1 << 18;

// A reduction no longer than these is not worth further launches.
constexpr int64_t kFewVisits = 8;
constexpr int64_t kFewRows = 128;

// Rows over which a thread spreads the cost of deriving its columns.
constexpr int64_t kLeastRows = 16;

// Four packs are two whole 32-byte sectors.
constexpr int64_t kLeastTeam = 4;

Plan bands_of(const Layout& layout) {
  Plan plan{};
  plan.bands = layout.bands();
  plan.bands_per_slab =
      layout.depth % layout.band == 0 ? 1 : layout.bands_per_slab();
  plan.depth = layout.depth;
  plan.band = layout.elements() == 0 ? 0 : layout.band;
  plan.groups = layout.groups();
  return plan;
}

int64_t power_of_two_from(int64_t count) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count)));
}

int64_t team_size(
    const Layout& layout, int64_t packs, int in_flight, Reduction reduction) {
  // The largest teams let a long row stay in registers until it is applied.
  const bool is_row = reduction == Reduction::Range && layout.repeats == 1 &&
      packs <= kFewVisits * kMostThreads * in_flight;
  return std::clamp<int64_t>(
      power_of_two_from(ceil_div(packs, in_flight)),
      std::min(kLeastTeam, power_of_two_from(packs)),
      is_row ? kMostThreads : kBlockThreads);
}

} // namespace

RunPlan plan_runs(const Layout& layout, int pack_size, Reduction reduction) {
  RunPlan plan{bands_of(layout), 0, layout.elements_per_repeat(), 0, 0, 0};
  // Packs are aligned in the tensor, so a run may start partway into one.
  const bool is_aligned = layout.elements() == layout.band ||
      (layout.band % pack_size == 0 && layout.depth % pack_size == 0);
  const int64_t packs =
      ceil_div(layout.band + (is_aligned ? 0 : pack_size - 1), pack_size);
  const int in_flight = packs_in_flight(pack_size);
  const int64_t team = team_size(layout, packs, in_flight, reduction);
  plan.team_shift = std::countr_zero(static_cast<uint64_t>(team));
  plan.chunks = ceil_div(packs, team * in_flight);
  plan.visits = layout.repeats * plan.chunks;

  const int64_t threads = plan.common.bands * team;
  int64_t slices = ceil_div(kRunThreads, threads);
  if (reduction != Reduction::None) {
    const bool is_whole =
        threads >= kEnoughThreads || plan.visits <= kFewVisits;
    slices = is_whole ? 1 : ceil_div(kReducingThreads, threads);
  }
  plan.visits_per_slice = ceil_div(plan.visits, slices);
  plan.common.parts = plan.common.slices =
      ceil_div(plan.visits, plan.visits_per_slice);
  plan.common.grid = Grid::covering(
      threads * plan.common.slices,
      team > kWarpThreads ? int(team) : kBlockThreads);
  return plan;
}

ColumnPlan plan_columns(
    const Layout& layout, int pack_size, Reduction reduction) {
  ColumnPlan plan{bands_of(layout), layout.width, 1, 0};
  const int64_t threads = plan.common.bands * ceil_div(layout.width, pack_size);
  const bool reduces = reduction != Reduction::None;
  const bool is_whole =
      reduces && (threads >= kEnoughThreads || plan.common.band <= kFewRows);

  const int64_t fold = pack_size / std::gcd<int64_t>(layout.width, pack_size);
  if (!is_whole && plan.common.band >= fold * kLeastRows) {
    plan.fold = fold;
  }
  plan.packs = ceil_div(layout.width * plan.fold, pack_size);
  const int64_t wanted = reduces ? kReducingThreads : kColumnThreads;
  const int64_t slices = std::min(
      ceil_div(wanted, plan.common.bands * plan.packs),
      plan.common.band / plan.fold / kLeastRows);
  plan.common.slices = is_whole ? 1 : std::max<int64_t>(slices, 1);
  plan.common.parts = plan.common.slices * plan.fold;
  plan.common.grid =
      Grid::covering(plan.common.bands * plan.common.slices * plan.packs);
  return plan;
}

} // namespace qdq::cuda
