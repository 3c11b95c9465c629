#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "ops/affine.h"
#include "ops/packed_weights.h"
#include "registration.h"

namespace qdq {
namespace {

enum class InputRange { None, Static, PerTensor, PerToken };

// How the input is quantized on its way in.
class InputQuantizer {
 public:
  InputQuantizer(
      std::optional<std::string_view> range,
      const OptionalTensor& scale,
      const OptionalTensor& zero_point,
      std::optional<int64_t> block_size,
      const AffineGrid& grid,
      bool symmetric)
      : range_(
            !range ? InputRange::None
                   : parse_choice<InputRange>(
                         "input_range",
                         *range,
                         {{"static", InputRange::Static},
                          {"per_tensor", InputRange::PerTensor},
                          {"per_token", InputRange::PerToken}})),
        formula_{{}, symmetric, {grid}},
        scale_(scale),
        zero_point_(zero_point),
        block_size_(block_size) {
    const bool is_static = range_ == InputRange::Static;
    TORCH_CHECK_VALUE(
        is_given(scale) == is_static && (is_static || !is_given(zero_point)),
        "input_range='static' needs an input_scale, and only it takes that or "
        "an input_zero_point");
    TORCH_CHECK_VALUE(
        !block_size || (range_ == InputRange::PerToken && *block_size >= 1),
        "input_block_size must be 1 or more, and needs "
        "input_range='per_token'");
    if (is_static) {
      read_grid();
    } else if (range_ != InputRange::None) {
      formula_ = fitted_to(grid, symmetric);
    }
  }

  bool is_active() const {
    return range_ != InputRange::None;
  }

  // For a kernel on the host.
  void describe(const at::Tensor& input, PackedProduct& product) {
    if (range_ == InputRange::PerTensor) {
      Call call(input, std::nullopt);
      call.set_fit({}, {});
      const at::Tensor unused = call.new_output(input.scalar_type());
      std::tie(scale_, zero_point_) = call.run_and_fit(formula_);
      read_grid();
    }
    product.grid =
        range_ == InputRange::PerToken ? InputGrid::Fitted : InputGrid::Given;
    product.quantizer = formula_;
    const int64_t length = product.weights.length;
    product.input_block = at_most(block_size_.value_or(length), length);
    product.input_scale = float(scale_value_.constant);
    // The kernels hold codes in float32, which is exact only near 0.
    const auto zero_point = int64_t(zero_point_value_.constant);
    product.quantizer.affine.codes.min -= zero_point;
    product.quantizer.affine.codes.max -= zero_point;
  }

  at::Tensor fake_quantized(const at::Tensor& rows) const {
    Call call = range_ == InputRange::PerToken
        ? Call(rows, 1, block_size_.value_or(rows.size(1)))
        : Call(rows, std::nullopt);
    at::Tensor output = call.new_output(rows.scalar_type());
    if (range_ == InputRange::Static) {
      call.set_scale(scale_, rows.scalar_type());
      call.set_zero_point(zero_point_, formula_.affine.codes, kLimits);
      call.run(formula_.affine);
    } else {
      call.set_fit({}, {});
      call.run(formula_);
    }
    return output;
  }

 private:
  static constexpr const char* kLimits = "quant_min and quant_max";

  // A GPU's kernel checks values that are there.
  static bool read(NamedTensor given, DTypeList dtypes, Parameter& value) {
    const auto& [name, tensor] = given;
    check_tensor(name, tensor);
    check_dtype(name, tensor.scalar_type(), dtypes);
    TORCH_CHECK_VALUE(
        tensor.dim() <= 1 && tensor.numel() == 1, name,
        " must be one value, but has the shape ", tensor.sizes());
    if (is_on_host(tensor)) {
      const Parameter stored{
          tensor.const_data_ptr(), kernel_dtype(tensor.scalar_type())};
      cpu::read_parameter(stored, 0, 1, &value.constant);
    }
    return is_on_host(tensor);
  }

  void read_grid() {
    if (read({"input_scale", *scale_}, kFloats, scale_value_)) {
      check_scale({"input_scale", scale_value_}, DType::Float32);
    }
    if (!is_given(zero_point_) ||
        read(
            {"input_zero_point", *zero_point_}, kIntegers, zero_point_value_)) {
      check_zero_point(
          {"input_zero_point", zero_point_value_}, formula_.affine.codes,
          kLimits);
    }
  }

