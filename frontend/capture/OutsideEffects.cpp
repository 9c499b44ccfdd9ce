#include "frontend/capture/OutsideEffects.h"

#include "runtime/Operators.h"
#include "support/Failure.h"

#include <ATen/Context.h>
#include <llvm/ADT/STLExtras.h>

#include <atomic>
#include <cstring>
#include <random>

namespace memopt::frontend {
namespace {

/// Never the same twice, since another thread may draw from the generator meanwhile.
uint64_t unlikelySeed() {
  static std::atomic<uint64_t> next = uint64_t{std::random_device{}()} << 16;
  return ++next;
}

} // namespace

OutsideEffects::OutsideEffects(c10::Device device, bool watchesGenerator)
    : device(device), generator(at::globalContext().defaultGenerator(device)), seed(unlikelySeed()) {
  if (!watchesGenerator)
    return;
  generatorState = runtime::randomState(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

OutsideEffects::~OutsideEffects() {
  if (generatorState.defined())
    runtime::setRandomState(device, generatorState);
  for (const auto &[key, write] : written)
    undo(write);
  for (const auto &[weak, storage] : replaced)
    if (const auto tensor = weak.lock())
      tensor->set_storage_keep_dtype(storage);
}

void OutsideEffects::checkGenerator() {
  if (!generatorState.defined())
    return;
  const std::scoped_lock lock(generator.mutex());
  if (generator.current_seed() != seed)
    throw NotPlannable("the model seeds or rewinds the random generator",
                       "seed it outside the model, and leave recomputation to mem-opt");
  seed = unlikelySeed();
  generator.set_current_seed(seed);
}

void OutsideEffects::noteWrite(const c10::Storage &storage) {
  if (storage.nbytes() > 0 && !written.contains(storage.unsafeGetStorageImpl()))
    written.emplace(
        storage.unsafeGetStorageImpl(),
        Written{storage.getWeakStorageImpl(), {static_cast<const char *>(storage.data()), storage.nbytes()}});
}

void OutsideEffects::replaceStorage(const at::Tensor &tensor, const c10::Storage &storage) {
  // Any earlier write is undone now, since the old storage would otherwise seem to outlive the step.
  if (const auto write = written.extract(tensor.storage().unsafeGetStorageImpl()))
    undo(write.mapped());
  replaced.emplace_back(tensor.getIntrusivePtr(), tensor.storage());
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
}

void OutsideEffects::undo(const Written &write) {
  if (const auto storage = write.storage.lock(); storage && storage->nbytes() >= write.contents.size())
    std::memcpy(storage->mutable_data(), write.contents.data(), write.contents.size());
}

void OutsideEffects::checkWrites() const {
  if (llvm::any_of(written, [](const auto &entry) { return !entry.second.storage.expired(); }) ||
      llvm::any_of(replaced, [](const auto &entry) { return !entry.first.expired(); }))
    throw NotPlannable("the model writes to a tensor that is not among its parameters and buffers",
                       "register it as a buffer, or clone it");
}

} // namespace memopt::frontend
