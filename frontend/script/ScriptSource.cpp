/// \file
/// A TorchScript module as a `Source`. Its `forward` is inlined into a private graph, which the interpreter
/// runs with no optimisation: the optimising executor departs from eager under dropout.

#include "frontend/Source.h"
#include "frontend/script/ScriptGraph.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <llvm/ADT/STLExtras.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <set>

namespace memopt::frontend {
namespace {

namespace jit = torch::jit;
using ObjectPtr = c10::intrusive_ptr<c10::ivalue::Object>;
using Replace = llvm::function_ref<at::Tensor(const at::Tensor &, const std::string &name, bool isParameter)>;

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
      int position = 0;
      const auto replaceItem = [&](const at::Tensor &tensor) {
        const std::string item = value.isTensor() ? name : name + "[" + std::to_string(position++) + "]";
        return tensor.defined() ? replace(tensor, item, type->is_module() && type->is_parameter(slot))
                                : tensor;
      };
      const bool isTree = value.isObject() && !value.isCustomClass();
      made->setSlot(slot, isTree ? copy(value.toObject(), name) : runtime::mapTensors(value, replaceItem));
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

/// An attribute that differs between two trees. Assignments do not pass the dispatcher, so only this finds
/// them.
struct Change {
  std::string name;
  c10::IValue old, now;
};

void findChanges(const ObjectPtr &before, const ObjectPtr &after, const std::string &path,
                 std::vector<Change> &changes) {
  for (size_t slot = 0; slot < before->type()->numAttributes(); ++slot) {
    const c10::IValue &old = before->getSlot(slot), &now = after->getSlot(slot);
    const std::string name = join(path, before->type()->getAttributeName(slot));
    if (old.isObject() && now.isObject() && !old.isCustomClass())
      findChanges(old.toObject(), now.toObject(), name, changes);
    else if (now.isObject() && !now.isSameIdentity(old))
      throw Failure("forward assigns an object to the attribute " + name,
                    "create it in the module's constructor");
    else if (!sameValue(old, now))
      changes.push_back({name, old, now});
  }
}

/// The object that has the attribute at a dotted path, and the attribute's own name.
std::pair<ObjectPtr, std::string> ownerOf(ObjectPtr object, llvm::StringRef path) {
  for (; path.contains('.'); path = path.split('.').second)
    object = object->getAttr(path.split('.').first.str()).toObject();
  return {std::move(object), path.str()};
}

/// Visits the slot of each module's `training` flag.
void forEachMode(c10::ivalue::Object &object, llvm::function_ref<void(c10::ivalue::Object &, size_t)> visit) {
  const c10::ClassTypePtr type = object.type();
  if (!type->is_module())
    return;
  for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
    const c10::IValue &value = object.getSlot(slot);
    if (value.isObject())
      forEachMode(value.toObjectRef(), visit);
    else if (value.isBool() && type->getAttributeName(slot) == "training")
      visit(object, slot);
  }
}

class ScriptSource final : public Source {
public:
  explicit ScriptSource(const jit::Module &module) {
    if (!module.find_method("forward"))
      throw Failure("the module has no forward method", "trace or script a module that has one");
    forward = module.get_method("forward").graph()->copy();
    schema = module.get_method("forward").function().getSchema();
    inlineCalls(forward->block());
    for (const c10::Symbol kind :
         {c10::aten::manual_seed, c10::prim::CallMethod, c10::prim::CallFunction, c10::prim::PythonOp})
      usesGenerator |= !jit::findAllNodes(*forward, kind, /*recurse=*/true).empty();
    const auto toPlaceholder = [this](const at::Tensor &tensor, const std::string &name, bool isParameter) {
      const size_t index = table.add(name, tensor, isParameter);
      if (index == placeholders.size())
        placeholders.push_back(runtime::tensorAt(nullptr, runtime::viewOf(tensor), c10::kCPU));
      indices[placeholders[index].unsafeGetTensorImpl()] = index;
      return placeholders[index];
    };
    skeleton = ObjectCopier(toPlaceholder).copy(module._ivalue());
    std::set<const c10::TensorImpl *> embeddings;
    for (const jit::Module &part : module.modules())
      if (llvm::StringRef(part.type()->name()->name()).contains("Embedding"))
        for (const at::Tensor &parameter : part.parameters(/*recurse=*/false))
          embeddings.insert(parameter.unsafeGetTensorImpl());
    for (SourceTensor &tensor : table.tensors)
      tensor.isEmbedding = embeddings.contains(tensor.value.unsafeGetTensorImpl());
  }

