// The Python module torch_qdq._C. Importing it registers the ops.
#include <Python.h>

#include "cpu/kernels.h"
#include "cpu/runtime.h"

#ifdef QDQ_WITH_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

// Spelled out because PyMODINIT_FUNC does not export on every platform.
extern "C" __attribute__((visibility("default"))) PyObject* PyInit__C() {
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT,
      "_C",
      nullptr,
      -1,
      nullptr,
      nullptr,
      nullptr,
      nullptr,
      nullptr};
  PyObject* module = PyModule_Create(&definition);
  const char* kernels = qdq::cpu::active_kernels().name;
  if (module &&
      (PyModule_AddStringConstant(module, "cpu_kernels", kernels) < 0 ||
       PyModule_AddIntConstant(module, "has_cuda", kHasCuda) < 0)) {
    Py_CLEAR(module);
  }
  return module;
}
