#include "grouping.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <numeric>

namespace qdq {

at::Tensor densified(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() ? tensor : tensor.clone();
}

bool have_same_memory_order(const at::Tensor& a, const at::Tensor& b) {
  for (int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) {
      return false;
    }
  }
  return true;
}

Grouping::Grouping(
    const at::Tensor& input,
    std::optional<int64_t> axis,
    std::optional<int64_t> block_size)
    : block_size_(block_size) {
  if (block_size) {
    TORCH_CHECK_VALUE(
        *block_size > 0, "block_size must be positive, but got ", *block_size);
    TORCH_CHECK_VALUE(
        axis, "block_size needs an axis to cut into blocks, but axis is None");
  }
  if (axis) {
    const int64_t rank = input.dim();
    TORCH_CHECK_VALUE(
        rank > 0, "axis must be None for a 0-d input, but got ", *axis);
    TORCH_CHECK_VALUE(
        -rank <= *axis && *axis < rank, "axis must be in ", -rank, "..",
        rank - 1, " for an input of shape ", input.sizes(), ", but got ",
        *axis);
    axis_ = *axis < 0 ? *axis + rank : *axis;
    if (block_size) {
      shape_ = at::DimVector(input.sizes());
      shape_[*axis_] = ceil_div(shape_[*axis_], *block_size);
    } else {
      shape_ = {input.size(*axis_)};
    }
  }
  input_ = densified(input);
}

Layout Grouping::layout() const {
  const int64_t count = input_.numel();
  if (count == 0) {
    return Layout::empty(c10::multiply_integers(shape_));
  }
  if (!axis_) {
    return Layout::per_tensor(count);
  }
  const int64_t length = input_.size(*axis_);
  const int64_t inner = length == 1 ? 1 : input_.stride(*axis_);
  const int64_t outer = count / length / inner;
  return block_size_ ? Layout::per_block(outer, length, inner, *block_size_)
                     : Layout::per_axis(outer, length, inner);
}

void Grouping::check_parameter_shape(
    const char* name, const at::Tensor& values) const {
  if (values.dim() == 0 || values.sizes() == shape()) {
    return;
  }
  // LiteRT and torch's observers keep a per-tensor value in a vector of one.
  TORCH_CHECK_VALUE(
      axis_ || (values.dim() == 1 && values.numel() == 1), name,
      " must be a single value when axis is None, but got shape ",
      values.sizes());
  TORCH_CHECK_VALUE(
      !axis_, name, " must be 0-d or have shape ", shape(), ", a value per ",
      block_size_ ? c10::str("block of block_size ", *block_size_) : "index",
      " along axis ", *axis_, " of an input of shape ", input_.sizes(),
      ", but got shape ", values.sizes(),
      !block_size_ && values.dim() == input_.dim()
          ? ". A value per block needs block_size"
          : "");
}

at::DimVector Grouping::memory_order() const {
  at::DimVector order(input_.dim());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    return input_.stride(a) > input_.stride(b);
  });
  return order;
}

at::Tensor Grouping::in_group_order(const at::Tensor& values) const {
  if (!block_size_ || input_.is_contiguous()) {
    return values.contiguous();
  }
  return values.permute(memory_order()).contiguous();
}

at::Tensor Grouping::from_group_order(const at::Tensor& values) const {
  if (!block_size_ || input_.is_contiguous()) {
    return values;
  }
  const at::DimVector order = memory_order();
  at::DimVector strides(order.size());
  int64_t stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = stride;
    stride *= shape_[*dim];
  }
  return values.as_strided(shape_, strides);
}

} // namespace qdq
