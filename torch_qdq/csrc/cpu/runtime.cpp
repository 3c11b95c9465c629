#include "cpu/runtime.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <c10/util/env.h>

#include "cpu/kernels.h"

namespace qdq::cpu {
namespace {

const Kernels& choose_kernels() {
#if defined(__x86_64__)
  // torch's answer follows ATEN_CPU_CAPABILITY, even to a set the CPU lacks.
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512" && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return kAvx512Kernels;
  }
  if (capability.starts_with("AVX") && __builtin_cpu_supports("avx2") &&
      __builtin_cpu_supports("fma")) {
    return kAvx2Kernels;
  }
#elif defined(__aarch64__)
  // torch calls NEON "default", so only the variable can tell the two apart.
  if (c10::utils::get_env("ATEN_CPU_CAPABILITY") != "default") {
    return kNeonKernels;
  }
#endif
  return kBaselineKernels;
}

} // namespace

const Kernels& active_kernels() {
  static const Kernels& kernels = choose_kernels();
  return kernels;
}

int64_t thread_count() {
  return at::get_num_threads();
}

void parallel_for(
    int64_t count,
    int64_t grain,
    const std::function<void(int64_t, int64_t)>& body) {
  at::parallel_for(0, count, grain, body);
}

} // namespace qdq::cpu
