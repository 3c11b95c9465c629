// Drives some of the kernels over awkward layouts, in buffers of the exact
// size, for the sanitizers to watch. Other tests check the values.
#include <cstdio>
#include <vector>

#include "cuda/kernels.cuh"
#include "host_stream.h"

using namespace qdq;

namespace {

using Observing = QuantizeAndDequantize<Range::Observed>;
using Summing = FakeQuantizeAffineBackward<Gradients::InputAndScale>;

template <class Input, class Output>
void run(const Op& op, const Layout& layout, int misalignment) {
  std::vector<Input> input(layout.elements() + misalignment, Input{1});
  std::vector<Input> other(layout.elements(), Input{1});
  std::vector<Output> output(layout.elements());
  std::vector<float> ones(layout.groups(), 1);
  std::vector<float> lows = ones;
  std::vector<float> highs = ones;
  std::vector<double> sums(layout.groups());

  Operands operands;
  operands.layout = layout;
  operands.input = input.data() + misalignment;
  operands.other = other.data();
  operands.output = output.data();
  operands.first = operands.second = {ones.data(), DType::Float32, true};
  operands.sums = std::holds_alternative<Summing>(op) ? sums.data() : nullptr;
  if (std::holds_alternative<Quantize>(op)) {
    operands.lows = lows.data();
    operands.highs = highs.data();
  }
  shim::HostStream stream;
  cuda::launch(op, operands, stream);
}

template <class Code, class Output>
void look_up(TableLayout layout, int64_t count, int misalignment) {
  const bool interpolates = sizeof(Code) == 2;
  const int64_t size = interpolates ? kInt16TableSize : kByteTableSize;
  std::vector<Code> host_table(size, 1);
  std::vector<Code> table(size);
  std::vector<Code> input(count + misalignment);
  std::vector<Output> output(count);
  for (size_t i = 0; i < input.size(); ++i) {
    input[i] = Code(i * 127);
  }
  shim::HostStream stream;
  cuda::upload(table.data(), host_table.data(), size * sizeof(Code), stream);
  cuda::launch(
      {input.data() + misalignment, table.data(), output.data(), count,
       interpolates, layout},
      stream);
}

void sort_codebook(int count, int leaves) {
  const std::vector<float> codebook(count, 1);
  std::vector<float> tree(SearchTree{nullptr, leaves}.length());
  shim::HostStream stream;
  cuda::launch(
      CodebookSort{codebook.data(), tree.data(), count, leaves, false}, stream);
}

// A block of 0 stands for one scale.
template <class Output>
void unpack(DType dtype, int64_t length, int64_t block, int misalignment) {
  for (const bool has_nibbles : {false, true}) {
    PackedWeights weights{
        .rows = 7,
        .length = length,
        .block = block ? block : length,
        .scales_per_row = block ? ceil_div(length, block) : 0,
        .has_nibbles = has_nibbles};
    const std::vector<uint8_t> codes(weights.rows * weights.row_bytes(), 255);
    const std::vector<uint8_t> zero_points(weights.scale_count());
    const std::vector<float> scales(weights.scale_count());
    const std::vector<float> codebook(weights.entries());
    std::vector<Output> output(weights.rows * length + misalignment);
    weights.codes = codes.data();
    weights.scales = scales.data();
    weights.zero_points = zero_points.data();
    weights.codebook = codebook.data();
    shim::HostStream stream;
    cuda::launch(
        PackedDequantization{weights, output.data() + misalignment, dtype},
        stream);
  }
}

} // namespace

cuda::Kernels cuda::select_kernels(const Op& op, DTypes) {
  if (std::holds_alternative<Observing>(op)) {
    return KernelsOf<Observing, Signature<float, BFloat16, BFloat16>>::get();
  }
  if (std::holds_alternative<Summing>(op)) {
    return KernelsOf<Summing, Signature<float, float, float, float>>::get();
  }
  return KernelsOf<Quantize, Signature<float, double, int8_t>>::get();
}

int main() {
  const Layout layouts[] = {
      Layout::empty(3),
      Layout::per_tensor(1),
      Layout::per_tensor(3001),
      Layout::per_tensor(70001),
      Layout::per_axis(1, 301, 9),
      Layout::per_axis(7, 3, 1031),
      Layout::per_axis(1, 2, 17000),
      Layout::per_axis(2001, 3, 1),
      Layout::per_axis(131, 67, 1),
      Layout::per_block(5, 70, 1, 32),
      Layout::per_block(3, 70, 9, 32),
      Layout::per_block(2, 701, 3, 301),
  };
  const CodeRange codes{-128, 127};
  const Rounding even = Rounding::HalfToEven;
  for (const int misalignment : {0, 1}) {
    for (const Layout& layout : layouts) {
      run<BFloat16, BFloat16>(
          Observing{{}, {8, true, false}, even}, layout, misalignment);
      run<float, float>(
          Summing{{{}, codes, even, false}}, layout, misalignment);
      run<double, int8_t>(
          Quantize{{}, {codes, Mode::Scaled, Span::Full}, even, 0}, layout,
          misalignment);
    }
    for (const int64_t length : {1, 64, 301}) {
      for (const int64_t block : {0, 1, 5, 32}) {
        unpack<Float16>(DType::Float16, length, block, misalignment);
        unpack<double>(DType::Float64, length, block, misalignment);
      }
    }
    for (const int64_t count : {1, 20001}) {
      look_up<int8_t, int8_t>(TableLayout::Tosa, count, misalignment);
      look_up<int16_t, int16_t>(TableLayout::LiteRT, count, misalignment);
      look_up<int16_t, int32_t>(TableLayout::Tosa, count, misalignment);
    }
  }
  sort_codebook(1, kFewEntries);
  sort_codebook(37, 64);
  sort_codebook(kMostEntries, kMostEntries);
  std::puts("finished");
}
