#include "engine/state/CheckpointTensors.h"

#include "frontend/files/TensorFile.h"
#include "frontend/files/WeightFiles.h"
#include "ir/Editing.h"
#include "runtime/Operators.h"
#include "runtime/Tensors.h"
#include "runtime/optimizer/Kernels.h"
#include "runtime/optimizer/UpdateRule.h"
#include "runtime/state/StateValues.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/view_as_complex.h>

#include <cstring>

namespace memopt::engine {
namespace {

using ir::Role;
using runtime::StateTensor;
using Run = runtime::StateRun;

constexpr int64_t kBlock = Run::kLongest;

int64_t bytesOf(int64_t elements, c10::ScalarType type) {
  return elements * static_cast<int64_t>(c10::elementSize(type));
}

c10::ScalarType slotTypeOf(const StateTensor &tensor) {
  return runtime::hasMaster(tensor.format) ? c10::kFloat : tensor.originalType;
}

/// The model's file has such a weight in its own 16-bit type, so the master needs an entry of its own.
bool storesMaster(const StateTensor &tensor) { return slotTypeOf(tensor) != tensor.originalType; }

using Visit = llvm::function_ref<void(const Run &)>;

void visitUntrained(const StateTensor &tensor, std::byte *data, Visit visit) {
  const int64_t count = ir::elementCount(tensor.view);
  for (int64_t done = 0; done < count; done += kBlock)
    visit({tensor, done, std::min(kBlock, count - done), data + done * ir::elementSize(tensor.view.dtype)});
}

/// A tensor that shares memory may have gaps or repeat elements, so it is visited through a copy.
void visitShared(StateTensor tensor, bool writes, std::byte *data, Visit visit) {
  const at::Tensor view = runtime::tensorAt(data, tensor.view, c10::kCPU);
  const at::Tensor copy = view.clone(c10::MemoryFormat::Contiguous);
  tensor.view = runtime::viewOf(copy);
  visitUntrained(tensor, static_cast<std::byte *>(copy.mutable_data_ptr()), visit);
  if (writes)
    runtime::copyInto(view, copy);
}

/// Visits each tensor's runs in order. After a failure it still accesses the rest, since other ranks wait.
void forEachRun(runtime::Store &store, const std::vector<frontend::ModelTensor> &tensors, bool writes,
                Visit visitor) {
  std::exception_ptr failure;
  const auto visit = [&](const Run &run) {
    try {
      if (!failure)
        visitor(run);
    } catch (const std::exception &) {
      failure = std::current_exception();
    }
  };
  const std::set<std::string> names = namesOf(tensors);
  const auto isWanted = [&](const ir::ChunkMember &member) { return names.contains(member.name); };
  for (const ir::Chunk &chunk : store.layout().wholeChunks()) {
    if (llvm::none_of(chunk.members, isWanted))
      continue;
    store.access(Role::Parameter, chunk.name, writes, [&](std::byte *weights) {
      for (const ir::ChunkMember &member : llvm::make_filter_range(chunk.members, isWanted)) {
        const StateTensor &tensor = store.tensor(Role::Parameter, member.name);
        if (!tensor.format && tensor.sharesMemory())
          visitShared(tensor, writes, weights + member.offset.count, visit);
        else if (!tensor.format)
          visitUntrained(tensor, weights + member.offset.count, visit);
      }
      runtime::forEachTrainedRun(store, chunk, weights, writes, visit, isWanted);
    });
  }
  for (const frontend::ModelTensor &tensor : tensors)
    if (const std::string &name = tensor.state.name; tensor.state.role == Role::ModuleBuffer)
      store.access(Role::ModuleBuffer, name, writes, [&](std::byte *data) {
        visitUntrained(store.tensor(Role::ModuleBuffer, name), data, visit);
      });
  if (failure)
    std::rethrow_exception(failure);
}

std::vector<frontend::ModelTensor> trainedAmong(std::vector<frontend::ModelTensor> tensors) {
  std::erase_if(tensors, [](const frontend::ModelTensor &tensor) { return !tensor.state.format; });
  return tensors;
}

at::Tensor blankInStoreOrder(const StateTensor &tensor, c10::ScalarType type) {
  return at::empty_strided(shapeOf(tensor), {tensor.view.strides.data(), tensor.view.strides.size()}, type);
}

std::byte *addressOf(const Run &run, const at::Tensor &whole) {
  return static_cast<std::byte *>(whole.mutable_data_ptr()) + bytesOf(run.first, whole.scalar_type());
}

/// Takes runs in the store's order. A tensor whose order is not the file's is held until it is complete.
class RunWriter {
public:
  explicit RunWriter(checkpoint::SafetensorsWriter &file) : file(file) {}

  void write(llvm::ArrayRef<std::string> names, const Run &run, const void *values, c10::ScalarType type) {
    if (ir::isRowMajor(run.tensor.view))
      return append(names, values, bytesOf(run.count, type));
    if (run.first == 0)
      held[names.front()] = blankInStoreOrder(run.tensor, type);
    std::memcpy(addressOf(run, held.at(names.front())), values, bytesOf(run.count, type));
    if (run.endsTensor()) {
      const at::Tensor whole = held.extract(names.front()).mapped().contiguous();
      append(names, whole.const_data_ptr(), bytesOf(whole.numel(), type));
    }
  }

private:
  void append(llvm::ArrayRef<std::string> names, const void *values, int64_t size) {
    for (const std::string &name : names)
      file.append(name, values, size);
  }

