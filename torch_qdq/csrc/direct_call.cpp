#include "direct_call.h"

#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

namespace qdq {
namespace {

// torch's header for these would tie the library to one version of Python.
struct TensorObject {
  PyObject head;
  at::Tensor tensor;
};
PyObject* (*wrap)(at::TensorBase&&) = nullptr;

PyObject* tensor_type = nullptr;
PyObject* parameter_type = nullptr;
PyObject* dtypes = nullptr;

struct Expected {
  c10::TypeKind kind;
  bool is_optional;
  bool may_be_number;
  // The last number that was passed here, as the next is often the same one.
  PyObject* number = nullptr;
  at::Tensor number_tensor = {};
};

struct Target {
  c10::OperatorHandle op;
  std::vector<Expected> arguments;
};

template <class T>
at::Tensor scalar_tensor(T value) {
  at::Tensor tensor =
      at::detail::empty_cpu({}, c10::CppTypeToScalarType<T>::value);
  *static_cast<T*>(tensor.mutable_data_ptr()) = value;
  return tensor;
}

std::optional<int64_t> as_integer(PyObject* value) {
  int overflows = !PyLong_CheckExact(value);
  const int64_t number =
      overflows ? 0 : PyLong_AsLongLongAndOverflow(value, &overflows);
  return overflows ? std::nullopt : std::optional(number);
}

bool push_tensor(
    torch::jit::Stack& stack, Expected& expected, PyObject* value) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(value));
  if (type == tensor_type || type == parameter_type) {
    const at::Tensor& tensor = reinterpret_cast<TensorObject*>(value)->tensor;
    stack.emplace_back(tensor);
    return !(tensor.requires_grad() && c10::GradMode::is_enabled());
  }
  if (!expected.may_be_number) {
    return false;
  }
  if (value != expected.number) {
    const std::optional<int64_t> integer = as_integer(value);
    if (!integer && !PyFloat_CheckExact(value)) {
      return false;
    }
    const c10::InferenceMode normal_tensors(false); // A later call may save it.
    expected.number_tensor = integer ? scalar_tensor(*integer)
                                     : scalar_tensor(PyFloat_AsDouble(value));
    Py_DecRef(std::exchange(expected.number, Py_NewRef(value)));
  }
  stack.emplace_back(expected.number_tensor);
  return true;
}

// Returns false if the value is not of the usual kind.
bool push(torch::jit::Stack& stack, Expected& expected, PyObject* value) {
  if (value == Py_None) {
    stack.emplace_back();
    return expected.is_optional;
  }
  switch (expected.kind) {
    case c10::TypeKind::TensorType:
      return push_tensor(stack, expected, value);
    case c10::TypeKind::IntType:
      return !stack.emplace_back(as_integer(value)).isNone();
    case c10::TypeKind::BoolType:
      stack.emplace_back(value == Py_True);
      return PyBool_Check(value);
    case c10::TypeKind::FloatType:
      stack.emplace_back(
          PyFloat_CheckExact(value) ? PyFloat_AsDouble(value) : 0);
      return PyFloat_CheckExact(value);
    case c10::TypeKind::StringType: {
      Py_ssize_t size = 0;
      const char* text = PyUnicode_AsUTF8AndSize(value, &size);
      stack.emplace_back(std::string_view(text, text ? size : 0));
      return text != nullptr;
    }
    case c10::TypeKind::ScalarTypeType:
      for (Py_ssize_t index = 0; index < PyTuple_Size(dtypes); ++index) {
        if (PyTuple_GetItem(dtypes, index) == value) {
          stack.emplace_back(int64_t{index});
          return true;
        }
      }
      return false;
    default:
      return false;
  }
}

// Tracers, modes and torch.func all add a key to the thread's.
bool is_watched() {
  const c10::DispatchKeySet keys =
      c10::impl::tls_local_dispatch_key_set().included_;
  return !(keys - c10::default_included_set).empty() ||
      at::impl::torch_function_mode_enabled();
}

