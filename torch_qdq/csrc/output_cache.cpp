#include "output_cache.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <deque>
#include <mutex>
#include <unordered_map>

namespace qdq::output_cache {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kDefaultLimit = 256 << 20;

// From this size, glibc never reuses a buffer.
constexpr size_t kNeverReused = 32 << 20;

struct Buffer {
  void* data;
  size_t bytes;
};

// Whole huge pages, at an address where the system can give them.
void* map(size_t bytes) {
  void* const mapped = mmap(
      nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    return nullptr;
  }
  const size_t before = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  char* const data = static_cast<char*>(mapped) + before;
  if (before > 0) {
    munmap(mapped, before);
  }
  munmap(data + bytes, kHugePage - before);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

struct Cache {
  std::mutex mutex;
  size_t limit = kDefaultLimit;
  std::deque<Buffer> freed; // The oldest first.
  size_t freed_bytes = 0;
  std::unordered_map<void*, size_t> in_use;
  size_t used_bytes = 0;

  void shrink_to(size_t bytes) {
    for (; freed_bytes > bytes; freed.pop_front()) {
      munmap(freed.front().data, freed.front().bytes);
      freed_bytes -= freed.front().bytes;
    }
  }

  // The newest that wastes at most a quarter, as it may still be in the cache.
  Buffer reuse(size_t bytes) {
    for (auto each = freed.end(); each != freed.begin();) {
      const Buffer buffer = *--each;
      if (bytes <= buffer.bytes && buffer.bytes <= bytes + bytes / 4) {
        freed.erase(each);
        freed_bytes -= buffer.bytes;
        return buffer;
      }
    }
    return {nullptr, bytes};
  }

  void* take(size_t bytes) {
    Buffer buffer = reuse(bytes);
    // Past the limit we could not keep it, and malloc might.
    if (!buffer.data &&
        (bytes >= kNeverReused || used_bytes + bytes <= limit)) {
      buffer.data = map(bytes);
      if (!buffer.data) {
        shrink_to(0); // Which may let torch's allocator succeed.
      }
    }
    if (buffer.data) {
      in_use[buffer.data] = buffer.bytes;
      used_bytes += buffer.bytes;
    }
    return buffer.data;
  }

  void give_back(void* data) {
    const size_t bytes = in_use.extract(data).mapped();
    used_bytes -= bytes;
    if (bytes > limit) {
      munmap(data, bytes);
      return;
    }
    shrink_to(limit - bytes);
    freed.push_back({data, bytes});
    freed_bytes += bytes;
  }
};

Cache& cache() {
  // Never destroyed, because a tensor may outlive this library's statics.
  static Cache& only = *new Cache;
  return only;
}

// Another thread may hold the lock during a fork. The child drops the freed
// buffers, whose pages it would have to copy to use them.
[[maybe_unused]] const int kForkHandlers = pthread_atfork(
    [] { cache().mutex.lock(); },
    [] { cache().mutex.unlock(); },
    [] {
      cache().shrink_to(0);
      cache().mutex.unlock();
    });

void release(void* data) {
  c10::profiledCPUMemoryReporter().Delete(data);
  const std::lock_guard lock(cache().mutex);
  cache().give_back(data);
}

} // namespace

c10::DataPtr allocate(size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  return {}; // ASan knows the ends of malloc's buffers only.
#endif
  // Rounding a smaller one up to huge pages would waste too much. A program
  // that has set an allocator of its own keeps it.
  if (bytes < 2 * kHugePage ||
      c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) {
    return {};
  }
  std::unique_lock lock(cache().mutex);
  void* const data = cache().take(bytes + -bytes % kHugePage);
  lock.unlock();
  if (!data) {
    return {};
  }
  c10::profiledCPUMemoryReporter().New(data, bytes);
  return {data, data, release, c10::Device(c10::kCPU)};
}

size_t limit() {
  const std::lock_guard lock(cache().mutex);
  return cache().limit;
}

void set_limit(size_t bytes) {
  const std::lock_guard lock(cache().mutex);
  cache().limit = bytes;
  cache().shrink_to(bytes);
}

size_t size() {
  const std::lock_guard lock(cache().mutex);
  return cache().freed_bytes;
}

void empty() {
  const std::lock_guard lock(cache().mutex);
  cache().shrink_to(0);
}

} // namespace qdq::output_cache
