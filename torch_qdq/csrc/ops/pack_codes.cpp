// Packing is done once for a model, so torch's own ops serve.
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include "ops/packed_weights.h"
#include "registration.h"

namespace qdq {
namespace {

void check_bytes(const char* name, const at::Tensor& bytes) {
  check_tensor(name, bytes);
  check_dtype(name, bytes.scalar_type(), {c10::kByte, c10::kChar});
  TORCH_CHECK_VALUE(bytes.dim() > 0, name, " must have an axis, but is 0-d");
}

at::Tensor pack_codes(const at::Tensor& codes, int64_t num_bits) {
  check_bytes("codes", codes);
  const bool has_nibbles = fits_nibbles(num_bits);
  if (codes.numel() > 0 && num_bits < 8) {
    const int64_t lowest = codes.is_signed() ? -(1 << (num_bits - 1)) : 0;
    const int64_t highest = lowest + (1 << num_bits) - 1;
    const int64_t lo = codes.min().item<int64_t>(),
                  hi = codes.max().item<int64_t>();
    TORCH_CHECK_VALUE(
        lowest <= lo && hi <= highest, "codes must be in ", lowest, "..",
        highest, " for num_bits=", num_bits, ", but span ", lo, "..", hi);
  }
  if (!has_nibbles) {
    return codes.clone(c10::MemoryFormat::Contiguous);
  }
  const at::Tensor even =
      codes.size(-1) % 2 ? at::constant_pad_nd(codes, {0, 1}) : codes;
  const at::Tensor low = even.slice(-1, 0, std::nullopt, 2).bitwise_and(15);
  return low.add(even.slice(-1, 1, std::nullopt, 2), 16).contiguous();
}

at::Tensor unpack_codes(
    const at::Tensor& packed, int64_t num_bits, std::optional<int64_t> length) {
  check_bytes("packed", packed);
  if (length) {
    check_packed_length(packed, *length, num_bits);
  }
  if (!fits_nibbles(num_bits)) {
    return packed.clone(c10::MemoryFormat::Contiguous);
  }
  // A shift to the right keeps the sign of a signed code.
  const at::Tensor pairs = at::stack({packed.mul(16), packed}, -1);
  const at::Tensor codes = pairs.bitwise_right_shift(4).flatten(-2);
  return codes.slice(-1, 0, length).clone(c10::MemoryFormat::Contiguous);
}

} // namespace

TORCH_LIBRARY_FRAGMENT(torch_qdq, library) {
  define_op_without_out(
      library, "pack_codes(Tensor codes, int num_bits) -> Tensor",
      TORCH_FN(pack_codes), without_gradient());
  define_op_without_out(
      library,
      "unpack_codes(Tensor packed, int num_bits, SymInt? length=None) -> "
      "Tensor",
      TORCH_FN(unpack_codes), without_gradient());
}

} // namespace qdq
