#include "engine/state/Checkpoint.h"

#include "engine/sharded/Consistency.h"
#include "engine/state/CheckpointSettings.h"
#include "engine/state/CheckpointTensors.h"
#include "frontend/files/TensorFile.h"
#include "runtime/Operators.h"
#include "runtime/Tensors.h"
#include "runtime/optimizer/UpdateRule.h"
#include "runtime/ranks/Ranks.h"
#include "runtime/state/StateValues.h"
#include "support/Failure.h"

#include <ATen/Context.h>
#include <nlohmann/json.hpp>

#include <set>

namespace memopt::engine {
namespace {

using checkpoint::Checkpoint;
using checkpoint::TensorType;
using frontend::ModelTensor;

const std::string kAttributes = "attributes", kAttachment = "attachment", kNamed = "named",
                  kQuantize = "quantize";
const char *const kSaving = "saving a checkpoint", *const kLoading = "loading a checkpoint";
const TensorType kStepType{"I64", {}};

void requireBetweenUpdates(Session &model, const std::string &verb) {
  if (!model.control->isFirstBatch())
    throw Failure("cannot " + verb + " a checkpoint in the middle of an accumulated step",
                  "finish the update first, or clear the gradients");
}

/// Each trained parameter's `trainedIndex`.
std::map<std::string, int32_t> trainedByName(const ir::ChunkLayout &layout) {
  std::map<std::string, int32_t> trained;
  for (const ir::Chunk &chunk : layout.wholeChunks())
    for (const ir::ChunkMember &member : chunk.members)
      if (member.trainedIndex >= 0)
        trained[member.name] = member.trainedIndex;
  return trained;
}

std::map<std::string, c10::Device> generatorsOf(const Session &model) {
  std::map<std::string, c10::Device> devices{{"generator.cpu", c10::kCPU}};
  if (model.pool.device().where().is_cuda())
    devices.emplace("generator.cuda", model.pool.device().where());
  return devices;
}

std::string onRank(const std::string &name, int rank) {
  return rank == 0 ? name : name + ".rank" + std::to_string(rank);
}

/// The entries of the training file that are plain bytes.
std::map<std::string, std::string> opaqueState(Session &model) {
  std::map<std::string, std::string> entries;
  if (std::string attributes = model.compiler.source().pickleAssignments(); !attributes.empty())
    entries[kAttributes] = std::move(attributes);
  for (const auto &[name, device] : generatorsOf(model)) {
    const at::Tensor state = runtime::randomState(device);
    std::vector<std::string> states{{static_cast<const char *>(state.const_data_ptr()), state.nbytes()}};
    if (Ranks *ranks = model.options.ranks.get())
      states = ranks->exchange(kSaving, states.front());
    for (int rank = 0; rank < std::ssize(states); ++rank)
      entries[onRank(name, rank)] = states[rank];
  }
  return entries;
}

using Texts = std::map<std::string, std::string>;
using ByteEntries = std::map<std::string, std::string_view>;

/// Empty if the file lacks the entry.
std::string bytesIn(const checkpoint::SafetensorsReader &file, const std::string &name) {
  const auto found = file.tensors().find(name);
  if (found == file.tensors().end())
    return {};
  std::string bytes(found->second.size, '\0');
  file.read(name, 0, bytes.data(), found->second.size);
  return bytes;
}

/// The frozen weights that the checkpoint names instead of holding them. Rank 0 decides.
FileWeights::Checksums weightsToName(Session &model) {
  const FileWeights::Checksums own = model.fileWeights.findUnchanged();
  if (Ranks *ranks = model.options.ranks.get())
    return nlohmann::json::parse(ranks->exchange(kSaving, nlohmann::json(own).dump()).front());
  return own;
}

std::vector<ModelTensor> tensorsApartFrom(const Session &model, const FileWeights::Checksums &named) {
  std::vector<ModelTensor> tensors = model.compiler.tensors();
  std::erase_if(tensors, [&](const ModelTensor &tensor) { return named.contains(tensor.state.name); });
  return tensors;
}

/// Returns the files' checksums. Sets `reachedTensors` once this rank takes part in gathering the tensors.
std::pair<uint32_t, uint32_t> writeFiles(Session &model, const ByteEntries &opaque, const Texts &metadata,
                                         const FileWeights::Checksums &named,
                                         const checkpoint::Folder &folder, const std::string &modelPath,
                                         const std::string &trainingPath, bool &reachedTensors) {
  runtime::Store &store = model.settledStore();
  const std::vector<ModelTensor> tensors = tensorsApartFrom(model, named);
  const SlotSuffixes suffixes = slotSuffixes(model.options.optimizer, model.control->usesMomentum());
  const std::map<std::string, int32_t> trained = trainedByName(store.layout());

  std::map<std::string, TensorType> modelTypes, trainingTypes;
  nlohmann::json tied = nlohmann::json::array();
  for (const ModelTensor &tensor : tensors) {
    for (const std::string &name : tensor.names)
      modelTypes[name] = storedTypeOf(tensor.state);
    if (tensor.names.size() > 1)
      tied.push_back(tensor.names);
  }
  for (const auto &[name, index] : trained) {
    trainingTypes[name + kStepSuffix] = kStepType;
    trainingTypes.merge(trainingTypesOf(store.tensor(ir::Role::Parameter, name), suffixes));
  }
  for (const auto &[name, bytes] : opaque)
    trainingTypes[name] = {"U8", {std::ssize(bytes)}};

  Texts ofModel{{"format", "pt"}, {"tied", tied.dump()}};
  if (!named.empty())
    ofModel[kNamed] = nlohmann::json(named).dump();
  if (model.options.quantize != Quantization::None)
    ofModel[kQuantize] = compiler::nameOf(model.options.quantize);
  checkpoint::SafetensorsWriter modelFile(modelPath, modelTypes, ofModel);
  checkpoint::SafetensorsWriter trainingFile(trainingPath, trainingTypes, metadata);
  const std::vector<int64_t> steps = model.control->history().steps;
  for (const auto &[name, index] : trained)
    trainingFile.append(name + kStepSuffix, &steps[index], sizeof(int64_t));
  for (const auto &[name, bytes] : opaque)
    trainingFile.append(name, bytes.data(), std::ssize(bytes));
  const runtime::PlainDispatch plain;
  reachedTensors = true;
  writeTensors(store, tensors, suffixes, modelFile, trainingFile);
  folder.refuseNewNonFinite(modelFile.nonFinite(), trainingFile.nonFinite());
  return {modelFile.finish(), trainingFile.finish()};
}

/// Checks a checkpoint against a model, and only then changes the model.
class Loader {
public:
  Loader(Session &model, const std::string &folder)
      : model(model), options(model.options), folder(folder), from(checkpoint::openCheckpoint(folder)) {}

