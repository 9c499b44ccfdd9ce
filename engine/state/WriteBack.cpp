#include "engine/state/WriteBack.h"

#include "runtime/Tensors.h"

#include <torch/csrc/jit/serialization/pickle.h>

namespace memopt::engine {
namespace {

/// By the names that a model gives them, which number the tensors in a container.
std::map<std::string, at::Tensor> tensorsOfModule(const torch::jit::Module &module) {
  std::map<std::string, at::Tensor> tensors;
  for (const torch::jit::NameValue &attribute : module.named_attributes()) {
    int position = 0;
    for (const at::Tensor &tensor : runtime::tensorsIn(attribute.value))
      tensors[attribute.value.isTensor() ? attribute.name : c10::str(attribute.name, "[", position++, "]")] =
          tensor;
  }
  return tensors;
}

/// `pickled` is a tuple of dotted paths and values in turn.
void assignAttributes(const torch::jit::Module &module, const std::string &pickled) {
  const c10::IValue loaded = torch::jit::pickle_load({pickled.begin(), pickled.end()});
  const auto &items = loaded.toTupleRef().elements();
  for (size_t index = 0; index + 1 < items.size(); index += 2) {
    c10::intrusive_ptr<c10::ivalue::Object> owner = module._ivalue();
    llvm::StringRef path = items[index].toStringRef();
    for (; path.contains('.'); path = path.split('.').second)
      owner = owner->getAttr(path.split('.').first.str()).toObject();
    owner->setAttr(path.str(), items[index + 1]);
  }
}

void copyTensors(Session &model, const std::set<std::string> &written, const torch::jit::Module &module) {
  const std::map<std::string, at::Tensor> targets = tensorsOfModule(module);
  runtime::Store &store = model.settledStore();
  const runtime::PlainDispatch plain;
  const auto copy = [&](const runtime::StateTensor &tensor, std::byte *data) {
    const at::Tensor value = runtime::tensorAt(data, tensor.view, c10::kCPU);
    // Forward never writes to a rounded copy, and an attribute of another shape has been assigned to.
    if (const auto target = targets.find(tensor.name); target != targets.end() && target->second.defined() &&
                                                       value.scalar_type() == tensor.originalType &&
                                                       value.sizes() == target->second.sizes())
      runtime::copyInto(target->second, value);
  };
  const auto isWritten = [&](const auto &named) { return written.contains(named.name); };
  for (const ir::Chunk &chunk : store.layout().chunks)
    if (llvm::any_of(chunk.members, isWritten))
      store.access(ir::Role::Parameter, chunk.name, /*writes=*/false, [&](std::byte *weights) {
        for (const ir::ChunkMember &member : chunk.members)
          copy(store.tensor(ir::Role::Parameter, member.name), weights + member.offset.count);
      });
  for (const frontend::ModelTensor &tensor : model.compiler.tensors())
    if (tensor.state.role == ir::Role::ModuleBuffer && isWritten(tensor.state))
      store.access(ir::Role::ModuleBuffer, tensor.state.name, /*writes=*/false,
                   [&](std::byte *data) { copy(tensor.state, data); });
}

} // namespace

bool writeBack(Session &model, const torch::jit::Module &module) {
  const std::set<std::string> written = model.takeWrittenNames();
  if (!written.empty())
    copyTensors(model, written, module);
  const std::string attributes = model.compiler.source().pickleAssignments();
  if (!attributes.empty())
    assignAttributes(module, attributes);
  return !written.empty() || !attributes.empty();
}

} // namespace memopt::engine
