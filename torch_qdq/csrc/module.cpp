// The Python module torch_qdq._C. Importing it registers the ops.
#include <Python.h>

#include "cpu/kernels.h"
#include "cpu/runtime.h"
#include "direct_call.h"
#include "output_cache.h"

#ifdef QDQ_WITH_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

namespace {

namespace cache = qdq::output_cache;

// The Python code that calls these checks their arguments.
PyMethodDef methods[] = {
    {"cache_limit",
     [](PyObject*, PyObject*) { return PyLong_FromSize_t(cache::limit()); },
     METH_NOARGS, nullptr},
    {"set_cache_limit",
     [](PyObject*, PyObject* bytes) {
       cache::set_limit(PyLong_AsSize_t(bytes));
       return Py_BuildValue("");
     },
     METH_O, nullptr},
    {"cache_size",
     [](PyObject*, PyObject*) { return PyLong_FromSize_t(cache::size()); },
     METH_NOARGS, nullptr},
    {"empty_cache",
     [](PyObject*, PyObject*) {
       cache::empty();
       return Py_BuildValue("");
     },
     METH_NOARGS, nullptr},
    {"set_up_direct_calls", qdq::set_up_direct_calls, METH_VARARGS, nullptr},
    {"direct_caller", qdq::direct_caller, METH_VARARGS, nullptr},
    {}};

} // namespace

// Spelled out because PyMODINIT_FUNC does not export on every platform.
extern "C" __attribute__((visibility("default"))) PyObject* PyInit__C() {
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT,
      "_C",
      nullptr,
      -1,
      methods,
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
