// Runs a formula's loops over a Schedule, on threads.
#include "cpu/launch.h"

#include <vector>

#include "cpu/kernels.h"
#include "cpu/parameters.h"
#include "cpu/runtime.h"
#include "cpu/schedule.h"

namespace qdq::cpu {
namespace {

// Sums are scheduled for this many workers whatever the thread count, which
// fixes the order of their additions.
constexpr int64_t kSummingWorkers = 32;

// A result per group from each slice, until all slices are done.
template <class T>
class Partials {
 public:
  Partials(int64_t slices, int64_t groups)
      : slices_(slices), groups_(groups), values_(slices * groups) {}

  void put(const Task& task, const T* values) {
    T* row = values_.data() + task.slice * groups_;
    std::copy_n(values, task.groups.size(), row + task.groups.begin);
  }

  template <class Merge>
  void merge_into(T* values, Interval groups, Merge merge) const {
    const T* row = values_.data() + groups.begin;
    std::copy_n(row, groups.size(), values);
    for (int64_t slice = 1; slice < slices_; ++slice) {
      std::transform(
          values, values + groups.size(), row + slice * groups_, values, merge);
    }
  }

 private:
  int64_t slices_;
  int64_t groups_;
  std::vector<T> values_;
};

// From ranges in the slots to parameters, which one of a group's tasks reports.
template <class Carrier>
void fit_grids(
    const Op& op,
    const Operands& operands,
    Loops<Carrier> loops,
    Interval groups,
    bool reports,
    Slots<Carrier>& slots) {
  const int64_t count = groups.size();
  read_parameter(operands.gain, groups.begin, count, slots.fields[0]);
  read_parameter(operands.min_scale, groups.begin, count, slots.fields[1]);
  loops.fit(op, count, slots);
  if (reports && operands.fitted_scales) {
    std::copy_n(slots.first, count, operands.fitted_scales + groups.begin);
    std::copy_n(
        slots.second, count, operands.fitted_zero_points + groups.begin);
  }
}

template <class Carrier>
class Launch {
 public:
  Launch(const Op& op, const Operands& operands, Loops<Carrier> loops)
      : op_(op),
        operands_(operands),
        loops_(loops),
        schedule_(
            operands.layout, operands.sums ? kSummingWorkers : thread_count()) {
  }

  void run() const {
    if (loops_.observe) {
      run_observing();
    } else if (operands_.sums) {
      run_summing();
    } else {
      for_each_task([&](const Task& task, Slots<Carrier>& slots) {
        read_parameters(task, slots);
        apply(task, slots);
      });
    }
  }

 private:
  void run_observing() const {
    if (schedule_.slices() == 1) {
      for_each_task([&](const Task& task, Slots<Carrier>& slots) {
        // An output in which the products had waited could not be streamed.
        alignas(64) Carrier room[kBatchElements];
        void* const products =
            operands_.factors.columns && schedule_.is_one_small_tile(task)
            ? room
            : nullptr;
        observe(task, slots, products);
        apply(task, slots, products);
      });
      return;
    }
    Partials<ParameterType<Carrier>> lows(
        schedule_.slices(), operands_.layout.groups());
    auto highs = lows;
    for_each_task([&](const Task& task, Slots<Carrier>& slots) {
      observe(task, slots);
      lows.put(task, slots.first);
      highs.put(task, slots.second);
    });
    for_each_task([&](const Task& task, Slots<Carrier>& slots) {
      lows.merge_into(slots.first, task.groups, Lower{});
      highs.merge_into(slots.second, task.groups, Higher{});
      apply(task, slots);
    });
  }

  void run_summing() const {
    if (schedule_.slices() == 1) {
      for_each_task([&](const Task& task, Slots<Carrier>& slots) {
        apply_and_sum(task, slots);
        std::copy_n(
            slots.sums, task.groups.size(), operands_.sums + task.groups.begin);
      });
      return;
    }
    const int64_t groups = operands_.layout.groups();
    Partials<double> sums(schedule_.slices(), groups);
    for_each_task([&](const Task& task, Slots<Carrier>& slots) {
      apply_and_sum(task, slots);
      sums.put(task, slots.sums);
    });
    sums.merge_into(operands_.sums, {0, groups}, Plus{});
  }

  template <class Body>
  void for_each_task(Body body) const {
    const auto run_tasks = [&](int64_t begin, int64_t end) {
      Slots<Carrier> slots;
      for (int64_t index = begin; index < end; ++index) {
        body(schedule_.task(index), slots);
      }
    };
    parallel_for(schedule_.tasks(), schedule_.grain(), run_tasks);
  }