  InputRange range_;
  FakeQuantizeDynamic formula_;
  OptionalTensor scale_, zero_point_;
  std::optional<int64_t> block_size_;
  Parameter scale_value_, zero_point_value_;
};

void check_with_packed(NamedTensor given, const at::Tensor& packed) {
  const auto& [name, tensor] = given;
  check_tensor(name, tensor);
  check_tensor("packed", packed);
  TORCH_CHECK_VALUE(tensor.dim() > 0, name, " must have an axis, but is 0-d");
  TORCH_CHECK_VALUE(
      tensor.device() == packed.device(), name,
      " must be on the device of packed, ", packed.device(), ", but is on ",
      tensor.device());
}

int64_t count_rows(const at::Tensor& input) {
  return c10::multiply_integers(input.sizes().slice(0, input.dim() - 1));
}

at::Tensor rows_of(const at::Tensor& input) {
  return input.reshape({count_rows(input), input.size(-1)});
}

at::Tensor with_width(
    const at::Tensor& input, int64_t width, c10::ScalarType dtype) {
  at::DimVector shape(input.sizes());
  shape.back() = width;
  return input.new_empty(shape, input.options().dtype(dtype));
}

// The input is contiguous.
PackedProduct product_of(
    const PackedMatrix& matrix,
    const at::Tensor& input,
    const at::Tensor& bias,
    const at::Tensor& output) {
  return {
      .weights = matrix.weights(),
      .input = input.const_data_ptr(),
      .bias = bias.defined() ? bias.const_data_ptr() : nullptr,
      .output = output.mutable_data_ptr(),
      .rows = count_rows(input),
      .dtype = kernel_dtype(input.scalar_type()),
      .input_block = input.size(-1)};
}

void multiply_by_tiles(
    const PackedMatrix& matrix,
    const at::Tensor& rows,
    const at::Tensor& bias,
    const at::Tensor& output) {
  matrix.for_each_tile(
      rows.scalar_type(), [&](int64_t first, const at::Tensor& tile) {
        at::Tensor columns = output.narrow(1, first, tile.size(0));
        if (bias.defined()) {
          at::addmm_out(
              columns, bias.narrow(0, first, tile.size(0)), rows, tile.t());
        } else {
          at::mm_out(columns, rows, tile.t());
        }
      });
}

at::Tensor packed_linear(
    const at::Tensor& input,
    const at::Tensor& packed,
    const at::Tensor& scale,
    const OptionalTensor& zero_point,
    const OptionalTensor& given_bias,
    int64_t num_bits,
    std::optional<int64_t> block_size,
    const OptionalTensor& codebook,
    std::optional<std::string_view> input_range,
    const OptionalTensor& input_scale,
    const OptionalTensor& input_zero_point,
    std::optional<int64_t> input_block_size,
    int64_t quant_min,
    int64_t quant_max,
    std::string_view round_mode,
    bool reciprocal,
    bool symmetric) {
  check_input(input, kFloats);
  check_with_packed({"input", input}, packed);
  const PackedMatrix matrix(
      packed, scale, zero_point, codebook, input.size(-1), num_bits, block_size,
      "an input length");
  const int64_t outputs = matrix.weights().rows;
  const c10::ScalarType dtype = input.scalar_type();
  at::Tensor bias;
  if (is_given(given_bias)) {
    check_with_packed({"bias", *given_bias}, packed);
    check_dtype("bias", given_bias->scalar_type(), kFloats);
    TORCH_CHECK_VALUE(
        given_bias->sizes() == at::IntArrayRef(outputs),
        "bias must have the shape [", outputs,
        "] for the rows of packed, but got ", given_bias->sizes());
    bias = given_bias->to(dtype).contiguous();
  }
  InputQuantizer quantizer(
      input_range, input_scale, input_zero_point, input_block_size,
      affine_grid(c10::kInt, quant_min, quant_max, round_mode, reciprocal),
      symmetric);
  if (is_given(input_scale)) {
    check_parameter_device({"input_scale", *input_scale}, input);
  }
  if (is_given(input_zero_point)) {
    check_parameter_device({"input_zero_point", *input_zero_point}, input);
  }

  at::Tensor output = with_width(input, outputs, dtype);
  if (output.numel() == 0 || input.numel() == 0) {
    return bias.defined() ? output.copy_(bias) : output.zero_();
  }
  at::Tensor floats = input.contiguous();
  if (quantizer.is_active()) {
    if (is_on_host(floats)) {
      PackedProduct product = product_of(matrix, floats, bias, output);
      quantizer.describe(floats, product);
      if (try_launch(input.device(), product)) {
        return output;
      }
    }
    floats = quantizer.fake_quantized(rows_of(floats));
  }
  if (!try_launch(input.device(), product_of(matrix, floats, bias, output))) {
    multiply_by_tiles(matrix, rows_of(floats), bias, rows_of(output));
  }
  return output;
}

// grad @ weights. Half floats are added up in float32.
at::Tensor packed_linear_backward(
    const at::Tensor& grad,
    const at::Tensor& packed,
    const at::Tensor& scale,
    const OptionalTensor& zero_point,
    const OptionalTensor& codebook,
    int64_t length,
    int64_t num_bits,
    std::optional<int64_t> block_size) {
  check_with_packed({"grad", grad}, packed);
  check_dtype("grad", grad.scalar_type(), kFloats);
  const PackedMatrix matrix(
      packed, scale, zero_point, codebook, length, num_bits, block_size);
  TORCH_CHECK_VALUE(
      grad.size(-1) == packed.size(0),
      "grad must have a column for each of the ", packed.size(0),
      " rows of packed, but has the shape ", grad.sizes());
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      c10::autocast_dispatch_keyset);
  const c10::ScalarType dtype = grad.scalar_type();
  const at::Tensor sums =
      with_width(grad, length, c10::promoteTypes(dtype, c10::kFloat)).zero_();
  const at::Tensor rows = rows_of(grad), totals = rows_of(sums);
  matrix.for_each_tile(dtype, [&](int64_t first, const at::Tensor& tile) {
    const at::Tensor part = rows.narrow(1, first, tile.size(0));
    dtype == sums.scalar_type() ? totals.addmm_(part, tile)
                                : totals.add_(part.mm(tile));
  });
  return sums.to(dtype);
}

at::Tensor dequantize_packed(
    const at::Tensor& packed,
    const at::Tensor& scale,
    const OptionalTensor& zero_point,
    const OptionalTensor& codebook,
    int64_t length,
    int64_t num_bits,
    std::optional<int64_t> block_size,
    c10::ScalarType dtype) {
  check_dtype("dtype", dtype, kFloats);
  return PackedMatrix(
             packed, scale, zero_point, codebook, length, num_bits, block_size)
      .dequantized(dtype);
}

// (input - input_zero_point) @ (packed - zero_point).T in int32, for bytes on
// the CPU.
at::Tensor packed_sums(
    const at::Tensor& input,
    const at::Tensor& packed,
    const OptionalTensor& zero_point,
    int64_t input_zero_point) {
  check_input(input, {c10::kByte, c10::kChar});
  check_with_packed({"input", input}, packed);
  const int64_t length = input.size(-1);
  TORCH_CHECK_VALUE(
      length <= PackedProduct::kLongestSum, "input must have rows of at most ",
      PackedProduct::kLongestSum, ", but has the shape ", input.sizes());
  const CodeRange range = codes_of(input.scalar_type());
  check_zero_point(
      {"input_zero_point", {.constant = double(input_zero_point)}}, range,
      "the input's dtype");
  const PackedMatrix matrix(
      packed, at::scalar_tensor(1, c10::kFloat), zero_point, {}, length, 8, {},
      "an input length");
  at::Tensor sums = with_width(input, packed.size(0), c10::kInt);
  if (sums.numel() == 0 || length == 0) {
    return sums.zero_();
  }
  const at::Tensor dense = input.contiguous();
  PackedProduct product = product_of(matrix, dense, {}, sums);
  product.grid = InputGrid::Given;
  product.quantizer.affine.codes = range;
  product.input_zero_point = int32_t(input_zero_point);
  TORCH_CHECK_NOT_IMPLEMENTED(
      try_launch(input.device(), product), "input must be on the CPU");
  return sums;
}

} // namespace

