// A way from Python to the dispatcher for ordinary eager calls. torch's own
// takes several times as long as a small op, because it serves every kind of
// argument. This one returns NotImplemented for all but the usual kinds, and
// for a call that fails, and the caller then takes torch's way.
#pragma once

#include <Python.h>

namespace qdq {

// set_up(address of THPVariable_Wrap, Tensor, Parameter, dtypes by ScalarType)
// returns whether tensors are laid out as we expect.
PyObject* set_up_direct_calls(PyObject*, PyObject* arguments);

// direct_caller(name, overload, mask of the arguments that may be numbers)
// returns a function of all the op's arguments, in the schema's order.
PyObject* direct_caller(PyObject*, PyObject* arguments);

} // namespace qdq
