// Compiled without sanitizers, so that they see the kernels and not this file.
// ThreadSanitizer is told of each fiber, and that only barriers order them.
#include "fibers.h"

#include <ucontext.h>

extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* token);
[[gnu::weak]] void __tsan_release(void* token);

[[gnu::visibility("default")]] int64_t shim_launch_count = 0;
}

namespace shim {

Index threadIdx;
Index blockIdx;
Index blockDim;

namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMostThreads = 1024;
constexpr unsigned kStackBytes = 64 * 1024;
constexpr unsigned kSwitchWithoutOrdering = 1;

enum class Stop { Unstarted, Done, Shuffle, Barrier };

struct Fiber {
  ucontext_t context;
  void* sanitizer_fiber;
  Stop stop;
  unsigned shuffles;
  unsigned barriers;
  uint64_t
      offered[2]; // Two, as a lane offers again before the others have read.
};

Fiber scheduler;
Fiber fibers[kMostThreads];
alignas(64) char stacks[kMostThreads][kStackBytes];
void (*kernel_body)(void*);
void* kernel_context;
const char* failed;
uint64_t block_started, block_ended, barrier_reached[2];

void release(uint64_t& token) {
  if (__tsan_release) {
    __tsan_release(&token);
  }
}

void acquire(uint64_t& token) {
  if (__tsan_acquire) {
    __tsan_acquire(&token);
  }
}

void switch_between(Fiber& from, Fiber& to) {
  if (__tsan_switch_to_fiber) {
    __tsan_switch_to_fiber(to.sanitizer_fiber, kSwitchWithoutOrdering);
  }
  swapcontext(&from.context, &to.context);
}

void stop_at(Stop stop) {
  fibers[threadIdx.x].stop = stop;
  switch_between(fibers[threadIdx.x], scheduler);
}

void run_threads() {
  while (true) {
    acquire(block_started);
    kernel_body(kernel_context);
    release(block_ended);
    stop_at(Stop::Done);
  }
}

void prepare(unsigned thread) {
  Fiber& fiber = fibers[thread];
  if (fiber.stop != Stop::Done) { // New, or abandoned by a failed launch.
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = stacks[thread];
    fiber.context.uc_stack.ss_size = kStackBytes;
    makecontext(&fiber.context, run_threads, 0);
    if (__tsan_create_fiber) {
      fiber.sanitizer_fiber = __tsan_create_fiber(0);
    }
  }
  fiber.shuffles = fiber.barriers = 0;
}

// Runs a warp to its next barrier or its end, and says which.
Stop run_warp(unsigned first) {
  do {
    for (unsigned thread = first; thread < first + kWarp && !failed; ++thread) {
      threadIdx.x = thread;
      switch_between(scheduler, fibers[thread]);
      if (!failed && fibers[thread].stop != fibers[first].stop) {
        failed = "the lanes of a warp diverged at a shuffle or a barrier";
      }
    }
  } while (fibers[first].stop == Stop::Shuffle && !failed);
  return fibers[first].stop;
}

void run_block() {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    prepare(thread);
  }
  release(block_started);
  for (Stop stop = Stop::Barrier; stop == Stop::Barrier && !failed;) {
    stop = run_warp(0);
    for (unsigned first = kWarp; first < blockDim.x && !failed;
         first += kWarp) {
      if (run_warp(first) != stop && !failed) {
        failed = "only some warps of a block reached a barrier";
      }
    }
  }
  acquire(block_ended);
}

} // namespace

void run_grid(
    unsigned blocks, unsigned threads, void (*body)(void*), void* context) {
  ++shim_launch_count;
  const bool is_valid = 0 < blocks && blocks < 1u << 31 && 0 < threads &&
      threads <= kMostThreads && threads % kWarp == 0;
  failed = is_valid ? nullptr : "invalid launch configuration";
  if (__tsan_get_current_fiber) {
    scheduler.sanitizer_fiber = __tsan_get_current_fiber();
  }
  kernel_body = body;
  kernel_context = context;
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks && !failed; ++blockIdx.x) {
    run_block();
  }
}

void wait_for_block() {
  uint64_t& token = barrier_reached[fibers[threadIdx.x].barriers++ % 2];
  release(token);
  stop_at(Stop::Barrier);
  acquire(token);
}

uint64_t exchange_in_warp(uint64_t value, int distance) {
  const unsigned turn = fibers[threadIdx.x].shuffles++ % 2;
  fibers[threadIdx.x].offered[turn] = value;
  stop_at(Stop::Shuffle);
  return fibers[threadIdx.x ^ distance].offered[turn];
}

void fail(const char* message) {
  failed = message;
  stop_at(Stop::Unstarted);
}

const char* failure() {
  return failed;
}

} // namespace shim
