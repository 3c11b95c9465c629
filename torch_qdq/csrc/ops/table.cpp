#include "call.h"
#include "registration.h"

namespace qdq {
namespace {

at::Tensor table(
    const at::Tensor& input,
    const at::Tensor& table,
    std::string_view layout_name) {
  check_input(input, {c10::kByte, c10::kChar, c10::kShort});
  const auto layout = parse_choice<TableLayout>(
      "layout", layout_name,
      {{"litert", TableLayout::LiteRT}, {"tosa", TableLayout::Tosa}});
  const bool is_tosa = layout == TableLayout::Tosa;
  const c10::ScalarType dtype = input.scalar_type();
  if (is_tosa) {
    check_dtype("input with layout 'tosa'", dtype, {c10::kChar, c10::kShort});
  }
  check_tensor("table", table);
  check_parameter_device({"table", table}, input);
  check_same_dtype({"table", table}, input);
  const bool interpolates = dtype == c10::kShort;
  const int64_t size = interpolates ? kInt16TableSize : kByteTableSize;
  TORCH_CHECK_VALUE(
      table.dim() == 1 && table.size(0) == size, "table must have shape [",
      size, "] for ", dtype_name(dtype), " input, but got ", table.sizes());

  const at::Tensor codes = densified(input);
  const at::Tensor entries = moved_to(codes.device(), table.contiguous());
  at::Tensor output =
      output_for(codes, interpolates && is_tosa ? c10::kInt : dtype);
  launch(
      codes.device(),
      {.input = codes.const_data_ptr(),
       .table = entries.const_data_ptr(),
       .output = output.mutable_data_ptr(),
       .count = codes.numel(),
       .interpolates = interpolates,
       .layout = layout});
  return output;
}

} // namespace

TORCH_LIBRARY_FRAGMENT(torch_qdq, library) {
  define_op(
      library,
      "table(Tensor input, Tensor table, *, str layout='litert') -> Tensor",
      TORCH_FN(table), without_gradient());
}

} // namespace qdq
