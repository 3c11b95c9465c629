// Neighbouring elements that a thread moves with one instruction.
#pragma once

#include "cuda/platform.cuh"

namespace qdq::cuda {

QDQ_DEVICE int64_t thread_index() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

template <int kBytes>
using Unsigned = std::conditional_t<
    kBytes == 1,
    uint8_t,
    std::conditional_t<
        kBytes == 2,
        uint16_t,
        std::conditional_t<kBytes == 4, uint32_t, uint64_t>>>;

// Held as whole words, so that nothing waits for a load until a lane is used.
template <class Stored, int kSize>
struct alignas(sizeof(Stored) * kSize) Pack {
  static constexpr int kBytes = sizeof(Stored) * kSize;
  using Bits = Unsigned<sizeof(Stored)>;
  using Word = Unsigned<sizeof(Stored) == 8 ? 8 : (kBytes < 4 ? kBytes : 4)>;
  static constexpr int kPerWord = sizeof(Word) / sizeof(Stored);

  Word words[kSize / kPerWord];

  QDQ_DEVICE Stored get(int lane) const {
    return reinterpret<Stored>(Bits(words[lane / kPerWord] >> shift(lane)));
  }

  // The lane must be zero.
  QDQ_DEVICE void set(int lane, Stored value) {
    words[lane / kPerWord] |= Word(reinterpret<Bits>(value)) << shift(lane);
  }

  static QDQ_DEVICE int shift(int lane) {
    return lane % kPerWord * 8 * int(sizeof(Stored));
  }
};

// The lanes first..last - 1 of the pack that starts at `element`.
struct Place {
  int64_t element;
  int first;
  int last;

  // The first `lanes` of a pack, or those of them that come before `end`.
  static QDQ_DEVICE Place before(int64_t end, int64_t element, int lanes) {
    return {element, 0, int(clamp<int64_t>(end - element, 0, lanes))};
  }

  QDQ_DEVICE bool is_empty() const {
    return last <= first;
  }

  QDQ_DEVICE bool has(int lane) const {
    return first <= lane && lane < last;
  }
};

template <int kSize, class Stored>
QDQ_DEVICE bool is_one_access(const Stored* data, Place place) {
  const auto address = reinterpret_cast<uintptr_t>(data + place.element);
  return place.last - place.first == kSize &&
      address % sizeof(Pack<Stored, kSize>) == 0;
}

template <int kSize, class Stored>
QDQ_OUTLINED Pack<Stored, kSize> read_lanes(
    const Stored* data, int first, int last) {
  Pack<Stored, kSize> pack{};
#pragma unroll
  for (int lane = 0; lane < kSize; ++lane) {
    if (first <= lane && lane < last) {
      pack.set(lane, data[lane]);
    }
  }
  return pack;
}

template <int kSize, class Stored>
QDQ_OUTLINED void write_lanes(
    Stored* data, int first, int last, Pack<Stored, kSize> pack) {
#pragma unroll
  for (int lane = 0; lane < kSize; ++lane) {
    if (first <= lane && lane < last) {
      data[lane] = pack.get(lane);
    }
  }
}

// Lanes outside the place are zero.
template <int kSize, class Stored>
QDQ_DEVICE Pack<Stored, kSize> read_pack(const Stored* data, Place place) {
  if (is_one_access<kSize>(data, place)) {
    return load_whole(
        reinterpret_cast<const Pack<Stored, kSize>*>(data + place.element));
  }
  if (place.is_empty()) {
    return {};
  }
  return read_lanes<kSize>(data + place.element, place.first, place.last);
}

template <int kSize, class Stored>
QDQ_DEVICE void write_pack(
    Stored* data, Place place, Pack<Stored, kSize> pack) {
  if (is_one_access<kSize>(data, place)) {
    store_whole(
        reinterpret_cast<Pack<Stored, kSize>*>(data + place.element), pack);
  } else {
    write_lanes(data + place.element, place.first, place.last, pack);
  }
}

} // namespace qdq::cuda
