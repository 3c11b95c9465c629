// Where an op's results go: to new tensors, or to those of an `out=` overload.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace qdq {

// Uninitialised, with the shape and memory order of a dense tensor.
at::Tensor empty_as(const at::Tensor& dense, c10::ScalarType dtype);

// The caller's `out` if a kernel can write straight to it, else empty_as. It
// may be the input itself. Nothing may raise once a kernel has written to it.
at::Tensor output_for(const at::Tensor& dense_input, c10::ScalarType dtype);

// Defines the `out=` overload of the op that has this schema.
void define_out(torch::Library& library, const char* schema);

} // namespace qdq
