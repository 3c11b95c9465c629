// Several vectors of one group at a time, where narrowing them together costs
// less than narrowing each. A bundle's output fills exactly one register.
#pragma once

#include "cpu/simd/walk.h"

namespace qdq::cpu {
namespace {

template <class Isa, class V, class Input, class Output>
struct Bundle {
  static constexpr int kElements = 0;
};

// A lane holds two neighbours, and a shift or a mask widens either.
template <class Isa, class V>
  requires kIsSingle<V>
struct Bundle<Isa, V, BFloat16, BFloat16> {
  static constexpr int kElements = 2 * kLanes<V>;

  template <class Apply>
  static QDQ_INLINE auto map(const BFloat16* input, Apply apply) {
    Like<uint32_t, V> pairs;
    memcpy(&pairs, input, sizeof pairs);
    const V even = apply(reinterpret<V>(pairs << 16));
    const V odd = apply(reinterpret<V>(pairs & 0xffff0000));
    using Codec = BFloat16Codec<V>;
    return Codec::rounded_bits(even) | Codec::rounded_bits(odd) << 16;
  }
};

template <class Isa, class V, class Input, class Output>
  requires(sizeof(Input) == 4 && sizeof(Scalar<V>) == 4 &&
           sizeof(Output) == 1) &&
    requires(BitsOf<V> codes) {
      Isa::template pack_bytes<Output>(codes, codes, codes, codes);
    }
struct Bundle<Isa, V, Input, Output> {
  static constexpr int kElements = 4 * kLanes<V>;

  template <class Apply>
  static QDQ_INLINE auto map(const Input* input, Apply apply) {
    const auto codes = [&](int vector) QDQ_INLINE_LAMBDA {
      return cast<int32_t>(apply(load<V>(input + vector * kLanes<V>)));
    };
    return Isa::template pack_bytes<Output>(
        codes(0), codes(1), codes(2), codes(3));
  }
};

} // namespace
} // namespace qdq::cpu