  void check() {
    checkQuantization();
    checkNamedWeights();
    keepScalesThatItLacks();
    checkWeights();
    model.requireHostRoomFor(namesOf(tensorsApartFrom(model, named)));
    settings = settingsIn(from, folder);
    suffixes = findSuffixes();
    history = checkOptimizer();
    generators = checkGenerators();
    attributes = bytesIn(*from.training, kAttributes);
  }

  void load(Restore restore) {
    if (!suffixes.empty())
      model.reserveMomentum();
    if (!attributes.empty()) {
      model.compiler.source().restoreAssignments(attributes); // The last step that can refuse.
      model.engine().attributesChanged();
    }
    runtime::Store &store = model.settledStore();
    const runtime::PlainDispatch plain;
    for (const runtime::StateTensor *tensor : changedSinceLoading)
      model.fileWeights.reload(*tensor);
    readTensors(store, tensorsApartFrom(model, named), suffixes, from);
    model.empty.clear();
    std::vector<ModelTensor> unfrozen = model.compiler.tensors();
    std::erase_if(unfrozen, [&](const ModelTensor &tensor) {
      return !tensor.state.format || !named.contains(tensor.state.name);
    });
    for (const ModelTensor &tensor : unfrozen) // This rounds its master to the value that was named.
      store.write(tensor.state.role, tensor.state.name,
                  store.read(tensor.state.role, tensor.state.name, std::nullopt));
    writeSlots(store, unfrozen, slotSuffixes(options.optimizer, /*momentum=*/true), {});
    model.control->restore(history);
    for (const auto &[device, state] : generators)
      runtime::setRandomState(device, state);
    if (restore == Restore::State || history.steps.empty())
      return;
    if (settings.parameters.empty())
      options.notice("the checkpoint in " + folder + " holds no settings, so the model keeps its own");
    else
      applySettings(model, settings);
  }

private:
  [[noreturn]] void refuse(const std::string &reason) const {
    throw Failure("the checkpoint in " + folder + " is of another model: " + reason,
                  "give the model that it was saved from");
  }

  /// Whether the file has the tensor. One of another type or shape is refused.
  bool has(const checkpoint::SafetensorsReader &file, const std::string &name, const TensorType &type) const {
    const auto found = file.tensors().find(name);
    if (found != file.tensors().end() && found->second.type != type)
      refuse("its " + name + " is " + toString(found->second.type) + ", not " + toString(type));
    return found != file.tensors().end();
  }

