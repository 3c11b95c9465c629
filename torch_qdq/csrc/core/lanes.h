// Arithmetic that reads the same on a scalar and on a compiler vector, so that
// one formula serves every CPU instruction set and a GPU thread.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

// Forced inlining also keeps the linker from sharing one instruction set's copy
// of a function with another.
#ifdef __CUDACC__
#define QDQ_INLINE __host__ __device__ __forceinline__
#else
#define QDQ_INLINE inline __attribute__((always_inline))
#endif

namespace qdq {

template <class T, int N>
struct VecOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T>
struct VecOf<T, 1> {
  using type = T;
};

template <class T, int N>
using Vec = typename VecOf<T, N>::type;

template <class V>
concept Vector = requires(V v) { v[0]; };

template <class V>
struct ScalarOf {
  using type = V;
};

template <Vector V>
struct ScalarOf<V> {
  using type = std::remove_cvref_t<decltype(V{}[0])>;
};

template <class V>
using Scalar = typename ScalarOf<V>::type;

template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Scalar<V>);

// As many lanes of T as V has.
template <class T, class V>
using Like = Vec<T, kLanes<V>>;

template <class V>
struct Halves {
  Vec<Scalar<V>, kLanes<V> / 2> low, high;
};

template <class V>
constexpr bool kIsSingle = std::is_same_v<Scalar<V>, float>;

template <class V>
using BitsOf =
    Like<std::conditional_t<sizeof(Scalar<V>) == 4, int32_t, int64_t>, V>;

template <class To, class From>
QDQ_INLINE To reinterpret(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class V, class Number>
QDQ_INLINE V splat(Number value) {
  return static_cast<Scalar<V>>(value) - V{}; // Adding would lose -0.0.
}

// Specialised where an instruction set does better than the compiler.
template <class To, class From>
struct Conversion {
  static QDQ_INLINE To convert(From from) {
    return static_cast<To>(from);
  }
};

#ifndef __CUDACC__
template <Vector To, Vector From>
struct Conversion<To, From> {
  static QDQ_INLINE To convert(From from) {
    return __builtin_convertvector(from, To);
  }
};
#endif

// Converts each lane to T. A value that becomes an integer must fit in it.
template <class T, class V>
QDQ_INLINE Like<T, V> cast(V v) {
  return Conversion<Like<T, V>, V>::convert(v);
}

// Each lane's entry of a table of kSize. Specialised where an instruction set
// can hold such a table in registers, and then it reads all of it.
template <class V, int kSize>
struct Gather {
  static QDQ_INLINE V from(const Scalar<V>* table, BitsOf<V> index) {
    if constexpr (Vector<V>) {
      V found{};
      for (int lane = 0; lane < kLanes<V>; ++lane) {
        found[lane] = table[index[lane]];
      }
      return found;
    } else {
      return table[index];
    }
  }
};

template <class V>
QDQ_INLINE V largest() {
  return splat<V>(kIsSingle<V> ? FLT_MAX : DBL_MAX);
}

template <class V>
QDQ_INLINE V smallest_normal() {
  return splat<V>(kIsSingle<V> ? FLT_MIN : DBL_MIN);
}

template <class V>
QDQ_INLINE BitsOf<V> sign_bit(V v) {
  return reinterpret<BitsOf<V>>(v) & reinterpret<BitsOf<V>>(splat<V>(-0.0));
}

template <class V>
QDQ_INLINE V magnitude(V v) {
  return reinterpret<V>(
      reinterpret<BitsOf<V>>(v) & ~reinterpret<BitsOf<V>>(splat<V>(-0.0)));
}

template <class V>
QDQ_INLINE V with_sign_of(V sign, V non_negative) {
  return reinterpret<V>(reinterpret<BitsOf<V>>(non_negative) | sign_bit(sign));
}

template <class V>
QDQ_INLINE auto is_number(V v) {
  return v == v;
}

template <class V>
QDQ_INLINE auto is_finite(V v) {
  return magnitude(v) <= largest<V>();
}

template <class V, class Mask>
QDQ_INLINE V indicator(Mask mask) {
  return mask ? splat<V>(1) : V{};
}

// These three return v when it is NaN or a zero equal to the bound, which fmin
// and fmax do not.
template <class V>
QDQ_INLINE V at_most(V v, V bound) {
  return bound < v ? bound : v;
}

template <class V>
QDQ_INLINE V at_least(V v, V bound) {
  return v < bound ? bound : v;
}

template <class V>
QDQ_INLINE V clamp(V v, V lo, V hi) {
  return at_least(at_most(v, hi), lo);
}

} // namespace qdq
