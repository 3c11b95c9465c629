// Plans a packed product, and shares it out among threads.
#include "cpu/launch.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <optional>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/runtime.h"

namespace qdq::cpu {
namespace {

// Fewer weights or inputs than this do not pay for a thread.
constexpr int64_t kPackedGrain = 32768;

int64_t round_up(int64_t count, int64_t multiple) {
  return ceil_div(count, multiple) * multiple;
}

template <class T>
std::unique_ptr<T[]> uninitialised(int64_t count) {
  return std::unique_ptr<T[]>(new T[count]);
}

// A codebook has one if it is whole bytes times a power of two.
std::optional<ByteCoding> byte_coding(const PackedWeights& weights) {
  const uint8_t flip = weights.is_signed ? 128 : 0;
  if (!weights.has_nibbles) {
    return weights.codebook ? std::nullopt
                            : std::optional(ByteCoding{{}, flip, flip, 255, 1});
  }
  for (float factor = 1; factor >= 0x1p-8f; factor /= 2) {
    float levels[16];
    bool are_whole = true;
    for (int bits = 0; bits < 16; ++bits) {
      levels[bits] = weights.level(bits) / factor;
      are_whole &= std::abs(levels[bits]) <= 255 &&
          levels[bits] == float(int32_t(levels[bits]));
    }
    if (!are_whole) {
      continue;
    }
    const auto [lo, hi] = std::minmax_element(levels, levels + 16);
    const int32_t offset = std::max(-int32_t(*lo), 0);
    ByteCoding coding{{}, flip, offset, int32_t(*hi) + offset, factor};
    for (int bits = 0; bits < 16; ++bits) {
      coding.of_nibbles[bits] = uint8_t(int32_t(levels[bits]) + offset);
    }
    return coding.highest <= 255 ? std::optional(coding) : std::nullopt;
  }
  return std::nullopt;
}

// Beyond some rows of floats, torch's matmul makes up for the pass that
// dequantizes for it. For half floats it does only with their own instructions.
bool is_matmul_faster(const PackedProduct& product) {
  if (product.grid != InputGrid::None) {
    return false;
  }
#ifdef __x86_64__
  if (product.dtype == DType::BFloat16 &&
      __builtin_cpu_supports("avx512bf16")) {
    return product.rows > 64;
  }
#endif
  return product.dtype == DType::Float32 && product.rows > 256;
}

class Padding {
 public:
  Padding(int64_t rows, int64_t panel_rows)
      : rows_(rows), panel_rows_(panel_rows) {}

  // With a stride of 0, all rows share one element.
  template <class T>
  PaddedRows of(const T* elements, int64_t stride_in_elements) {
    if (!elements) {
      return {};
    }
    const auto* data = reinterpret_cast<const uint8_t*>(elements);
    const int64_t stride = stride_in_elements * sizeof(T);
    const int64_t overrun = round_up(stride, kLoadBytes) - stride;
    const int64_t safe_rows = stride == 0
        ? 0
        : at_least<int64_t>(rows_ - ceil_div(overrun, stride), 0);
    const int64_t first = safe_rows / panel_rows_ * panel_rows_;
    auto& copy = copies_[count_++];
    copy.resize(round_up(rows_ - first, panel_rows_) * stride + kLoadBytes);
    const int64_t bytes = stride == 0 ? sizeof(T) : (rows_ - first) * stride;
    std::copy_n(data + first * stride, bytes, copy.data());
    return {data, copy.data(), first, stride};
  }