  /// A 16-bit weight's slots are in fp32 if they were saved under mixed precision, and else in its own
  /// type.
  bool hasSlots(const runtime::StateTensor &tensor) const {
    const TensorType wide = frontend::storedType(c10::kFloat, shapeOf(tensor));
    has(*from.training, tensor.name + kMasterSuffix, wide);
    const auto isStored = [&](const std::string &suffix) {
      const auto found = from.training->tensors().find(tensor.name + suffix);
      return (found != from.training->tensors().end() && found->second.type == wide) ||
             has(*from.training, tensor.name + suffix, storedTypeOf(tensor));
    };
    return llvm::count_if(suffixes, isStored) == std::ssize(suffixes);
  }

  /// SGD's momentum may be set only after loading.
  SlotSuffixes findSuffixes() const {
    const std::string first = slotSuffixes(options.optimizer, /*momentum=*/true).front();
    const auto isSlot = [&](const auto &entry) { return entry.first.ends_with(first); };
    return slotSuffixes(options.optimizer, model.control->usesMomentum() ||
                                               std::ranges::any_of(from.training->tensors(), isSlot));
  }

  void checkQuantization() const {
    const auto found = from.model->metadata().find(kQuantize);
    const std::string saved = found == from.model->metadata().end() ? "none" : found->second.substr(0, 20);
    if (saved != compiler::nameOf(options.quantize))
      throw Failure("the checkpoint in " + folder +
                        " is of a model whose frozen weights are stored in another way",
                    saved == "none" ? "leave out --quantize" : "use --quantize " + saved);
  }

  void checkNamedWeights() {
    if (const auto found = from.model->metadata().find(kNamed); found != from.model->metadata().end()) {
      try {
        nlohmann::json::parse(found->second).get_to(named);
      } catch (const nlohmann::json::exception &) {
        throw Failure("the checkpoint in " + folder +
                      " is damaged: its list of frozen weights cannot be read");
      }
    }
    model.settledStore();
    FileWeights::Checksums read;
    for (const ModelTensor &tensor : model.compiler.tensors()) {
      const auto found = named.find(tensor.state.name);
      if (found == named.end())
        continue;
      const FileWeights::Match match = model.fileWeights.find(tensor.state, found->second, read);
      if (match == FileWeights::Match::None)
        throw Failure("the checkpoint in " + folder + " was trained with another " + tensor.state.name +
                          ", which is frozen, so that the checkpoint does not hold it",
                      "load the model from the same files and in the same type as then");
      if (match == FileWeights::Match::File)
        changedSinceLoading.push_back(&tensor.state);
    }
  }

  /// Before version 3, the scales of a model that bitsandbytes had quantized were not among its tensors.
  void keepScalesThatItLacks() {
    if (from.manifest.version >= 3)
      return;
    for (const ModelTensor &tensor : model.compiler.tensors()) {
      const std::string &name = tensor.state.name;
      if ((name.find(".quant_state.") != std::string::npos || name.ends_with(".SCB")) &&
          !from.model->tensors().contains(name))
        named[name];
    }
  }

  void checkWeights() const {
    std::set<std::string> known;
    for (const ModelTensor &tensor : model.compiler.tensors()) {
      known.insert(tensor.names.begin(), tensor.names.end());
      if (!named.contains(tensor.state.name) &&
          !has(*from.model, tensor.state.name, storedTypeOf(tensor.state)))
        refuse("it has no " + tensor.state.name);
    }
    for (const auto &[name, checksum] : named)
      if (!known.contains(name))
        refuse("it has " + name.substr(0, 200) + ", which this model lacks");
    for (const auto &[name, tensor] : from.model->tensors())
      if (!known.contains(name))
        refuse("it has " + name.substr(0, 200) + ", which this model lacks");
  }

  runtime::UpdateHistory checkOptimizer() const {
    const checkpoint::Manifest &manifest = from.manifest;
    const runtime::Store &store = model.settledStore();
    runtime::UpdateHistory history{manifest.steps, manifest.batches,
                                   std::vector<int64_t>(store.layout().trainedCount), manifest.lossScale,
                                   manifest.goodSteps};
    std::string fresh;
    for (const auto &[name, index] : trainedByName(store.layout())) {
      if (!has(*from.training, name + kStepSuffix, kStepType)) {
        fresh = name;
      } else if (slotSuffixes(optimizerNamed(manifest.optimizer), true) !=
                 slotSuffixes(options.optimizer, true)) {
        throw Failure("the checkpoint in " + folder + " holds the state of " +
                          manifest.optimizer.substr(0, 20) + ", not of " + updateRule(options.optimizer).name,
                      "resume with the optimizer that it was saved with");
      } else {
        from.training->read(name + kStepSuffix, 0, &history.steps[index], sizeof(int64_t));
      }
      if (history.steps[index] < 0)
        throw Failure("the checkpoint in " + folder + " is damaged: the step count of " + name + " is wrong");
      if (!hasSlots(store.tensor(ir::Role::Parameter, name)))
        fresh = name;
    }
    if (!fresh.empty())
      options.notice("the checkpoint has no optimizer state for some parameters, such as " + fresh +
                     "; theirs starts from zero");
    return history;
  }

