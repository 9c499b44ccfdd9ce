/// \file
/// A TorchScript module as a `Source`. Its `forward` is inlined into a private graph, which the interpreter
/// runs with no optimisation: the optimising executor departs from eager under dropout.

#include "frontend/Source.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/runtime/custom_operator.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/interpreter.h>

namespace memopt::frontend {
namespace {

namespace jit = torch::jit;
using ObjectPtr = c10::intrusive_ptr<c10::ivalue::Object>;
using Replace = llvm::function_ref<at::Tensor(const at::Tensor &, const std::string &name, bool isParameter)>;

std::string join(const std::string &path, const std::string &name) {
  return path.empty() || name.empty() ? path + name : path + "." + name;
}

/// Copies a tree of objects with its tensors replaced. An object that stands in two places stays one, but its
/// tensors are visited under each name.
class ObjectCopier {
public:
  explicit ObjectCopier(Replace replace) : replace(replace) {}

  ObjectPtr copy(const ObjectPtr &object, const std::string &path = {}) {
    const c10::ClassTypePtr type = object->type();
    ObjectPtr made = c10::ivalue::Object::create(c10::StrongTypePtr(object->compilation_unit(), type),
                                                 type->numAttributes());
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
      const c10::IValue &value = object->getSlot(slot);
      const std::string name = join(path, type->getAttributeName(slot));
      if (value.isObject() && !value.isCustomClass()) {
        made->setSlot(slot, copy(value.toObject(), name));
        continue;
      }
      int position = 0;
      made->setSlot(slot, runtime::mapTensors(value, [&](const at::Tensor &tensor) {
                      const std::string item =
                          value.isTensor() ? name : name + "[" + std::to_string(position++) + "]";
                      return tensor.defined()
                                 ? replace(tensor, item, type->is_module() && type->is_parameter(slot))
                                 : tensor;
                    }));
    }
    return copies.try_emplace(object.get(), std::move(made)).first->second;
  }

private:
  Replace replace;
  std::unordered_map<const c10::ivalue::Object *, ObjectPtr> copies;
};

bool sameValue(const c10::IValue &a, const c10::IValue &b) {
  const auto sameItems = [](c10::ArrayRef<c10::IValue> left, c10::ArrayRef<c10::IValue> right) {
    return std::equal(left.begin(), left.end(), right.begin(), right.end(), sameValue);
  };
  if (a.isList() && b.isList())
    return sameItems(a.toListRef(), b.toListRef());
  if (a.isTuple() && b.isTuple())
    return sameItems(a.toTupleRef().elements(), b.toTupleRef().elements());
  if (a.isGenericDict() && b.isGenericDict()) {
    const c10::impl::GenericDict left = a.toGenericDict(), right = b.toGenericDict();
    return std::equal(left.begin(), left.end(), right.begin(), right.end(), [](const auto &x, const auto &y) {
      return sameValue(x.key(), y.key()) && sameValue(x.value(), y.value());
    });
  }
  if (a.isDouble() && b.isDouble() && std::isnan(a.toDouble()))
    return std::isnan(b.toDouble());
  return a.isTensor() ? b.isTensor() && a.toTensor().is_same(b.toTensor()) : a.isSameIdentity(b) || a == b;
}

/// Assignments do not pass the dispatcher, so a replay would miss them.
void refuseChangedAttributes(const ObjectPtr &before, const ObjectPtr &after, const std::string &path = {}) {
  for (size_t slot = 0; slot < before->type()->numAttributes(); ++slot) {
    const c10::IValue &old = before->getSlot(slot), &now = after->getSlot(slot);
    const std::string name = join(path, before->type()->getAttributeName(slot));
    if (old.isObject() && now.isObject() && !old.isCustomClass())
      refuseChangedAttributes(old.toObject(), now.toObject(), name);
    else if (!sameValue(old, now))
      throw Failure("forward assigns to the attribute " + name + ", so each step would differ from the last",
                    "keep that state in a registered buffer and change it in place");
  }
}

/// An operator that tells the recorder which module the interpreter is in.
c10::Symbol enterModuleOperator() {
  static const jit::RegisterOperators *const registration = new jit::RegisterOperators({jit::Operator(
      "memopt::enter_module(str path) -> ()",
      [](jit::Stack &stack) {
        const c10::IValue path = jit::pop(stack);
        if (Recorder *recorder = Recorder::current())
          recorder->module = path.toStringRef();
      },
      c10::AliasAnalysisKind::CONSERVATIVE)});
  (void)registration;
  return c10::Symbol::fromQualString("memopt::enter_module");
}

std::string attributePath(const jit::Value *object) {
  const jit::Node *node = object->node();
  return node->kind() == c10::prim::GetAttr ? join(attributePath(node->input()), node->s(c10::attr::name))
                                            : "";
}

/// The script function that `node` calls, or null.
jit::GraphFunction *calleeOf(jit::Node *node) {
  if (node->kind() == c10::prim::CallFunction)
    return jit::tryToGraphFunction(*node->input(0)->type()->expectRef<c10::FunctionType>().function());
  const auto type =
      node->kind() == c10::prim::CallMethod ? node->input(0)->type()->cast<c10::ClassType>() : nullptr;
  return type ? jit::tryToGraphFunction(type->getMethod(node->s(c10::attr::name))) : nullptr;
}

void inlineCalls(jit::Block *block, const std::string &path) {
  jit::Graph &graph = *block->owningGraph();
  for (auto at = block->nodes().begin(); at != block->nodes().end();) {
    jit::Node *node = *at++;
    for (jit::Block *inner : node->blocks())
      inlineCalls(inner, path);
    const jit::GraphFunction *callee = calleeOf(node);
    if (!callee)
      continue;
    const bool isMethod = node->kind() == c10::prim::CallMethod;
    const std::string calleePath = isMethod ? join(path, attributePath(node->input(0))) : path;
    const std::shared_ptr<jit::Graph> body = callee->graph()->copy();
    inlineCalls(body->block(), calleePath);

    const jit::WithInsertPoint here(node);
    const auto enter = [&](const std::string &module) {
      if (calleePath != path)
        graph.insertNode(graph.create(enterModuleOperator(), {graph.insertConstant(module)}, 0));
    };
    enter(calleePath);
    const std::vector<jit::Value *> results =
        jit::insertGraph(graph, *body, node->inputs().slice(isMethod ? 0 : 1));
    enter(path);
    for (size_t index = 0; index < results.size(); ++index)
      node->output(index)->replaceAllUsesWith(results[index]);
    node->destroy();
  }
}

/// A trace bakes in its device, and holds its constant tensors there. Those with no dimensions are mostly
/// sizes, and stay on the host.
void retarget(jit::Block *block, Recorder &recorder) {
  for (jit::Node *node : block->nodes()) {
    for (jit::Block *inner : node->blocks())
      retarget(inner, recorder);
    if (node->kind() != c10::prim::Constant || !node->hasAttribute(c10::attr::value))
      continue;
    if (node->output()->type()->kind() == c10::TypeKind::DeviceObjType) {
      node->s_(c10::attr::value, recorder.device().str());
    } else if (node->kindOf(c10::attr::value) == jit::AttributeKind::t) {
      const at::Tensor value = node->t(c10::attr::value);
      if (value.defined())
        node->t_(c10::attr::value, value.dim() == 0 ? value.cpu().clone() : recorder.addConstant(value));
    }
  }
}

class ScriptSource final : public Source {
public:
  explicit ScriptSource(const jit::Module &module) {
    if (!module.find_method("forward"))
      throw Failure("the module has no forward method", "trace or script a module that has one");
    forward = module.get_method("forward").graph()->copy();
    schema = module.get_method("forward").function().getSchema();
    inlineCalls(forward->block(), "");
    const auto toPlaceholder = [this](const at::Tensor &tensor, const std::string &name, bool isParameter) {
      const size_t index = table.add(name, tensor, isParameter);
      if (index == placeholders.size())
        placeholders.push_back(runtime::tensorAt(nullptr, runtime::viewOf(tensor), c10::kCPU));
      indices[placeholders[index].unsafeGetTensorImpl()] = index;
      return placeholders[index];
    };
    skeleton = ObjectCopier(toPlaceholder).copy(module._ivalue());
  }