  std::vector<SourceTensor> takeTensors() override { return std::exchange(table, {}).tensors; }

  std::unique_ptr<Binding> bind(Interceptor &interceptor, std::vector<at::Tensor> standIns) override {
    return std::make_unique<Interpreter>(*this, interceptor, std::move(standIns));
  }

  bool mayUseGenerator() const override { return usesGenerator; }

  void assign(const std::vector<Assignment> &assignments) override {
    if (!assignments.empty())
      unshare();
    for (const Assignment &assignment : assignments) {
      const auto [owner, name] = ownerOf(skeleton, assignment.name);
      owner->setAttr(name, assignment.value);
      assigned.insert(assignment.name);
    }
  }

  std::string pickleAssignments() const override {
    std::vector<c10::IValue> items;
    for (const std::string &path : assigned) {
      const auto [owner, name] = ownerOf(skeleton, path);
      items.insert(items.end(), {path, owner->getAttr(name)});
    }
    if (items.empty())
      return {};
    const std::vector<char> bytes = jit::pickle_save(c10::ivalue::Tuple::create(std::move(items)));
    return {bytes.begin(), bytes.end()};
  }

  void restoreAssignments(const std::string &pickled) override {
    if (pickled.empty())
      return;
    const c10::IValue loaded = jit::pickle_load({pickled.begin(), pickled.end()});
    const auto &items = loaded.toTupleRef().elements();
    for (size_t index = 0; index + 1 < items.size(); index += 2)
      assign({{items[index].toStringRef(), items[index + 1]}});
  }

  void setTraining(bool on) override {
    if (mode().find(on ? '0' : '1') == std::string::npos)
      return;
    unshare();
    forEachMode(*skeleton, [on](c10::ivalue::Object &module, size_t slot) { module.setSlot(slot, on); });
  }

  std::string mode() const override {
    std::string flags;
    forEachMode(*skeleton, [&](c10::ivalue::Object &module, size_t slot) {
      flags += module.getSlot(slot).toBool() ? '1' : '0';
    });
    return flags;
  }

  c10::IValue attributes() const override { return skeleton; }
  void setAttributes(const c10::IValue &saved) override { skeleton = saved.toObject(); }

  jit::Module rebuild(const std::vector<at::Tensor> &values) const override {
    return {fill(values, [](const at::Tensor &assigned) { return assigned.clone(); })};
  }

private:
  class Interpreter final : public Binding {
  public:
    Interpreter(ScriptSource &source, Interceptor &interceptor, std::vector<at::Tensor> standIns)
        : source(source), interceptor(interceptor), standIns(std::move(standIns)) {
      if (const auto known = source.codes.find(interceptor.device()); known != source.codes.end()) {
        code = known->second;
        return;
      }
      const std::shared_ptr<jit::Graph> graph = source.forward->copy();
      const bool holdsStandIns = retarget(graph->block(), interceptor);
      code = jit::Code(graph, "forward");
      if (!holdsStandIns)
        source.codes[interceptor.device()] = code;
    }

    void run(Work work) override {
      const jit::GraphOptimizerEnabledGuard unoptimized(false);
      self = source.fill(standIns,
                         [this](const at::Tensor &assigned) { return interceptor.addConstant(assigned); });
      const auto forward = [this](const runtime::Stack &inputs) {
        runtime::Stack stack = source.withSelf(self, inputs);
        jit::InterpreterState(code).run(stack);
        return stack.front();
      };
      interceptor.intercept([&] { work(forward, standIns); });
      self.reset();
    }

