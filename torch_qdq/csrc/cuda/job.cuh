// A formula bound to its operands: what both kernels do to a group and a pack.
#pragma once

#include <algorithm>

#include "core/rules.h"
#include "cuda/pack.cuh"
#include "cuda/plan.h"

namespace qdq::cuda {

template <class T>
QDQ_OUTLINED T read_any_dtype(const void* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::Float16:
      return load<T>(static_cast<const Float16*>(data) + index);
    case DType::BFloat16:
      return load<T>(static_cast<const BFloat16*>(data) + index);
    case DType::Float64:
      return T(static_cast<const double*>(data)[index]);
    case DType::UInt8:
      return T(static_cast<const uint8_t*>(data)[index]);
    case DType::Int8:
      return T(static_cast<const int8_t*>(data)[index]);
    case DType::UInt16:
      return T(static_cast<const uint16_t*>(data)[index]);
    case DType::Int16:
      return T(static_cast<const int16_t*>(data)[index]);
    case DType::Int32:
      return T(static_cast<const int32_t*>(data)[index]);
    default:
      return T(static_cast<const int64_t*>(data)[index]);
  }
}

template <class T>
QDQ_DEVICE T read_parameter(const Parameter& parameter, int64_t group) {
  if (!parameter.data) {
    return T(parameter.constant);
  }
  const int64_t index = parameter.per_group ? group : 0;
  return parameter.dtype == DType::Float32
      ? T(static_cast<const float*>(parameter.data)[index])
      : read_any_dtype<T>(parameter.data, parameter.dtype, index);
}

// Kept out of line, so that the messages' arguments take no registers.
template <int = 0>
QDQ_OUTLINED void refuse(Rule rule, bool first_is_valid) {
  QDQ_ASSERT(
      rule != Rule::Range &&
      "Invalid range: its bounds must be finite and in order");
  QDQ_ASSERT(first_is_valid && "scale must be positive and finite");
  QDQ_ASSERT(false && "zero_point must be within the codes");
}

template <bool kIsTensorScale>
QDQ_OUTLINED void refuse_gain() {
  QDQ_ASSERT(!kIsTensorScale && "tensor_scale must be positive and finite");
  QDQ_ASSERT(false && "gain must be positive and finite");
}

template <int = 0>
QDQ_OUTLINED void refuse_ratio() {
  QDQ_ASSERT(false && "scale must be finite and not negative");
}

template <int = 0>
QDQ_OUTLINED void refuse_signed_scale() {
  QDQ_ASSERT(false && "scale must be finite, of either sign");
}

template <class F, class S>
class Job {
  using T = typename S::Working;
  using Input = typename S::Input;
  using Other = typename S::Other;
  using Output = typename S::Output;
  using Given = ParameterType<typename S::Carrier>;

 public:
  using V = typename S::Carrier;
  using Group = typename F::template Group<V>;
  static constexpr int kPackSize =
      kPackBytes / std::max({sizeof(Input), sizeof(Other), sizeof(Output)});
  static constexpr int kInFlight = packs_in_flight(kPackSize);

  struct Loaded {
    Pack<Input, kPackSize> input;
    Pack<Other, kPackSize> other;

    QDQ_DEVICE V x(int lane) const {
      const Input stored = input.get(lane);
      return load<V>(&stored);
    }
  };

  QDQ_DEVICE Job(const F& formula, const Operands& operands)
      : formula_(formula), operands_(operands) {
    if constexpr (F::kHasBitWidth) {
      if (operands.num_bits.data) {
        formula_.width.num_bits = int64_t(
            clamp(read_parameter<float>(operands.num_bits, 0), 0.f, 64.f));
        QDQ_ASSERT(formula_.width.is_valid() && "num_bits is out of range");
      }
    }
  }

  // Of the threads that share a group, one reports what is found for it.
  QDQ_DEVICE Group
  observed_group(V lo, V hi, int64_t index, bool reports) const {
    if constexpr (F::kFitsGrid) {
      const V gain = read_parameter<V>(operands_.gain, index);
      if (!is_valid_scale(float(gain))) {
        refuse_gain<F::kGainIsTensorScale>();
      }
      const auto [first, second] = formula_.fit(
          lo, hi, gain, read_parameter<V>(operands_.min_scale, index));
      if (reports && operands_.fitted_scales) {
        operands_.fitted_scales[index] = float(first);
        operands_.fitted_zero_points[index] = int32_t(second);
      }
      return derive(first, second);
    } else {
      return derive(lo, hi);
    }
  }

