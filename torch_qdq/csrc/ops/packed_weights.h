// From the tensors of packed weights to what kernels take.
#pragma once

#include "call.h"

namespace qdq {

// Checks num_bits, and says whether two codes of that width share a byte.
bool fits_nibbles(int64_t num_bits);

// Checks that the last axis has the bytes of `length` codes. The message calls
// that `length_name`.
void check_packed_length(
    const at::Tensor& packed,
    int64_t length,
    int64_t num_bits,
    const char* length_name = "a length");

class PackedMatrix {
 public:
  // Checks shapes and dtypes. Any value of a scale or a zero point is valid.
  PackedMatrix(
      const at::Tensor& packed,
      const at::Tensor& scale,
      const OptionalTensor& zero_point,
      const OptionalTensor& codebook,
      int64_t length,
      int64_t num_bits,
      std::optional<int64_t> block_size,
      const char* length_name = "a length");

  const PackedWeights& weights() const {
    return weights_;
  }

  at::Tensor dequantized(c10::ScalarType dtype) const;

  // Calls visit(first row, those rows in float), for a few rows at a time.
  void for_each_tile(
      c10::ScalarType dtype,
      c10::function_ref<void(int64_t, const at::Tensor&)> visit) const;

 private:
  at::Tensor new_rows(int64_t count, c10::ScalarType dtype) const;
  void dequantize_into(const at::Tensor& rows, int64_t first_row) const;

  at::Tensor codes_, scales_, zero_points_, codebook_;
  PackedWeights weights_;
};

} // namespace qdq