// Keeps warnings, such as that `out` was resized, until we hold the GIL again.
struct Warnings : c10::WarningHandler {
  std::vector<std::string> messages;

  void process(const c10::Warning& warning) override {
    messages.push_back(warning.msg());
  }

  // Returns false if a filter has made an exception of one.
  bool show() const {
    return std::all_of(messages.begin(), messages.end(), [](const auto& text) {
      return PyErr_WarnEx(PyExc_UserWarning, text.c_str(), /*stack_level=*/3) ==
          0;
    });
  }
};

PyObject* results_of(torch::jit::Stack& stack) {
  if (stack.size() == 1) {
    return wrap(std::move(stack[0]).toTensor());
  }
  PyObject* results = PyTuple_New(stack.size());
  for (size_t index = 0; results && index < stack.size(); ++index) {
    PyObject* result = wrap(std::move(stack[index]).toTensor());
    if (!result || PyTuple_SetItem(results, index, result) < 0) {
      Py_CLEAR(results);
    }
  }
  return results;
}

PyObject* call(PyObject* self, PyObject* const* values, Py_ssize_t count) {
  auto& [op, expected] =
      *static_cast<Target*>(PyCapsule_GetPointer(self, nullptr));
  try {
    bool is_usual = size_t(count) == expected.size() && !is_watched();
    torch::jit::Stack stack;
    stack.reserve(count);
    for (Py_ssize_t index = 0; is_usual && index < count; ++index) {
      is_usual = push(stack, expected[index], values[index]);
    }
    if (is_usual) {
      Warnings warnings;
      {
        const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
        const auto take_gil = c10::make_scope_exit(
            [state = PyEval_SaveThread()] { PyEval_RestoreThread(state); });
        op.callBoxed(stack);
      }
      return warnings.show() ? results_of(stack) : nullptr;
    }
  } catch (const std::exception&) {
    // An op that fails has changed nothing, and will fail again.
  }
  PyErr_Clear();
  return Py_NewRef(Py_NotImplemented);
}

} // namespace

PyObject* set_up_direct_calls(PyObject*, PyObject* arguments) {
  unsigned long long address = 0;
  if (!PyArg_ParseTuple(
          arguments, "KOOO!", &address, &tensor_type, &parameter_type,
          &PyTuple_Type, &dtypes)) {
    return nullptr;
  }
  Py_IncRef(arguments); // Keeps those objects for good.
  wrap = reinterpret_cast<decltype(wrap)>(address);
  const at::Tensor probe = scalar_tensor(0.0);
  PyObject* object = wrap(at::Tensor(probe));
  const bool fits =
      object && reinterpret_cast<TensorObject*>(object)->tensor.is_same(probe);
  Py_DecRef(object);
  return PyBool_FromLong(fits);
}

PyObject* direct_caller(PyObject*, PyObject* arguments) {
  const char* name = nullptr;
  const char* overload = nullptr;
  unsigned long long numbers = 0;
  if (!PyArg_ParseTuple(arguments, "ssK", &name, &overload, &numbers)) {
    return nullptr;
  }
  const auto op = c10::Dispatcher::singleton().findSchema({name, overload});
  if (!op || !wrap) {
    return PyErr_Format(PyExc_LookupError, "%s has no direct call", name);
  }
  auto* target = new Target{*op, {}}; // For good, as the op is.
  for (const c10::Argument& argument : op->schema().arguments()) {
    const auto optional = argument.real_type()->cast<c10::OptionalType>();
    const c10::TypePtr type =
        optional ? optional->getElementType() : argument.real_type();
    target->arguments.push_back(
        {type->kind(), bool(optional), bool(numbers & 1)});
    numbers >>= 1;
  }
  static PyMethodDef definition{
      "direct_call",
      reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
      METH_FASTCALL, nullptr};
  PyObject* capsule = PyCapsule_New(target, nullptr, nullptr);
  PyObject* function =
      capsule ? PyCFunction_New(&definition, capsule) : nullptr;
  Py_DecRef(capsule);
  return function;
}

} // namespace qdq
