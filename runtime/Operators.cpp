#include "runtime/Operators.h"

#include "runtime/BackendFlags.h"
#include "runtime/GroupedProduct.h"
#include "runtime/Tensors.h"
#include "runtime/WarningFilter.h"
#include "support/Failure.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>

namespace memopt::runtime {
namespace {

using Kind = ir::Argument::Kind;

at::Tensor hostNumber(const ir::Argument &argument) {
  const c10::Scalar value =
      ir::isFloating(argument.dtype) ? c10::Scalar(argument.real) : c10::Scalar(argument.integer);
  at::Tensor number = at::detail::scalar_tensor_static(value, scalarType(argument.dtype), c10::kCPU);
  if (argument.kind == Kind::Wrapped)
    number.unsafeGetTensorImpl()->set_wrapped_number(true);
  return number;
}

c10::IValue valueOf(const ir::Argument &argument, c10::TypePtr type, c10::Device device,
                    llvm::function_ref<at::Tensor(size_t)> tensorFor) {
  switch (argument.kind) {
  case Kind::None:
    return {};
  case Kind::Bool:
    return argument.integer != 0;
  case Kind::Int:
    return argument.integer;
  case Kind::Float:
    return argument.real;
  case Kind::String:
    return argument.text;
  case Kind::Device:
    return device;
  case Kind::Operand:
    return tensorFor(argument.integer);
  case Kind::Undefined:
    return at::Tensor();
  case Kind::Empty:
    return at::empty({0}, c10::TensorOptions(device).dtype(scalarType(argument.dtype)));
  case Kind::Number:
  case Kind::Wrapped:
    return hostNumber(argument);
  case Kind::List:
    break;
  }
  if (const auto optional = type->cast<c10::OptionalType>())
    type = optional->getElementType();
  c10::impl::GenericList list(type->expectRef<c10::ListType>().getElementType());
  for (const ir::Argument &item : argument.items)
    list.push_back(valueOf(item, list.elementType(), device, tensorFor));
  return list;
}

} // namespace

std::string nameOf(const c10::OperatorHandle &op) {
  const c10::OperatorName &name = op.operator_name();
  const auto [space, base] = llvm::StringRef(name.name).split("::");
  return space.str() + "." + base.str() + (name.overload_name.empty() ? "" : "." + name.overload_name);
}

Operator::Operator(const std::string &name) {
  const auto [space, rest] = llvm::StringRef(name).split('.');
  const auto [base, overload] = rest.split('.');
  const auto found =
      c10::Dispatcher::singleton().findSchema({space.str() + "::" + base.str(), overload.str()});
  if (!found)
    throw Failure("the operator " + name + " is not registered", "load the library that defines it");
  handle = std::make_shared<c10::OperatorHandle>(*found);
}

const c10::FunctionSchema &Operator::schema() const { return handle->schema(); }

Stack Operator::bind(const ir::Node &node, c10::Device device,
                     llvm::function_ref<at::Tensor(size_t)> tensorFor) const {
  const PlainDispatch plain;
  const std::vector<c10::Argument> &formals = handle->schema().arguments();
  if (formals.size() != node.arguments.size())
    throw Failure(node.op + " has other arguments in this version of PyTorch", "plan the model again");
  Stack stack;
  stack.reserve(formals.size());
  for (size_t index = 0; index < formals.size(); ++index)
    stack.push_back(valueOf(node.arguments[index], formals[index].type(), device, tensorFor));
  return stack;
}

void Operator::call(Stack &stack, const ir::Node &node) const {
  const PlainDispatch plain;
  const c10::AutoGradMode mode(node.gradMode);
  std::optional<FlagScope> flags;
  if (!node.flags.empty())
    flags.emplace(node.flags);
  const WarningFilter warnings;
  if (readsGroupsOnHost(node))
    return multiplyGroups(stack);
  // A boxed kernel with several `out=` results drops its arguments before it has taken them as results.
  const c10::FunctionSchema &schema = handle->schema();
  const Stack keptAlive = schema.returns().size() > 1 && schema.is_mutable() ? stack : Stack();
  handle->callBoxed(stack);
}

at::Tensor randomState(c10::Device device) {
  const PlainDispatch plain;
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void setRandomState(c10::Device device, const at::Tensor &state) {
  const PlainDispatch plain;
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

PlainDispatch::PlainDispatch()
    : keys(c10::default_included_set, c10::default_excluded_set | c10::autocast_dispatch_keyset |
                                          c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}

} // namespace memopt::runtime
