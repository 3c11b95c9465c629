// The boundary between the threaded driver and one instruction set's loops.
#pragma once

#include "core/formulas/table.h"
#include "core/ops.h"
#include "cpu/packed/plan.h"
#include "cpu/tile.h"

namespace qdq::cpu {

// One task's parameters, a *slot* for each run or column of its tiles. Arrays
// are padded because loops read and write whole vectors.
template <class Carrier>
struct alignas(64) Slots {
  static constexpr int kMostFields = 5;
  static constexpr int64_t kPitch = kMostSlots + 3 * kMostLanes;

  ParameterType<Carrier> first[kPitch];
  ParameterType<Carrier> second[kPitch];
  Carrier fields[kMostFields][kPitch]; // The formula's Group, transposed.
  double sums[kPitch];
};

// One formula for one Signature.
template <class Carrier>
struct Loops {
  // Widens first..second to the range of a tile. Null if the range is given.
  void (*observe)(const Operands&, const Tile&, Slots<Carrier>&);
  // The same and faster, but it does not skip infinities.
  void (*observe_all)(const Operands&, const Tile&, Slots<Carrier>&);
  // Turns ranges in first and second into parameters, with the gains and least
  // scales in the first two fields. Null unless the formula fits a grid.
  void (*fit)(const Op&, int64_t count, Slots<Carrier>&);
  // Fills fields from first and second.
  void (*derive)(const Op&, int64_t slot_count, Slots<Carrier>&);
  // Writes a tile's output and adds to sums.
  void (*apply)(const Op&, const Operands&, const Tile&, Slots<Carrier>&);
};

using AnyLoops =
    std::variant<Loops<float>, Loops<double>, Loops<int32_t>, Loops<int64_t>>;

struct Kernels {
  const char* name;
  AnyLoops (*loops_for)(const Op&, DTypes);
  void (*look_up)(const TableOperands&, int64_t begin, int64_t end);
  PackedKernels packed;
};

extern const Kernels kBaselineKernels;
extern const Kernels kAvx2Kernels; // On x86-64 only.
extern const Kernels kAvx512Kernels; // On x86-64 only.
extern const Kernels kNeonKernels; // On aarch64 only.

} // namespace qdq::cpu