  std::vector<std::pair<c10::Device, at::Tensor>> checkGenerators() const {
    std::vector<std::pair<c10::Device, at::Tensor>> states;
    for (const auto &[generator, device] : generatorsOf(model)) {
      const std::string name = onRank(generator, options.ranks ? options.ranks->rank() : 0);
      if (!from.training->tensors().contains(name))
        continue;
      states.emplace_back(device, frontend::readTensor(*from.training, name));
      try {
        at::globalContext().defaultGenerator(device).clone().set_state(states.back().second);
      } catch (const c10::Error &) {
        states.pop_back();
        options.notice("this PyTorch cannot use the checkpoint's " + name +
                       ", so random numbers will differ");
      }
    }
    if (from.training->tensors().contains("generator.cuda") != model.pool.device().where().is_cuda())
      options.notice("the checkpoint is from another kind of device, so random numbers, as for dropout, "
                     "will differ from those of an uninterrupted run");
    return states;
  }

  Session &model;
  const Options &options;
  std::string folder;
  Checkpoint from;
  FileWeights::Checksums named;
  std::vector<const runtime::StateTensor *> changedSinceLoading;
  CheckpointSettings settings;
  SlotSuffixes suffixes;
  runtime::UpdateHistory history;
  std::vector<std::pair<c10::Device, at::Tensor>> generators;
  std::string attributes;
};

} // namespace

void saveCheckpoint(Session &model, const std::string &folder, const std::string &extra,
                    std::string_view attachment) {
  requireBetweenUpdates(model, "save");
  model.requireValues("save a checkpoint");
  const runtime::UpdateHistory history = model.control->history();
  runtime::Store &store = model.settledStore();
  const Texts ofModel = opaqueState(model), metadata = settingsAsMetadata(model, extra);
  ByteEntries opaque(ofModel.begin(), ofModel.end());
  if (!attachment.empty())
    opaque[kAttachment] = attachment;
  const FileWeights::Checksums named = weightsToName(model);
  for (const ModelTensor &tensor : model.compiler.tensors()) {
    if (const runtime::StateTensor &kept = store.tensor(tensor.state.role, tensor.state.name);
        runtime::hasLostItsDigits(kept)) {
      model.options.notice(
          kept.origin->file->path() +
          " has changed, so the checkpoint has its frozen weights as mixed precision rounded them");
      break;
    }
  }
  const checkpoint::Manifest manifest{history.updates, history.batches,
                                      updateRule(model.options.optimizer).name, history.lossScale,
                                      history.goodSteps};
  // Rank 0 writes what all ranks gather, and goes through with the gathering even if it cannot write.
  together(store.ranks(), kSaving, [&] {
    bool reachedTensors = false;
    std::exception_ptr failure;
    try {
      if (store.layout().rank == 0) {
        const std::shared_ptr<checkpoint::Folder> reserved = checkpoint::Folder::reserve(folder);
        reserved->replace(manifest, [&](const std::string &modelPath, const std::string &trainingPath) {
          return writeFiles(model, opaque, metadata, named, *reserved, modelPath, trainingPath,
                            reachedTensors);
        });
      }
    } catch (const std::exception &) {
      failure = std::current_exception();
    }
    if (store.ranks() && !reachedTensors)
      lendTensors(store, tensorsApartFrom(model, named));
    if (failure)
      std::rethrow_exception(failure);
  });
}

void loadCheckpoint(Session &model, const std::string &folder, Restore restore) {
  requireBetweenUpdates(model, "load");
  std::optional<Loader> loader;
  together(model.store.ranks(), kLoading, [&] { loader.emplace(model, folder).check(); });
  together(model.store.ranks(), kLoading, [&] { loader->load(restore); });
}

std::string attachmentIn(const std::string &folder) {
  if (!checkpoint::peekAtCheckpoint(folder).training->tensors().contains(kAttachment))
    return {};
  return bytesIn(*checkpoint::openCheckpoint(folder).training, kAttachment);
}

} // namespace memopt::engine
