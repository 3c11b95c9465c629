// Every formula that a device has to run.
#pragma once

#include <variant>

#include "core/formulas/affine.h"
#include "core/formulas/codebook.h"
#include "core/formulas/dynamic.h"
#include "core/formulas/min_max.h"
#include "core/formulas/numeric_verify.h"
#include "core/formulas/quantize_and_dequantize.h"
#include "core/formulas/requantize.h"
#include "core/formulas/small_floats.h"

namespace qdq {

using Op = std::variant<
    QuantizeAndDequantize<Range::Given>,
    QuantizeAndDequantize<Range::Observed>,
    QuantizeAndDequantizeBackward,
    Quantize,
    Dequantize,
    QuantizeAffine,
    DequantizeAffine,
    DequantizeAffineBackward,
    FakeQuantizeAffine,
    FakeQuantizeAffineBackward<Gradients::Input>,
    FakeQuantizeAffineBackward<Gradients::InputAndScale>,
    FakeQuantizeCodebook,
    FakeQuantizeCodebookBackward<Gradients::Input>,
    FakeQuantizeCodebookBackward<Gradients::InputAndScale>,
    FakeQuantizeDynamic,
    FakeQuantizeRefined,
    FakeQuantizeFloat<Range::Given>,
    FakeQuantizeFloat<Range::Observed>,
    FakeQuantizeFloatBackward,
    FakeQuantizeMicroscaled,
    NumericVerify,
    RequantizeInIntegers,
    RequantizeInFloats>;

} // namespace qdq
