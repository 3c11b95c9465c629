#include "registration.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>

#include <algorithm>

namespace qdq {
namespace {

void skip_autograd(
    const c10::OperatorHandle& op,
    c10::DispatchKeySet keys,
    torch::jit::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

void route_autograd(
    const c10::OperatorHandle& op,
    c10::DispatchKeySet keys,
    torch::jit::Stack* stack) {
  const auto arguments =
      torch::jit::last(*stack, op.schema().arguments().size());
  if (std::none_of(arguments.begin(), arguments.end(), needs_gradient)) {
    return skip_autograd(op, keys, stack);
  }
  auto [twin, overload] = op.operator_name();
  twin.insert(twin.rfind(':') + 1, "_differentiable_");
  // Not a new call, in which torch.func would start on its next level.
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(twin.c_str(), overload.c_str())
      .redispatchBoxed(keys, stack);
}

} // namespace

bool needs_gradient(const c10::IValue& argument) {
  if (!argument.isTensor() || !argument.toTensor().defined()) {
    return false;
  }
  // Without the second test, forward-mode tangents would vanish silently.
  const at::Tensor& tensor = argument.toTensor();
  return (c10::GradMode::is_enabled() && tensor.requires_grad()) ||
      tensor._fw_grad(/*level=*/0).defined();
}

torch::CppFunction with_gradient() {
  return torch::CppFunction::makeFromBoxedFunction<route_autograd>();
}

torch::CppFunction without_gradient() {
  return torch::CppFunction::makeFromBoxedFunction<skip_autograd>();
}

} // namespace qdq