 private:
  int64_t rows_, panel_rows_;
  std::vector<uint8_t> copies_[3];
  int count_ = 0;
};

// The longest that divides `longest` and every block that is less than a row.
int64_t run_length(const PackedProduct& product, int64_t longest) {
  for (const int64_t block : {product.weights.block, product.input_block}) {
    if (block < product.weights.length) {
      longest = std::gcd(longest, block);
    }
  }
  return longest;
}

std::vector<WeightRun> cut_into_runs(
    const PackedProduct& product, int64_t run) {
  const int64_t length = product.weights.length;
  std::vector<WeightRun> runs(ceil_div(length, run));
  int64_t block_end = 0, input_block_end = 0;
  int32_t block = -1;
  for (size_t index = 0; index < runs.size(); ++index) {
    const int64_t start = index * run;
    bool starts = start % PackedProduct::kLongestSum == 0;
    if (start == block_end) {
      block_end += product.weights.block, ++block, starts = true;
    }
    if (start == input_block_end) {
      input_block_end += product.input_block, starts = true;
    }
    runs[index] = {block, starts, true};
    if (index > 0) {
      runs[index - 1].ends = starts;
    }
  }
  runs.back().ends = !product.takes_codes(); // Or the sum is the output.
  return runs;
}

} // namespace

bool try_launch(const PackedProduct& product) {
  const PackedWeights& weights = product.weights;
  const auto coding = byte_coding(weights);
  const auto [lowest, highest] = product.quantizer.affine.codes;
  const bool has_grid = product.grid != InputGrid::None;
  if (!coding || is_matmul_faster(product) ||
      run_length(product, kUnit) != kUnit || product.dtype == DType::Float64 ||
      (has_grid && highest - lowest > 255)) {
    return false;
  }

  const int32_t middle = has_grid ? (lowest + highest + 1) >> 1 : 0;
  const PackedLoops loops = active_kernels().packed.loops_for(
      coding->highest, has_grid ? at_least<int64_t>(middle - lowest, 1) : 0);
  const int64_t run = run_length(product, loops.longest_run);
  const std::vector<WeightRun> runs = cut_into_runs(product, run);
  const int64_t most_rows = std::min(product.rows, kMostInputRows);
  const int64_t whole_spans = round_up(weights.length, loops.span);
  const auto arranged =
      uninitialised<uint8_t>(most_rows * whole_spans * loops.value_bytes);
  const auto input_runs = uninitialised<InputRun>(most_rows * runs.size());
  const bool is_zero_known =
      product.grid == InputGrid::Given || product.quantizer.symmetric;
  Padding padding(weights.rows, loops.panel_rows);
  PackedPlan plan{
      .product = product,
      .coding = *coding,
      .codes = padding.of(weights.codes, weights.row_bytes()),
      .scales = padding.of(weights.scales, weights.scales_per_row),
      .zero_points = padding.of(weights.zero_points, weights.scales_per_row),
      .length = round_up(weights.length, kUnit),
      .blocks = round_up(runs.back().block + 1, kLoadBytes),
      .run = run,
      .runs = runs.data(),
      .middle_code = middle,
      .has_input_zero = loops.value_bytes == 1 &&
          !(is_zero_known && product.input_zero_point == middle),
      .first_row = 0,
      .rows = 0,
      .arranged = arranged.get(),
      .input_runs = input_runs.get()};

  const auto arrange = [&](int64_t begin, int64_t end) {
    const auto scratch = uninitialised<float>(2 * plan.length);
    for (int64_t row = begin; row < end; ++row) {
      loops.arrange(plan, row, scratch.get());
    }
  };
  const auto multiply = [&](int64_t begin, int64_t end) {
    const auto scratch =
        uninitialised<float>(2 * plan.blocks * loops.panel_rows);
    loops.multiply(plan, begin, end, scratch.get());
  };
  for (; plan.first_row < product.rows; plan.first_row += most_rows) {
    plan.rows = std::min(most_rows, product.rows - plan.first_row);
    parallel_for(plan.rows, ceil_div(kPackedGrain / 2, plan.length), arrange);
    parallel_for(
        ceil_div(weights.rows, loops.panel_rows),
        ceil_div(kPackedGrain, plan.length * loops.panel_rows * plan.rows),
        multiply);
  }
  return true;
}

void launch(const PackedDequantization& job) {
  if (job.weights.length > 0) {
    const auto dequantize = [&](int64_t begin, int64_t end) {
      active_kernels().packed.dequantize(job, begin, end);
    };
    parallel_for(
        job.weights.rows, ceil_div(kPackedGrain, job.weights.length),
        dequantize);
  }
}

} // namespace qdq::cpu