    std::vector<Assignment> finishAssignments() override {
      // A tensor that an earlier step assigned may have changed in place, so it always counts as changed.
      std::vector<Change> changes;
      findChanges(source.fill(standIns, [](const at::Tensor &assigned) { return assigned; }), self, "",
                  changes);
      const c10::AutoGradMode noGradients(false);
      std::vector<Assignment> others;
      std::vector<std::pair<at::Tensor, at::Tensor>> copies;
      for (const Change &change : changes) {
        refuseNewAlias(change, changes);
        if (replacesBuffer(change))
          copies.emplace_back(change.old.toTensor(), change.now.toTensor().clone());
        else
          others.push_back({change.name, change.now});
      }
      for (const auto &[buffer, value] : copies)
        buffer.copy_(value);
      return others;
    }

  private:
    /// An assigned tensor is kept by value, so it must not go on sharing memory with one of the model's.
    void refuseNewAlias(const Change &change, const std::vector<Change> &changes) const {
      for (const at::Tensor &assigned : runtime::tensorsIn(change.now)) {
        const auto staysShared = [&](const at::Tensor &own) {
          const auto replaces = [&](const Change &other) {
            return other.old.isTensor() && other.old.toTensor().is_same(own);
          };
          return assigned.defined() &&
                 assigned.storage().unsafeGetStorageImpl() == own.storage().unsafeGetStorageImpl() &&
                 llvm::none_of(changes, replaces);
        };
        if (llvm::any_of(standIns, staysShared))
          throw Failure("forward makes the attribute " + change.name +
                            " share memory with a parameter or buffer",
                        "assign a clone() of it");
      }
    }

    /// Whether copying the new tensor into the old one leaves the same state as the assignment.
    bool replacesBuffer(const Change &change) const {
      if (!change.old.isTensor() || !change.now.isTensor())
        return false;
      const at::Tensor &old = change.old.toTensor(), &now = change.now.toTensor();
      if (llvm::none_of(standIns, [&](const at::Tensor &own) { return own.is_same(old); }) ||
          !now.defined() || old.requires_grad() || old.sizes() != now.sizes() ||
          old.scalar_type() != now.scalar_type())
        return false;
      // Another attribute that holds the old tensor must not see the copy.
      int namesOfOld = 0;
      const auto count = [&](const at::Tensor &tensor, const std::string &, bool) {
        namesOfOld += tensor.is_same(old);
        return tensor;
      };
      ObjectCopier(count).copy(source.fill(standIns, [](const at::Tensor &assigned) { return assigned; }));
      return namesOfOld == 1;
    }

    ScriptSource &source;
    Interceptor &interceptor;
    std::vector<at::Tensor> standIns;
    jit::Code code;
    ObjectPtr self;
  };

  /// Whoever has taken `attributes` keeps them as they were.
  void unshare() {
    const auto keep = [](const at::Tensor &tensor, const std::string &, bool) { return tensor; };
    if (skeleton.use_count() > 1)
      skeleton = ObjectCopier(keep).copy(skeleton);
  }

  /// The module with `values` for its own tensors. A tensor that forward assigned goes through `convert`.
  ObjectPtr fill(const std::vector<at::Tensor> &values,
                 llvm::function_ref<at::Tensor(const at::Tensor &)> convert) const {
    const auto toValue = [&](const at::Tensor &tensor, const std::string &, bool) {
      const auto found = indices.find(tensor.unsafeGetTensorImpl());
      return found != indices.end() ? values[found->second] : convert(tensor);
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
  std::unordered_map<c10::Device, jit::Code> codes; ///< Making one takes longer than running it on stand-ins.
  std::optional<c10::FunctionSchema> schema;
  TensorTable table;
  std::vector<at::Tensor> placeholders; ///< What the skeleton holds in place of each tensor.
  std::unordered_map<const c10::TensorImpl *, size_t> indices;
  ObjectPtr skeleton;
  std::set<std::string> assigned;
  bool usesGenerator = false;
};

} // namespace

std::unique_ptr<Source> makeScriptSource(const torch::jit::Module &module) {
  return std::make_unique<ScriptSource>(module);
}

} // namespace memopt::frontend
