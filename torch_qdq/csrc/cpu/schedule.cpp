#include "cpu/schedule.h"

namespace qdq::cpu {
namespace {

// A batch's parameters stay in the L1 cache.
constexpr int64_t kBatchSlots = 512;

// As kShortRun, for columns.
constexpr int64_t kNarrowRow = 64;

// Copying parameters to more slots pays once each copy is used this often.
constexpr int64_t kLeastReuse = 8;

// With this many tasks each, it matters little that some worker has one more.
constexpr int64_t kManyTasks = 16;

} // namespace

Schedule::Schedule(const Layout& layout, int64_t workers) : layout_(layout) {
  if (layout.repeats >= kLeastReuse && layout.depth < kShortRun) {
    spread_ = layout.depth;
    layout_ = Layout::per_axis(layout.repeats, layout.elements_per_repeat(), 1);
  }
  const int64_t width = layout_.width;
  const int64_t band_elements = layout_.band * width;

  if (width > kMostSlots) {
    const int64_t unit = kMostLanes * spread_;
    strips_ = ceil_div(ceil_div(width, unit), kMostSlots / unit);
  } else if (
      1 < width && width < kNarrowRow &&
      layout_.band >= kMostLanes * kLeastReuse) {
    fold_ = kMostLanes;
  } else {
    bands_per_batch_ = std::max<int64_t>(
        std::min(kBatchElements / band_elements, kBatchSlots / width), 1);
  }
  batches_ = ceil_div(layout_.bands(), bands_per_batch_);

  const int64_t unsliced = batches_ * strips_;
  if (unsliced % workers != 0 && unsliced < kManyTasks * workers) {
    const int64_t worthwhile = layout_.elements() / unsliced / kGrain;
    const int64_t slices = std::clamp<int64_t>(worthwhile, 1, workers);
    if (layout_.repeats >= slices) {
      repeat_slices_ = slices;
    } else {
      // So few repeats fill a slice only if a batch is a single long band.
      repeat_slices_ = layout_.repeats;
      row_slices_ = slices / repeat_slices_;
    }
  }
}

// Part `index` of 0..count, cut into even parts at multiples of `multiple`.
Interval Schedule::share(
    int64_t count, int64_t parts, int64_t index, int64_t multiple) {
  const int64_t units = ceil_div(count, multiple);
  const auto cut = [&](int64_t part) {
    const int64_t unit = units / parts * part + std::min(part, units % parts);
    return std::min(count, unit * multiple);
  };
  return {cut(index), cut(index + 1)};
}

Task Schedule::task(int64_t index) const {
  // Strips vary fastest, so that a thread's tasks lie together in memory.
  const int64_t strip = index % strips_;
  const int64_t slice = index / strips_ % slices();
  const int64_t first_band = index / strips_ / slices() * bands_per_batch_;

  const Interval bands{
      first_band, std::min(first_band + bands_per_batch_, layout_.bands())};
  const Interval columns =
      share(layout_.width, strips_, strip, kMostLanes * spread_);
  const int64_t first_slot = bands.begin * layout_.width + columns.begin;
  const int64_t slots = bands.size() * columns.size();
  const Interval groups{first_slot / spread_, (first_slot + slots) / spread_};
  return {groups, slice, slots * fold_, bands, columns};
}

std::pair<Tile, Tile> Schedule::first_repeat_tiles(const Task& task) const {
  const int64_t width = layout_.width;
  const Interval all_rows{
      layout_.first_row(task.bands.begin), layout_.first_row(task.bands.end)};
  if (task.bands.size() > 1) {
    const Tile batch{
        .start = all_rows.begin * width,
        .end = all_rows.end * width,
        .bands = task.bands.size(),
        .band = layout_.band,
        .depth = layout_.depth,
        .first_row = all_rows.begin % layout_.depth,
        .columns = width,
        .stride = width};
    return {batch, Tile{}};
  }

  const auto rectangle = [](int64_t start, int64_t rows, int64_t columns,
                            int64_t stride) {
    return Tile{
        .start = start,
        .end = start + rows * stride,
        .bands = 1,
        .band = rows,
        .depth = rows,
        .first_row = 0,
        .columns = columns,
        .stride = stride};
  };
  const Interval rows = share(
      all_rows.size(), row_slices_, task.slice % row_slices_,
      width == 1 ? kMostLanes : fold_);
  const int64_t start =
      (all_rows.begin + rows.begin) * width + task.columns.begin;
  const Tile body =
      rectangle(start, rows.size() / fold_, task.slot_count, width * fold_);
  const int64_t left_over = rows.size() % fold_ * width;
  return {body, rectangle(body.end, 1, left_over, left_over)};
}

} // namespace qdq::cpu
