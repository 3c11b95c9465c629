// Runs a grid on the host: one block at a time, with a fiber for each thread.
#pragma once

#include <cstdint>

namespace shim {

struct Index {
  unsigned x;
};

extern Index threadIdx;
extern Index blockIdx;
extern Index blockDim;

void run_grid(
    unsigned blocks, unsigned threads, void (*body)(void*), void* context);

void wait_for_block();

uint64_t exchange_in_warp(uint64_t value, int distance);

// Ends the launch, as a failed device-side assertion does.
void fail(const char* message);

// The message that ended the last launch, or null.
const char* failure();

} // namespace shim
