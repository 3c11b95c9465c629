#include "ops/packed_weights.h"

namespace qdq {
namespace {

// On a CPU a tile stays in the last cache. On a GPU each one is two launches.
constexpr int64_t kCpuTileElements = 1 << 20;
constexpr int64_t kGpuTileElements = 1 << 26;

void check_beside_packed(NamedTensor given, const at::Tensor& packed) {
  const auto& [name, tensor] = given;
  check_tensor(name, tensor);
  TORCH_CHECK_VALUE(
      tensor.is_cpu() || tensor.device() == packed.device(), name,
      " must be on the CPU or on the device of packed, ", packed.device(),
      ", but is on ", tensor.device());
}

// Whether it has a value for each group, and not one for all.
bool check_groups(NamedTensor given, at::IntArrayRef shape) {
  const auto& [name, tensor] = given;
  const bool is_shared =
      tensor.dim() == 0 || tensor.sizes() == at::IntArrayRef(1);
  TORCH_CHECK_VALUE(
      is_shared || tensor.sizes() == shape, name,
      " must be one value or have the shape ", shape, " for the rows of packed",
      shape.size() == 1 ? ", as block_size is None" : " and block_size",
      ", but got ", tensor.sizes());
  return !is_shared;
}

at::Tensor as_float32(const at::Tensor& floats) {
  return floats.scalar_type() == c10::kFloat ? floats : floats.to(c10::kFloat);
}

at::Tensor as_codes(const at::Tensor& zero_point, const at::Tensor& packed) {
  if (zero_point.scalar_type() == packed.scalar_type()) {
    return zero_point;
  }
  at::Tensor codes = zero_point.to(packed.scalar_type());
  TORCH_CHECK_VALUE(
      codes.to(c10::kLong).equal(zero_point.to(c10::kLong)),
      "zero_point must fit the dtype of packed, ",
      dtype_name(packed.scalar_type()));
  return codes;
}

template <class T>
const T* data_of(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<const T*>(tensor.const_data_ptr())
                          : nullptr;
}

} // namespace

bool fits_nibbles(int64_t num_bits) {
  TORCH_CHECK_VALUE(
      1 <= num_bits && num_bits <= 8, "num_bits must be in 1..8, but got ",
      num_bits);
  return num_bits <= 4;
}

void check_packed_length(
    const at::Tensor& packed,
    int64_t length,
    int64_t num_bits,
    const char* length_name) {
  const int64_t bytes = fits_nibbles(num_bits) ? ceil_div(length, 2) : length;
  TORCH_CHECK_VALUE(
      length >= 0 && packed.size(-1) == bytes, "packed must have rows of ",
      bytes, " bytes for ", length_name, " of ", length,
      " and num_bits=", num_bits, ", but has the shape ", packed.sizes());
}

PackedMatrix::PackedMatrix(
    const at::Tensor& packed,
    const at::Tensor& scale,
    const OptionalTensor& zero_point,
    const OptionalTensor& codebook,
    int64_t length,
    int64_t num_bits,
    std::optional<int64_t> block_size,
    const char* length_name) {
  check_tensor("packed", packed);
  check_dtype("packed", packed.scalar_type(), {c10::kByte, c10::kChar});
  TORCH_CHECK_VALUE(
      packed.dim() == 2, "packed must be a matrix, but has the shape ",
      packed.sizes());
  check_packed_length(packed, length, num_bits, length_name);
  TORCH_CHECK_VALUE(
      block_size.value_or(1) >= 1, "block_size must be 1 or more, but got ",
      *block_size);
  const int64_t rows = packed.size(0);
  const int64_t blocks = block_size ? ceil_div(length, *block_size) : 1;
  const int64_t sizes[] = {rows, blocks};
  const at::IntArrayRef shape(sizes, block_size ? 2 : 1);

  check_beside_packed({"scale", scale}, packed);
  check_dtype("scale", scale.scalar_type(), kFloats);
  bool has_groups = check_groups({"scale", scale}, shape);
  if (is_given(zero_point)) {
    TORCH_CHECK_VALUE(
        !is_given(codebook), "zero_point must be None if there is a codebook");
    check_beside_packed({"zero_point", *zero_point}, packed);
    check_dtype("zero_point", zero_point->scalar_type(), kIntegers);
    has_groups |= check_groups({"zero_point", *zero_point}, shape);
  }
  const auto for_kernel = [&](const at::Tensor& values, bool is_spread) {
    const bool expands = is_spread && values.sizes() != shape;
    return moved_to(
        packed.device(),
        (expands ? values.expand(shape) : values).contiguous());
  };
  codes_ = packed.contiguous();
  scales_ = for_kernel(as_float32(scale), has_groups);
  if (is_given(zero_point)) {
    zero_points_ = for_kernel(as_codes(*zero_point, packed), has_groups);
  }
  weights_ = {
      .codes = data_of<uint8_t>(codes_),
      .scales = data_of<float>(scales_),
      .zero_points = data_of<uint8_t>(zero_points_),
      .rows = rows,
      .length = length,
      .block =
          has_groups ? at_most(block_size.value_or(length), length) : length,
      .scales_per_row = has_groups ? blocks : 0,
      .has_nibbles = fits_nibbles(num_bits),
      .is_signed = packed.scalar_type() == c10::kChar};
  if (is_given(codebook)) {
    check_beside_packed({"codebook", *codebook}, packed);
    check_dtype("codebook", codebook->scalar_type(), kFloats);
    TORCH_CHECK_VALUE(
        codebook->sizes() == at::IntArrayRef(weights_.entries()),
        "codebook must have the shape [", weights_.entries(),
        "] for num_bits=", num_bits, ", but got ", codebook->sizes());
    codebook_ = for_kernel(as_float32(*codebook), false);
    weights_.codebook = data_of<float>(codebook_);
  }
}

at::Tensor PackedMatrix::dequantized(c10::ScalarType dtype) const {
  at::Tensor rows = new_rows(weights_.rows, dtype);
  dequantize_into(rows, 0);
  return rows;
}

void PackedMatrix::for_each_tile(
    c10::ScalarType dtype,
    c10::function_ref<void(int64_t, const at::Tensor&)> visit) const {
  const int64_t elements =
      codes_.is_cpu() ? kCpuTileElements : kGpuTileElements;
  const int64_t most =
      ceil_div(elements, at_least<int64_t>(weights_.length, 1));
  const int64_t tiles = at_least<int64_t>(ceil_div(weights_.rows, most), 1);
  const at::Tensor room = new_rows(ceil_div(weights_.rows, tiles), dtype);
  for (int64_t first = 0; first < weights_.rows; first += room.size(0)) {
    const at::Tensor tile = room.slice(0, 0, weights_.rows - first);
    dequantize_into(tile, first);
    visit(first, tile);
  }
}

at::Tensor PackedMatrix::new_rows(int64_t count, c10::ScalarType dtype) const {
  return codes_.new_empty(
      {count, weights_.length}, codes_.options().dtype(dtype));
}

void PackedMatrix::dequantize_into(
    const at::Tensor& rows, int64_t first_row) const {
  PackedWeights part = weights_;
  part.rows = rows.size(0);
  part.codes += first_row * part.row_bytes();
  part.scales += first_row * part.scales_per_row;
  part.zero_points += part.zero_points ? first_row * part.scales_per_row : 0;
  launch(
      codes_.device(),
      PackedDequantization{
          part, rows.mutable_data_ptr(), kernel_dtype(rows.scalar_type())});
}

} // namespace qdq
