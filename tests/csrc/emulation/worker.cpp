// Runs the launches on its standard input with the NEON kernels. It takes the
// place of cpu/runtime.cpp, so it needs no torch.
#include <list>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/launch.h"
#include "cpu/runtime.h"
#include "wire.h"

namespace qdq::cpu {

const Kernels& active_kernels() {
  return kNeonKernels;
}

int64_t thread_count() {
  return 2; // So that work is cut up, though the pieces run in turn.
}

void parallel_for(
    int64_t count, int64_t, const std::function<void(int64_t, int64_t)>& body) {
  body(0, count);
}

} // namespace qdq::cpu

int main() {
  using namespace qdq;
  wire::Request request;
  while (wire::receive(stdin, &request, sizeof request)) {
    std::list<std::vector<char>> buffers;
    wire::for_each_buffer(request, [&]<class T>(T*& pointer, int64_t bytes) {
      char* buffer = buffers.emplace_back(bytes + 1).data();
      pointer = reinterpret_cast<T*>(buffer);
      if (std::is_const_v<T> && !wire::receive(stdin, buffer, bytes)) {
        abort();
      }
    });
    request.is_table ? cpu::launch(request.table)
                     : cpu::launch(request.op, request.operands);
    wire::for_each_buffer(request, [&]<class T>(T*& pointer, int64_t bytes) {
      if (!std::is_const_v<T>) {
        wire::send(stdout, pointer, bytes);
      }
    });
  }
}