  QDQ_DEVICE Group given_group(int64_t index, bool reports) const {
    const Given first = read_parameter<Given>(operands_.first, index);
    const Given second = read_parameter<Given>(operands_.second, index);
    if constexpr (F::kObservesRange) { // An earlier launch has found its range.
      return observed_group(first, second, index, reports);
    }
    check(first, second);
    const Group group = derive(first, second);
    if constexpr (F::kReportsRange) {
      if (reports) {
        operands_.lows[index] = group.lo;
        operands_.highs[index] = group.hi;
      }
    }
    return group;
  }

  QDQ_DEVICE Loaded read(Place place) const {
    Loaded loaded{};
    loaded.input =
        read_pack<kPackSize>(static_cast<const Input*>(operands_.input), place);
    if constexpr (kIsPresent<Other>) {
      loaded.other = read_pack<kPackSize>(
          static_cast<const Other*>(operands_.other), place);
    }
    if constexpr (F::kTakesFactors) {
      if (operands_.factors.columns && !place.is_empty()) {
        loaded.input = multiplied(loaded, place);
      }
    }
    return loaded;
  }

  // groups and sums have an entry for each lane, or one for them all.
  template <int kGroups>
  QDQ_DEVICE void apply(
      const Loaded& loaded,
      Place place,
      const Group (&groups)[kGroups],
      double (&sums)[kGroups]) const {
    if (place.is_empty()) {
      return;
    }
    Pack<Output, kPackSize> output{};
#pragma unroll
    for (int lane = 0; lane < kPackSize; ++lane) {
      const auto result = evaluate(groups[lane % kGroups], loaded, lane);
      if constexpr (F::kSums) {
        sums[lane % kGroups] += place.has(lane) ? result.term : V{};
        put(output, lane, result.value);
      } else {
        put(output, lane, result);
      }
    }
    if constexpr (kIsPresent<Output>) {
      write_pack(static_cast<Output*>(operands_.output), place, output);
    }
  }

 private:
  QDQ_DEVICE Pack<Input, kPackSize> multiplied(
      const Loaded& loaded, Place place) const {
    const Factors& factors = operands_.factors;
    int64_t row = (place.element + place.first) / factors.width;
    int64_t column = place.element + place.first - row * factors.width;
    Pack<Input, kPackSize> products{};
#pragma unroll
    for (int lane = 0; lane < kPackSize; ++lane) {
      if (place.has(lane)) {
        const V of_column = factors.columns[column];
        put(products, lane,
            Factors::times(loaded.x(lane), factors.of_row(row), of_column));
        if (++column == factors.width) {
          column = 0;
          ++row;
        }
      }
    }
    return products;
  }

  QDQ_DEVICE Group derive(Given first, Given second) const {
    return formula_.template derive<T>(first, second);
  }

  QDQ_DEVICE void check(Given first, Given second) const {
    using Real = ParameterType<T>;
    const Rule rule = operands_.rule;
    if (rule == Rule::Range && !is_valid_range(Real(first), Real(second))) {
      refuse(rule, false);
    }
    if (F::kTakesRatio && rule == Rule::Affine &&
        !is_valid_ratio(Real(first))) {
      refuse_ratio();
    }
    if (F::kTakesSignedScale && rule == Rule::Affine &&
        !is_finite(Real(first))) {
      refuse_signed_scale();
    }
    const bool first_is_valid =
        F::kTakesRatio || F::kTakesSignedScale || is_valid_scale(Real(first));
    if (rule == Rule::Affine &&
        !(first_is_valid &&
          is_valid_zero_point(second, operands_.zero_points))) {
      refuse(rule, first_is_valid);
    }
  }

  QDQ_DEVICE auto evaluate(
      const Group& group, const Loaded& loaded, int lane) const {
    if constexpr (kIsPresent<Other>) {
      const Other other = loaded.other.get(lane);
      return formula_.template apply<T>(group, loaded.x(lane), load<V>(&other));
    } else {
      return formula_.template apply<T>(group, loaded.x(lane));
    }
  }

  static QDQ_DEVICE void put(Pack<Output, kPackSize>& pack, int lane, V value) {
    if constexpr (kIsPresent<Output>) {
      Output stored;
      store(&stored, value);
      pack.set(lane, stored);
    }
  }

  F formula_;
  const Operands& operands_;
};

} // namespace qdq::cuda