  void read_parameters(const Task& task, Slots<Carrier>& slots) const {
    const auto [begin, end] = task.groups;
    read_parameter(operands_.first, begin, end - begin, slots.first);
    read_parameter(operands_.second, begin, end - begin, slots.second);
  }

  void observe(
      const Task& task, Slots<Carrier>& slots, void* products = nullptr) const {
    const auto observe_with = [&](auto loop) {
      std::fill_n(slots.first, task.slot_count + kMostLanes, 0);
      std::fill_n(slots.second, task.slot_count + kMostLanes, 0);
      schedule_.for_each_tile(task, [&](Tile tile) {
        tile.products = products;
        loop(operands_, tile, slots);
      });
    };
    observe_with(loops_.observe_all);
    int any_infinite = 0;
    for (int64_t slot = 0; slot < task.slot_count; ++slot) {
      // Their signs differ, so the sum cannot overflow.
      any_infinite |= !is_finite(slots.first[slot] + slots.second[slot]);
    }
    if (any_infinite) {
      observe_with(loops_.observe);
    }
    schedule_.contract(task, slots.first, Lower{});
    schedule_.contract(task, slots.second, Higher{});
  }

  void apply(
      const Task& task, Slots<Carrier>& slots, void* products = nullptr) const {
    if (loops_.fit) {
      fit_grids(op_, operands_, loops_, task.groups, task.slice == 0, slots);
    }
    schedule_.expand(task, slots.first);
    schedule_.expand(task, slots.second);
    loops_.derive(op_, task.slot_count, slots);
    schedule_.for_each_tile(task, [&](Tile tile) {
      tile.products = products;
      loops_.apply(op_, operands_, tile, slots);
    });
  }

  void apply_and_sum(const Task& task, Slots<Carrier>& slots) const {
    read_parameters(task, slots);
    std::fill_n(slots.sums, task.slot_count + kMostLanes, 0);
    apply(task, slots);
    schedule_.contract(task, slots.sums, Plus{});
  }

  const Op& op_;
  const Operands& operands_;
  Loops<Carrier> loops_;
  Schedule schedule_;
};

// Apart from the main pass, because an empty input has ranges too.
template <class Carrier>
void report_ranges(
    const Op& op, const Operands& operands, Loops<Carrier> loops) {
  const auto report = [&](int64_t begin, int64_t end) {
    Slots<Carrier> slots;
    for (int64_t group = begin; group < end; group += kMostSlots) {
      const int64_t count = std::min(kMostSlots, end - group);
      read_parameter(operands.first, group, count, slots.first);
      read_parameter(operands.second, group, count, slots.second);
      loops.derive(op, count, slots);
      std::copy_n(slots.fields[0], count, operands.lows + group);
      std::copy_n(slots.fields[1], count, operands.highs + group);
    }
  };
  parallel_for(operands.layout.groups(), kGrain, report);
}

template <class Carrier>
void fit_empty_groups(
    const Op& op, const Operands& operands, Loops<Carrier> loops) {
  Slots<Carrier> slots;
  const int64_t count = operands.layout.groups();
  for (int64_t group = 0; group < count; group += kMostSlots) {
    const Interval groups{group, std::min(group + kMostSlots, count)};
    std::fill_n(slots.first, groups.size(), 0);
    std::fill_n(slots.second, groups.size(), 0);
    fit_grids(op, operands, loops, groups, true, slots);
  }
}

} // namespace

void launch(const Op& op, const Operands& operands) {
  const auto run = [&](auto loops) {
    if (operands.lows) {
      report_ranges(op, operands, loops);
    }
    if (operands.layout.elements() > 0) {
      Launch(op, operands, loops).run();
    } else if (operands.sums) {
      std::fill_n(operands.sums, operands.layout.groups(), 0);
    } else if (operands.fitted_scales) {
      fit_empty_groups(op, operands, loops);
    }
  };
  std::visit(run, active_kernels().loops_for(op, operands.dtypes));
}

void launch(const TableOperands& operands) {
  // Cuts fall on whole cache lines. Bytes are so quick that a thread needs
  // more.
  constexpr int64_t kLine = 64;
  const int64_t grain = operands.interpolates ? kGrain : 4 * kGrain;
  const auto look_up = [&](int64_t begin, int64_t end) {
    active_kernels().look_up(
        operands, begin * kLine, std::min(end * kLine, operands.count));
  };
  parallel_for(ceil_div(operands.count, kLine), grain / kLine, look_up);
}

} // namespace qdq::cpu
