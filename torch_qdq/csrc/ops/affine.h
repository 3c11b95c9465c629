// What other ops take from the affine ones.
#pragma once

#include "call.h"

namespace qdq {

AffineGrid affine_grid(
    c10::ScalarType code_dtype,
    std::optional<int64_t> quant_min,
    std::optional<int64_t> quant_max,
    std::string_view round_mode,
    bool reciprocal);

// Also checks that a grid can be fitted with those codes.
FakeQuantizeDynamic fitted_to(const AffineGrid& grid, bool symmetric);

} // namespace qdq
