// All that the CPU kernels take from torch: threads and the instruction set.
#pragma once

#include <cstdint>
#include <functional>

namespace qdq::cpu {

struct Kernels;

const Kernels& active_kernels();

int64_t thread_count();

// Calls body(begin, end) on pieces of 0..count, no more than count / grain.
void parallel_for(
    int64_t count,
    int64_t grain,
    const std::function<void(int64_t, int64_t)>& body);

} // namespace qdq::cpu