  std::vector<SourceTensor> takeTensors() override { return std::exchange(table, {}).tensors; }

  void with(Recorder &recorder, const std::vector<at::Tensor> &standIns, Work work) override {
    const jit::GraphOptimizerEnabledGuard unoptimized(false);
    const std::shared_ptr<jit::Graph> graph = forward->copy();
    retarget(graph->block(), recorder);
    const jit::Code code(graph, "forward");
    const auto run = [&](const runtime::Stack &inputs) {
      const ObjectPtr self = fill(standIns);
      runtime::Stack stack = withSelf(self, inputs);
      jit::InterpreterState(code).run(stack);
      refuseChangedAttributes(fill(standIns), self);
      return stack.front();
    };
    recorder.record([&] { work(run, standIns); });
  }

  jit::Module rebuild(const std::vector<at::Tensor> &values) const override { return {fill(values)}; }

private:
  ObjectPtr fill(const std::vector<at::Tensor> &values) const {
    const auto toValue = [&](const at::Tensor &placeholder, const std::string &, bool) {
      return values[indices.at(placeholder.unsafeGetTensorImpl())];
    };
    return ObjectCopier(toValue).copy(skeleton);
  }

  runtime::Stack withSelf(const ObjectPtr &self, const runtime::Stack &inputs) const {
    runtime::Stack stack{self};
    stack.insert(stack.end(), inputs.begin(), inputs.end());
    try {
      schema->checkAndNormalizeInputs(stack);
    } catch (const c10::Error &error) {
      std::string names;
      for (const c10::Argument &argument : c10::ArrayRef(schema->arguments()).slice(1))
        names += (names.empty() ? "" : ", ") + argument.name() + ": " + argument.type()->annotation_str();
      throw Failure("the " + std::to_string(inputs.size()) + " inputs do not match forward(" + names + ")",
                    "pass one value of the right type for each argument");
    }
    return stack;
  }

  std::shared_ptr<jit::Graph> forward;
  std::optional<c10::FunctionSchema> schema;
  TensorTable table;
  std::vector<at::Tensor> placeholders; ///< What the skeleton holds in place of each tensor.
  std::unordered_map<const c10::TensorImpl *, size_t> indices;
  ObjectPtr skeleton;
};

} // namespace

std::unique_ptr<Source> makeScriptSource(const torch::jit::Module &module) {
  return std::make_unique<ScriptSource>(module);
}

} // namespace memopt::frontend
