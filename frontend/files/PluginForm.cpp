#include "frontend/files/PluginForm.h"

#include "support/Failure.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/ir.h>

namespace memopt::frontend {
namespace {

namespace jit = torch::jit;

/// `graph` and `like`'s schema, as a function of `owner`.
jit::Function *define(const jit::Module &owner, const std::string &name, std::shared_ptr<jit::Graph> graph,
                      const jit::Function &like) {
  graph->inputs()[0]->setType(owner.type());
  std::vector<c10::Argument> arguments = like.getSchema().arguments();
  arguments[0] = arguments[0].cloneWithType(owner.type());
  jit::Function *function = owner._ivalue()->compilation_unit()->create_function(
      c10::QualifiedName(*owner.type()->name(), name), std::move(graph));
  function->setSchema({name, "", std::move(arguments), like.getSchema().returns()});
  return function;
}

/// A root of a new type, with no runner, in which the method `from` is called `to` and replaces any such.
jit::Module copyRoot(const jit::Module &module, const std::string &from, const std::string &to) {
  const c10::ClassTypePtr type = module.type();
  jit::Module copy(*type->name(), module._ivalue()->compilation_unit(), /*shouldMangle=*/true);
  for (size_t slot = 0; slot < type->numAttributes(); ++slot)
    if (type->getAttributeName(slot) != kRunnerAttribute)
      copy.register_attribute(type->getAttributeName(slot), type->getAttribute(slot),
                              module._ivalue()->getSlot(slot), type->is_parameter(slot),
                              type->is_buffer(slot));
  for (size_t slot = 0; slot < type->numConstants(); ++slot)
    copy.type()->addConstant(type->getConstantName(slot), type->getConstant(slot));
  const auto clone = [&](jit::Function *function, const std::string &name) {
    return define(copy, name, jit::toGraphFunction(*function).graph()->copy(), *function);
  };
  for (jit::Function *method : type->methods())
    if (method->name() != to)
      copy.type()->addMethod(clone(method, method->name() == from ? to : method->name()));
  for (jit::Function *hook : type->getForwardPreHooks())
    copy.type()->addForwardPreHook(clone(hook, hook->name()));
  for (jit::Function *hook : type->getForwardHooks())
    copy.type()->addForwardHook(clone(hook, hook->name()));
  return copy;
}

} // namespace

c10::IValue runnerOf(const jit::Module &module) {
  const c10::IValue runner = module.attr(kRunnerAttribute, c10::IValue());
  const bool isOurs = runner.isCustomClass() && runner.toObjectRef().type()->findMethod(kRunnerMethod);
  return isOurs && module.find_method(kPlainForward) ? runner : c10::IValue();
}

jit::Module withRunner(const jit::Module &plain, const c10::IValue &runner) {
  if (plain.hasattr(kRunnerAttribute) || plain.find_method(kPlainForward) || !plain.find_method("forward"))
    throw Failure("the module lacks a forward method, or has a member named memopt or plain_forward",
                  "rename that member, or save the module without its plan");
  jit::Module module = copyRoot(plain, "forward", kPlainForward);
  module.register_attribute(kRunnerAttribute, runner.type(), runner);

  const jit::Function &original = module.type()->getMethod(kPlainForward);
  const auto graph = std::make_shared<jit::Graph>();
  for (const c10::Argument &argument : original.getSchema().arguments())
    graph->addInput(argument.name())->setType(argument.type());
  jit::Value *self = graph->inputs()[0];
  jit::Value *inputs = graph->insertNode(graph->createTuple(graph->inputs().slice(1)))->output();
  jit::Node *call = graph->insertNode(
      graph->create(c10::prim::CallMethod, {graph->insertGetAttr(self, kRunnerAttribute), self, inputs}));
  call->s_(c10::attr::name, kRunnerMethod)->output()->setType(c10::AnyType::get());
  graph->registerOutput(
      graph->insertUncheckedCast(call->output(), original.getSchema().returns().at(0).type()));
  module.type()->addMethod(define(module, "forward", graph, original));
  return module;
}

jit::Module withoutRunner(const jit::Module &module) {
  return runnerOf(module).isNone() ? module : copyRoot(module, kPlainForward, "forward");
}

} // namespace memopt::frontend
