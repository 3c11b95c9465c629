// Runs the launches on its standard input. It takes the place of
// cpu/runtime.cpp, so it needs no torch.
#include <list>
#include <memory>
#include <string_view>

#include "cpu/kernels.h"
#include "cpu/launch.h"
#include "cpu/runtime.h"
#include "wire.h"

namespace qdq::cpu {

#ifdef __aarch64__
const Kernels& active_kernels() {
  return kNeonKernels;
}
#else
// The three sets are built with their packed loops alone, and these serve the
// other ops.
extern const Kernels kOtherKernels;

const Kernels& active_kernels() {
  for (const Kernels* set :
       {&kBaselineKernels, &kAvx2Kernels, &kAvx512Kernels}) {
    if (std::string_view(getenv("WORKER_SET")) == set->name) {
      static const Kernels kernels{
          set->name, kOtherKernels.loops_for, kOtherKernels.look_up,
          set->packed};
      return kernels;
    }
  }
  abort();
}
#endif

int64_t thread_count() {
  return 2; // So that work is cut up, though the pieces run in turn.
}

void parallel_for(
    int64_t count, int64_t, const std::function<void(int64_t, int64_t)>& body) {
  body(0, count);
}

} // namespace qdq::cpu

namespace {

using namespace qdq;

bool run(const wire::OpLaunch& launch) {
  cpu::launch(launch.op, launch.operands);
  return true;
}

bool run(const PackedProduct& product) {
  return cpu::try_launch(product);
}

bool run(const auto& job) {
  cpu::launch(job);
  return true;
}

} // namespace

int main() {
  // Only a dot-product instruction takes the widest codes as bytes.
  const cpu::Kernels& kernels = cpu::active_kernels();
  const bool has_dot = kernels.packed.loops_for(255, 128).value_bytes == 1;
  fprintf(stderr, "%s%s\n", kernels.name, has_dot ? "+dot" : "");

  wire::Request request;
  while (wire::receive(stdin, &request, sizeof request)) {
    std::list<std::unique_ptr<char[]>> buffers; // Of exact sizes, for ASan.
    wire::for_each_buffer(request, [&]<class T>(T*& pointer, int64_t bytes) {
      char* buffer = buffers.emplace_back(new char[bytes]()).get();
      pointer = reinterpret_cast<T*>(buffer);
      if (std::is_const_v<T> && !wire::receive(stdin, buffer, bytes)) {
        abort();
      }
    });
    const bool is_taken =
        std::visit([](const auto& job) { return run(job); }, request);
    wire::send(stdout, &is_taken, sizeof is_taken);
    wire::for_each_buffer(request, [&]<class T>(T*& pointer, int64_t bytes) {
      if (is_taken && !std::is_const_v<T>) {
        wire::send(stdout, pointer, bytes);
      }
    });
  }
}