  checkpoint::SafetensorsWriter &file;
  std::map<std::string, at::Tensor> held;
};

/// The reverse of `RunWriter`. It also converts a tensor that the file has in another type.
class RunReader {
public:
  explicit RunReader(const checkpoint::SafetensorsReader &file) : file(file) {}

  void read(const std::string &name, const Run &run, void *values, c10::ScalarType type) {
    const bool sameType = file.tensors().at(name).type == frontend::storedType(type, shapeOf(run.tensor));
    if (sameType && ir::isRowMajor(run.tensor.view))
      return file.read(name, bytesOf(run.first, type), values, bytesOf(run.count, type));
    if (run.first == 0)
      held[name] = readWhole(name, run, type);
    std::memcpy(values, addressOf(run, held.at(name)), bytesOf(run.count, type));
    if (run.endsTensor())
      held.erase(name);
  }

  /// In the store's order.
  at::Tensor readWhole(const std::string &name, const Run &run, c10::ScalarType type) const {
    const at::Tensor stored = frontend::readTensor(file, name);
    return blankInStoreOrder(run.tensor, type)
        .copy_(type == c10::kComplexDouble ? at::view_as_complex(stored) : stored);
  }

private:
  const checkpoint::SafetensorsReader &file;
  std::map<std::string, at::Tensor> held;
};

WeightFormat roundingOf(const Run &run) {
  return run.tensor.view.dtype == ir::DType::BF16 ? WeightFormat::SplitBF16 : WeightFormat::MasterF16;
}

/// Reads the sources of rounded weights, run by run.
class Sources {
public:
  void read(const Run &run, float *values) {
    if (runtime::hasLostItsDigits(run.tensor))
      return optimizer::widen(roundingOf(run), run.count, run.weight, nullptr, values);
    if (run.first == 0)
      dense = runtime::denseSource(run.tensor);
    std::copy_n(dense.const_data_ptr<float>() + run.first, run.count, values);
    if (run.endsTensor()) {
      dense.reset();
      run.tensor.releaseSource(run.tensor.source);
    }
  }

private:
  at::Tensor dense;
};

/// Where forward has written to a rounded weight, the working copy overrules the source's `values`.
void applyWrites(const Run &run, float *values) {
  std::vector<uint16_t> untouched(run.count);
  optimizer::narrow(roundingOf(run), run.count, values, untouched.data(), nullptr);
  if (std::memcmp(untouched.data(), run.weight, run.count * sizeof(uint16_t)) == 0)
    return;
  const auto *working = reinterpret_cast<const uint16_t *>(run.weight);
  for (int64_t index = 0; index < run.count; ++index)
    if (working[index] != untouched[index])
      values[index] = run.tensor.view.dtype == ir::DType::BF16
                          ? static_cast<float>(c10::BFloat16(working[index], c10::BFloat16::from_bits()))
                          : static_cast<float>(c10::Half(working[index], c10::Half::from_bits()));
}

} // namespace

SlotSuffixes slotSuffixes(Optimizer optimizer, bool momentum) {
  const UpdateRule &rule = updateRule(optimizer);
  SlotSuffixes suffixes;
  for (const char *slot : llvm::ArrayRef(rule.slots, rule.slotCount(momentum)))
    suffixes.push_back(std::string(".") + slot);
  return suffixes;
}

checkpoint::TensorType storedTypeOf(const StateTensor &tensor) {
  return frontend::storedType(tensor.originalType, shapeOf(tensor));
}

std::map<std::string, checkpoint::TensorType> trainingTypesOf(const StateTensor &tensor,
                                                              const SlotSuffixes &suffixes) {
  const checkpoint::TensorType type = frontend::storedType(slotTypeOf(tensor), shapeOf(tensor));
  std::map<std::string, checkpoint::TensorType> types;
  for (const std::string &suffix : suffixes)
    types[tensor.name + suffix] = type;
  if (storesMaster(tensor))
    types[tensor.name + kMasterSuffix] = type;
  return types;
}

void writeTensors(runtime::Store &store, const std::vector<frontend::ModelTensor> &tensors,
                  const SlotSuffixes &suffixes, checkpoint::SafetensorsWriter &model,
                  checkpoint::SafetensorsWriter &training) {
  std::map<std::string, std::vector<std::string>> names;
  for (const frontend::ModelTensor &tensor : tensors)
    names[tensor.state.name] = tensor.names;
  RunWriter weights(model), slots(training);
  Sources sources;
  std::vector<float> wide(kBlock);
  forEachRun(store, tensors, /*writes=*/false, [&](const Run &run) {
    if (run.master) {
      optimizer::widen(*run.tensor.format, run.count, run.weight, run.master, wide.data());
    } else if (isRoundedAndFrozen(run.tensor)) {
      sources.read(run, wide.data());
      applyWrites(run, wide.data());
    }
    weights.write(names.at(run.tensor.name), run,
                  isRounded(run.tensor) ? static_cast<void *>(wide.data()) : run.weight,
                  run.tensor.originalType);
    if (storesMaster(run.tensor))
      slots.write({run.tensor.name + kMasterSuffix}, run, wide.data(), c10::kFloat);
    for (size_t slot = 0; run.tensor.format && slot < suffixes.size(); ++slot)
      slots.write({run.tensor.name + suffixes[slot]}, run, run.slots[slot], slotTypeOf(run.tensor));
  });
}

std::set<std::string> namesOf(const std::vector<frontend::ModelTensor> &tensors) {
  std::set<std::string> names;
  for (const frontend::ModelTensor &tensor : tensors)
    names.insert(tensor.state.name);
  return names;
}

void lendTensors(runtime::Store &store, const std::vector<frontend::ModelTensor> &tensors) {
  forEachRun(store, tensors, /*writes=*/false, [](const Run &) {});
}

NamedTensors readSlots(runtime::Store &store, const std::vector<frontend::ModelTensor> &tensors,
                       const SlotSuffixes &suffixes, llvm::function_ref<void(const at::Tensor &)> onCopy) {
  const runtime::PlainDispatch plain;
  NamedTensors slots;
  std::map<std::string, at::Tensor> byName;
  forEachRun(store, trainedAmong(tensors), /*writes=*/false, [&](const Run &run) {
    for (size_t slot = 0; slot < suffixes.size(); ++slot) {
      const std::string name = run.tensor.name + suffixes[slot];
      if (run.first == 0)
        slots.emplace_back(name, byName[name] = blankInStoreOrder(run.tensor, slotTypeOf(run.tensor)));
      std::memcpy(addressOf(run, byName.at(name)), run.slots[slot],
                  bytesOf(run.count, slotTypeOf(run.tensor)));
      if (run.endsTensor())
        onCopy(byName.at(name));
    }
  });
  return slots;
}

void writeSlots(runtime::Store &store, const std::vector<frontend::ModelTensor> &tensors,
                const SlotSuffixes &suffixes, const NamedTensors &slots) {
  const runtime::PlainDispatch plain;
  const std::map<std::string, at::Tensor> given(slots.begin(), slots.end());
  std::map<std::string, at::Tensor> held;
  forEachRun(store, trainedAmong(tensors), /*writes=*/true, [&](const Run &run) {
    for (size_t slot = 0; slot < run.slots.size(); ++slot) {
      const std::string name = run.tensor.name + suffixes[slot];
      if (run.first == 0) {
        const at::Tensor blank = blankInStoreOrder(run.tensor, slotTypeOf(run.tensor));
        held[name] = given.contains(name) ? blank.copy_(given.at(name)) : blank.zero_();
        if (given.contains(name))
          frontend::releaseWeightPages(given.at(name));
      }
      std::memcpy(run.slots[slot], addressOf(run, held.at(name)), bytesOf(run.count, slotTypeOf(run.tensor)));
      if (run.endsTensor())
        held.erase(name);
    }
  });
}

void readTensors(runtime::Store &store, const std::vector<frontend::ModelTensor> &tensors,
                 const SlotSuffixes &suffixes, const checkpoint::Checkpoint &from) {
  RunReader weights(*from.model), slots(*from.training);
  Sources sources;
  std::vector<float> wide(kBlock), old(kBlock);
  bool sourceDiffers = false;
  forEachRun(store, tensors, /*writes=*/true, [&](const Run &run) {
    const std::string &name = run.tensor.name;
    const bool narrowed = run.master || isRounded(run.tensor);
    if (storesMaster(run.tensor) && from.training->tensors().contains(name + kMasterSuffix))
      slots.read(name + kMasterSuffix, run, wide.data(), c10::kFloat);
    else if (narrowed)
      weights.read(name, run, wide.data(), c10::kFloat);
    else
      weights.read(name, run, run.weight, run.tensor.originalType);
    if (narrowed)
      optimizer::narrow(roundingOf(run), run.count, wide.data(), run.weight, run.master);
    if (isRoundedAndFrozen(run.tensor)) {
      // A source is usually mapped from the model's file and costs no memory, so it stays if it can.
      sources.read(run, old.data());
      sourceDiffers |= std::memcmp(old.data(), wide.data(), bytesOf(run.count, c10::kFloat)) != 0;
      if (run.endsTensor() && std::exchange(sourceDiffers, false))
        const_cast<StateTensor &>(run.tensor).source = weights.readWhole(name, run, c10::kFloat);
    }
    for (size_t slot = 0; slot < run.slots.size(); ++slot) {
      if (slot < suffixes.size() && from.training->tensors().contains(name + suffixes[slot]))
        slots.read(name + suffixes[slot], run, run.slots[slot], slotTypeOf(run.tensor));
      else
        std::memset(run.slots[slot], 0, bytesOf(run.count, slotTypeOf(run.tensor)));
    }
  });
}

} // namespace memopt::engine
