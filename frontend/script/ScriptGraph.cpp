#include "frontend/script/ScriptGraph.h"

#include "frontend/exported/Program.h"
#include "frontend/files/PluginForm.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/custom_operator.h>

namespace memopt::frontend {
namespace {

namespace jit = torch::jit;

/// Tells the interceptor which module the interpreter is in.
void enterModule(jit::Stack &stack) {
  const c10::IValue path = jit::pop(stack);
  if (Interceptor *interceptor = Interceptor::current())
    interceptor->module = path.toStringRef();
}

void fetchValue(jit::Stack &stack) {
  Interceptor &interceptor = *Interceptor::current();
  interceptor.keepingFailures([&] { stack.back() = interceptor.valueOf(stack.back().toTensor()); });
}

/// Sets autocast as a region of an exported program asks, and leaves the old setting in the region's object.
/// So a second call undoes the first.
void swapAutocast(jit::Stack &stack) {
  const auto region = jit::pop(stack).toObject();
  const c10::DeviceType device = Interceptor::current()->device().type();
  if (!region->getAttr(exported::kFollowsDevice).toBool() &&
      region->getAttr("device").toStringRef() != c10::DeviceTypeName(device, /*lower_case=*/true))
    return;
  const bool enabled = region->getAttr("_enabled").toBool();
  const c10::ScalarType type = region->getAttr("fast_dtype").toScalarType();
  region->setAttr("_enabled", at::autocast::is_autocast_enabled(device));
  region->setAttr("fast_dtype", at::autocast::get_autocast_dtype(device));
  // A cached cast is of the old type.
  if (type != at::autocast::get_autocast_dtype(device))
    at::autocast::clear_cache();
  at::autocast::set_autocast_enabled(device, enabled);
  at::autocast::set_autocast_dtype(device, type);
}

/// The symbol of one of the three operators above, which the first call registers.
c10::Symbol ownOperator(const std::string &name) {
  constexpr auto kConservative = c10::AliasAnalysisKind::CONSERVATIVE;
  [[maybe_unused]] static const jit::RegisterOperators registration(
      {jit::Operator("memopt::enter_module(str path) -> ()", enterModule, kConservative),
       jit::Operator("memopt::value_of(Tensor tensor) -> Tensor", fetchValue, kConservative),
       jit::Operator("memopt::swap_autocast(Any region) -> ()", swapAutocast, kConservative)});
  return c10::Symbol::fromQualString("memopt::" + name);
}

bool bordersAutocastRegion(const jit::Node *node) {
  if (node->kind() != c10::prim::Enter && node->kind() != c10::prim::Exit)
    return false;
  const auto type = node->input(0)->type()->cast<c10::ClassType>();
  return type && type->hasAttribute(exported::kFollowsDevice);
}

bool callsMethod(const jit::Node *node, const char *name) {
  return node->kind() == c10::prim::CallMethod && node->s(c10::attr::name) == name;
}

/// A module that was loaded through the plugin is captured as the plain one.
void bypassRunner(jit::Node *call) {
  const std::vector<jit::Value *> inputs = call->input(2)->node()->inputs().vec();
  call->removeInput(2);
  call->removeInput(0);
  for (jit::Value *input : inputs)
    call->addInput(input);
  call->s_(c10::attr::name, kPlainForward);
}

std::string attributePath(const jit::Value *object) {
  const jit::Node *node = object->node();
  return node->kind() == c10::prim::GetAttr ? join(attributePath(node->input()), node->s(c10::attr::name))
                                            : "";
}

} // namespace

std::string join(const std::string &path, const std::string &name) {
  return path.empty() || name.empty() ? path + name : path + "." + name;
}

void inlineCalls(jit::Block *block, const std::string &path) {
  jit::Graph &graph = *block->owningGraph();
  for (auto at = block->nodes().begin(); at != block->nodes().end();) {
    jit::Node *node = *at++;
    for (jit::Block *inner : node->blocks())
      inlineCalls(inner, path);
    if (node->kind() == c10::prim::tolist) {
      // `tolist` reads the tensor's memory without passing the dispatcher.
      node->replaceInput(
          0, graph.create(ownOperator("value_of"), {node->input(0)})->insertBefore(node)->output());
    }
    if (bordersAutocastRegion(node)) {
      graph.create(ownOperator("swap_autocast"), {node->input(0)}, 0)->insertBefore(node);
      continue;
    }
    if (callsMethod(node, kRunnerMethod))
      bypassRunner(node);
    const jit::GraphFunction *callee = jit::tryToGraphFunction(node);
    if (!callee)
      continue;
    const bool isMethod = node->kind() == c10::prim::CallMethod;
    const std::string calleePath = isMethod ? join(path, attributePath(node->input(0))) : path;
    const std::shared_ptr<jit::Graph> body = callee->graph()->copy();
    inlineCalls(body->block(), calleePath);

    const jit::WithInsertPoint here(node);
    const bool isMark = callsMethod(node, exported::kModuleMark);
    const auto enter = [&](const std::string &module) {
      if (calleePath != path || isMark)
        graph.insertNode(graph.create(ownOperator("enter_module"), {graph.insertConstant(module)}, 0));
    };
    enter(calleePath);
    const std::vector<jit::Value *> results =
        jit::insertGraph(graph, *body, node->inputs().slice(isMethod ? 0 : 1));
    if (!isMark)
      enter(path);
    for (size_t index = 0; index < results.size(); ++index)
      node->output(index)->replaceAllUsesWith(results[index]);
    node->destroy();
  }
}

bool retarget(jit::Block *block, Interceptor &interceptor) {
  bool holdsStandIns = false;
  for (jit::Node *node : block->nodes()) {
    for (jit::Block *inner : node->blocks())
      holdsStandIns |= retarget(inner, interceptor);
    if (node->kind() != c10::prim::Constant || !node->hasAttribute(c10::attr::value))
      continue;
    if (node->output()->type()->kind() == c10::TypeKind::DeviceObjType) {
      node->s_(c10::attr::value, interceptor.device().str());
    } else if (node->kindOf(c10::attr::value) == jit::AttributeKind::t) {
      const at::Tensor value = node->t(c10::attr::value);
      if (value.defined())
        node->t_(c10::attr::value, value.dim() == 0 ? value.cpu().clone() : interceptor.addConstant(value));
      holdsStandIns |= value.defined() && value.dim() > 0;
    }
  }
  return holdsStandIns;
}

} // namespace memopt::frontend
