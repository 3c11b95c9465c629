// How an op joins the dispatcher. Gradient formulas are in Python, but a Python
// kernel on the Autograd key would slow every call, so C++ stands in front.
#pragma once

#include <torch/library.h>

#include "outputs.h"

namespace qdq {

// Whether it is a tensor whose gradient or tangent is being recorded.
bool needs_gradient(const c10::IValue& argument);

// Sends a call that needs a gradient to the op's twin,
// `_differentiable_<name>`, which _integration/autograd.py defines. Any other
// call goes straight to the kernel.
torch::CppFunction with_gradient();

// For ops whose outputs are all integers, or whose callers need no gradient.
torch::CppFunction without_gradient();

// Registers an op for every device, as its kernel checks the device itself.
template <class Kernel>
void define_op_without_out(
    torch::Library& library,
    const char* schema,
    Kernel kernel,
    torch::CppFunction autograd,
    std::vector<at::Tag> tags = {}) {
  const std::string_view text = schema;
  const std::string name(text.substr(0, text.find('(')));
  tags.push_back(at::Tag::pt2_compliant_tag);
  library.def(schema, std::as_const(tags));
  library.impl(
      name.c_str(), c10::DispatchKey::CompositeExplicitAutograd, kernel);
  // For the kernel's refusal, which is clearer than the dispatcher's.
  library.impl(
      name.c_str(), c10::DispatchKey::CompositeImplicitAutogradNestedTensor,
      kernel);
  library.impl(name.c_str(), c10::DispatchKey::Autograd, std::move(autograd));
}

// A public op also gets its `out=` overload.
template <class Kernel>
void define_op(
    torch::Library& library,
    const char* schema,
    Kernel kernel,
    torch::CppFunction autograd,
    std::vector<at::Tag> tags = {}) {
  define_op_without_out(
      library, schema, kernel, std::move(autograd), std::move(tags));
  if (schema[0] != '_') {
    define_out(library, schema);
  }
}

} // namespace qdq
