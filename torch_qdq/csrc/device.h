// All that differs between devices above the kernels.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/formulas/table.h"
#include "core/ops.h"
#include "core/packed.h"

namespace qdq {

// Raises unless this build has kernels for the tensor's device.
void check_device(const char* name, const at::Tensor& tensor);

// Whether its values can be read without waiting for a GPU.
bool is_on_host(const at::Tensor& tensor);

// A contiguous tensor that is on the host or on `device`, on `device`.
at::Tensor moved_to(c10::Device device, const at::Tensor& tensor);

void launch(c10::Device device, const Op& op, const Operands& operands);

void launch(c10::Device device, const TableOperands& operands);

void launch(c10::Device device, const CodebookSort& sort);

void launch(c10::Device device, const PackedDequantization& job);

// False, with nothing written, if the device has no kernel for this product.
bool try_launch(c10::Device device, const PackedProduct& product);

} // namespace qdq
