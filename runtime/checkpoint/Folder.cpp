#include "runtime/checkpoint/Folder.h"

#include "runtime/checkpoint/Json.h"
#include "support/Failure.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/CRC.h>
#include <llvm/Support/Regex.h>

#include <filesystem>
#include <mutex>
#include <random>

namespace memopt::checkpoint {
namespace {

namespace fs = std::filesystem;

const char *const kManifestName = "checkpoint.json";
const char *const kLockName = ".mem-opt-lock";
const char *const kFormatName = "mem-opt checkpoint";
const char *const kUseACopy = "use a copy of the checkpoint, or start again in another folder";

std::string inside(const std::string &folder, const std::string &name) { return fs::path(folder) / name; }

uint32_t checksumOf(const Json &fields) { return llvm::crc32(llvm::arrayRefFromStringRef(fields.dump())); }

std::string print(const Manifest &manifest) {
  const auto listed = [](const ListedFile &file) {
    return Json{{"file", file.name}, {"checksum", file.checksum}};
  };
  Json fields{{"format", kFormatName},
              {"version", kFormatVersion},
              {"step", manifest.steps},
              {"batch", manifest.batches},
              {"optimizer", manifest.optimizer},
              {"model", listed(manifest.model)},
              {"training", listed(manifest.training)}};
  if (manifest.lossScale)
    fields["loss_scale"] = {{"scale", *manifest.lossScale}, {"good_steps", manifest.goodSteps}};
  const uint32_t checksum = checksumOf(fields);
  fields["checksum"] = checksum;
  return fields.dump(2) + "\n";
}

ListedFile parseListed(const Json &fields) {
  ListedFile file{fields.at("file").get<std::string>(),
                  static_cast<uint32_t>(countIn(fields.at("checksum"), UINT32_MAX))};
  if (!isCheckpointFile(file.name))
    throw Malformed("it names a file that is no part of a checkpoint");
  return file;
}

Manifest readManifest(const std::string &folder) {
  const File file(inside(folder, kManifestName), File::Access::Read);
  try {
    if (file.size() > kLargestManifest)
      throw Malformed("it is longer than 64 KiB");
    Json fields = parseJson(file.read(0, file.size()));
    if (fields["format"] != kFormatName)
      throw Failure(file.path() + " is not a checkpoint of mem-opt's", "choose another folder");
    if (countIn(fields.at("version")) > kFormatVersion)
      throw Failure("the checkpoint in " + folder + " is from a newer version of mem-opt", "upgrade mem-opt");
    const int64_t checksum = countIn(fields.at("checksum"));
    fields.erase("checksum");
    if (checksum != checksumOf(fields))
      throw Malformed("its checksum does not match");
    Manifest manifest{.steps = countIn(fields.at("step")),
                      .batches = countIn(fields.at("batch")),
                      .optimizer = fields.at("optimizer").get<std::string>(),
                      .model = parseListed(fields.at("model")),
                      .training = parseListed(fields.at("training")),
                      .version = countIn(fields.at("version"))};
    if (const auto scale = fields.find("loss_scale"); scale != fields.end()) {
      manifest.lossScale = scale->at("scale").get<double>();
      manifest.goodSteps = static_cast<int>(countIn(scale->at("good_steps"), INT32_MAX));
      if (*manifest.lossScale < 0)
        throw Malformed("the loss scale is negative");
    }
    return manifest;
  } catch (const Malformed &reason) {
    throw Failure(file.path() + " is damaged: " + reason.what(), kUseACopy);
  } catch (const Json::exception &) {
    throw Failure(file.path() + " is damaged: an entry is missing or of the wrong type", kUseACopy);
  }
}

} // namespace

bool isCheckpointFile(std::string_view name) {
  return llvm::Regex("^(model|training|checkpoint)-[0-9]+-[0-9a-f]+\\.(safetensors|tmp)$").match(name);
}

bool holdsCheckpoint(const std::string &folder) {
  std::error_code ignored;
  return !folder.empty() && fs::exists(inside(folder, kManifestName), ignored);
}

Checkpoint peekAtCheckpoint(const std::string &folder) {
  if (!holdsCheckpoint(folder))
    throw Failure("there is no checkpoint in " + folder, "name the folder that holds checkpoint.json");
  for (;;) {
    const Manifest manifest = readManifest(folder);
    try {
      return {manifest, std::make_unique<SafetensorsReader>(inside(folder, manifest.model.name)),
              std::make_unique<SafetensorsReader>(inside(folder, manifest.training.name))};
    } catch (const Failure &failure) {
      // A run that is still saving here may have replaced the files in the meantime.
      if (readManifest(folder).model.name == manifest.model.name)
        throw Failure(failure.cause(), kUseACopy);
    }
  }
}

Checkpoint openCheckpoint(const std::string &folder) {
  Checkpoint opened = peekAtCheckpoint(folder);
  const auto verify = [&](const SafetensorsReader &reader, const ListedFile &listed) {
    if (reader.checksum() != listed.checksum)
      throw Failure(inside(folder, listed.name) + " is damaged: its checksum does not match", kUseACopy);
  };
  verify(*opened.model, opened.manifest.model);
  verify(*opened.training, opened.manifest.training);
  return opened;
}

std::shared_ptr<Folder> Folder::reserve(const std::string &path) {
  std::error_code error;
  fs::create_directories(path, error);
  const fs::path identity = error ? fs::path() : fs::canonical(path, error);
  if (error)
    throw Failure("cannot make the folder " + path + ": " + error.message(), "choose another folder");

  // The lock belongs to the process, so the record of who has it must too.
  static std::mutex mutex;
  static std::map<fs::path, std::weak_ptr<Folder>> reserved;
  const std::scoped_lock guard(mutex);
  std::erase_if(reserved, [](const auto &entry) { return entry.second.expired(); });
  std::shared_ptr<Folder> folder = reserved[identity].lock();
  if (!folder)
    reserved[identity] = folder = std::make_shared<Folder>(identity);
  return folder;
}

Folder::Folder(const std::string &path) : path(path), lock(inside(path, kLockName), File::Access::Update) {
  if (!lock.tryLock())
    throw Failure("another process is saving checkpoints to " + path, "stop it, or choose another folder");
  removeLeftovers();
}

std::vector<std::string> Folder::currentFiles() const {
  if (!holdsCheckpoint(path))
    return {};
  const Manifest manifest = readManifest(path);
  return {manifest.model.name, manifest.training.name};
}

void Folder::removeLeftovers() {
  const std::vector<std::string> current = currentFiles();
  const std::string listed = lock.read(0, std::min(lock.size(), kLargestManifest));
  std::error_code ignored;
  for (llvm::StringRef name : llvm::split(listed, '\n'))
    if (isCheckpointFile(name) && !llvm::is_contained(current, name))
      fs::remove(inside(path, name.str()), ignored);
  lock.clear();
}

void Folder::refuseNewNonFinite(const std::set<std::string> &model,
                                const std::set<std::string> &training) const {
  if ((model.empty() && training.empty()) || !holdsCheckpoint(path))
    return;
  const Checkpoint old = peekAtCheckpoint(path);
  const auto refuse = [&](const std::set<std::string> &names, const SafetensorsReader &file) {
    for (const std::string &name : names)
      if (!file.tensors().contains(name) || file.isFinite(name))
        throw Failure(name + " is not finite, so the checkpoint of step " +
                          std::to_string(old.manifest.steps) + " in " + path + " is kept",
                      "go back to that checkpoint, or save to another folder");
  };
  refuse(model, *old.model);
  refuse(training, *old.training);
}

void Folder::replace(Manifest manifest, Write write) {
  std::random_device random;
  const std::string tag =
      std::to_string(manifest.steps) + "-" + llvm::utohexstr(random(), /*LowerCase=*/true);
  const std::string draft = "checkpoint-" + tag + ".tmp";
  manifest.model.name = "model-" + tag + ".safetensors";
  manifest.training.name = "training-" + tag + ".safetensors";
  std::vector<std::string> names = currentFiles();
  names.insert(names.end(), {manifest.model.name, manifest.training.name, draft});
  try {
    const std::string list = llvm::join(names, "\n") + "\n";
    lock.write(0, list.data(), std::ssize(list));
    lock.sync();
    std::tie(manifest.model.checksum, manifest.training.checksum) =
        write(inside(path, manifest.model.name), inside(path, manifest.training.name));
    const std::string text = print(manifest);
    File file(inside(path, draft), File::Access::Create), folder(path, File::Access::Read);
    file.write(0, text.data(), std::ssize(text));
    file.sync();
    // After a power cut, neither the rename nor the deletions may be found without what came before.
    folder.sync();
    std::error_code error;
    fs::rename(file.path(), inside(path, kManifestName), error);
    if (error)
      throw Failure("cannot write " + inside(path, kManifestName) + ": " + error.message());
    folder.sync();
  } catch (...) {
    removeLeftovers();
    throw;
  }
  removeLeftovers();
}

} // namespace memopt::checkpoint