TORCH_LIBRARY_FRAGMENT(torch_qdq, library) {
  define_op_without_out(
      library,
      "packed_linear(Tensor input, Tensor packed, Tensor scale, "
      "Tensor? zero_point=None, Tensor? bias=None, *, int num_bits, "
      "int? block_size=None, Tensor? codebook=None, str? input_range=None, "
      "Tensor? input_scale=None, Tensor? input_zero_point=None, "
      "int? input_block_size=None, int quant_min=-128, int quant_max=127, "
      "str round_mode='HALF_TO_EVEN', bool reciprocal=False, "
      "bool symmetric=False) -> Tensor",
      TORCH_FN(packed_linear), with_gradient());
  define_op(
      library,
      "_packed_linear_backward(Tensor grad, Tensor packed, Tensor scale, "
      "Tensor? zero_point, Tensor? codebook, SymInt length, *, int num_bits, "
      "int? block_size) -> Tensor",
      TORCH_FN(packed_linear_backward), with_gradient());
  define_op(
      library,
      "_dequantize_packed(Tensor packed, Tensor scale, Tensor? zero_point, "
      "Tensor? codebook, SymInt length, *, int num_bits, int? block_size, "
      "ScalarType dtype) -> Tensor",
      TORCH_FN(dequantize_packed), without_gradient());
  define_op(
      library,
      "_packed_sums(Tensor input, Tensor packed, Tensor? zero_point, "
      "int input_zero_point) -> Tensor",
      TORCH_FN(packed_sums), without_gradient());
}

} // namespace qdq
