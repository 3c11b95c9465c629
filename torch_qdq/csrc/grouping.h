// How axis and block_size divide a tensor's elements into groups.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/layout.h"

namespace qdq {

// The tensor itself if its elements fill a piece of memory, else such a copy.
at::Tensor densified(const at::Tensor& tensor);

bool have_same_memory_order(const at::Tensor& a, const at::Tensor& b);

class Grouping {
 public:
  Grouping(
      const at::Tensor& input,
      std::optional<int64_t> axis,
      std::optional<int64_t> block_size);

  const at::Tensor& input() const {
    return input_;
  }

  // The shape of a tensor with a value for each group.
  at::IntArrayRef shape() const {
    return shape_;
  }

  Layout layout() const;

  void check_parameter_shape(const char* name, const at::Tensor& values) const;

  // Between a tensor of shape() and its values in the Layout's order of groups.
  at::Tensor in_group_order(const at::Tensor& values) const;
  at::Tensor from_group_order(const at::Tensor& values) const;

 private:
  // The input's dimensions, from the outermost in memory.
  at::DimVector memory_order() const;

  at::Tensor input_; // Dense.
  std::optional<int64_t> axis_;
  std::optional<int64_t> block_size_;
  at::DimVector shape_;
};

} // namespace qdq
