/// \file
/// A folder that holds one checkpoint: two safetensors files, and `checkpoint.json`, which names them.
///
/// A save writes files with new names, and then replaces `checkpoint.json` in one rename. Before that it
/// lists the old and the new files in the lock file. Only listed files are ever deleted, so a later save can
/// finish the cleaning that a killed one left undone. Everything here throws `Failure`.
#pragma once

#include "runtime/checkpoint/Safetensors.h"

#include <llvm/ADT/STLFunctionalExtras.h>

#include <memory>
#include <optional>

namespace memopt::checkpoint {

/// Version 2 adds the run's settings to the training file's metadata. Version 3 may name frozen weights by
/// their checksums.
inline constexpr int kFormatVersion = 3;
inline constexpr int64_t kLargestManifest = 64 << 10;

struct ListedFile {
  std::string name;
  uint32_t checksum = 0;
};

/// The contents of `checkpoint.json`.
struct Manifest {
  int64_t steps = 0, batches = 0;
  std::string optimizer; ///< Its `UpdateRule`'s name.
  std::optional<double> lossScale;
  int goodSteps = 0; ///< Since the loss scale last changed.
  ListedFile model, training;
  int64_t version = kFormatVersion;
};

/// Whether a later save may delete a file of this name.
bool isCheckpointFile(std::string_view name);

bool holdsCheckpoint(const std::string &folder);

/// Open files, which a save to the same folder does not disturb.
struct Checkpoint {
  Manifest manifest;
  std::unique_ptr<SafetensorsReader> model, training;
};

/// Checks the manifest, but not the tensors.
Checkpoint peekAtCheckpoint(const std::string &folder);

/// Reads every byte once, to check it.
Checkpoint openCheckpoint(const std::string &folder);

/// The sole right to save to a folder.
class Folder {
public:
  /// Creates the folder. Callers in one process share the result; another process is refused.
  static std::shared_ptr<Folder> reserve(const std::string &path);

  explicit Folder(const std::string &path);

  /// `write` creates the two files at the given paths, and returns their checksums.
  using Write = llvm::function_ref<std::pair<uint32_t, uint32_t>(const std::string &model,
                                                                 const std::string &training)>;

  /// Fills in the files of `manifest`. A failure leaves the old checkpoint and nothing else.
  void replace(Manifest manifest, Write write);

  /// To be called from `write`, with the tensors of the new files that hold NaN or infinity. Refuses those
  /// for which the old checkpoint has neither. So a mask of -inf can be saved again, but a diverged run
  /// cannot.
  void refuseNewNonFinite(const std::set<std::string> &model, const std::set<std::string> &training) const;

private:
  std::vector<std::string> currentFiles() const;
  void removeLeftovers();

  std::string path;
  File lock;
};

} // namespace memopt::checkpoint
