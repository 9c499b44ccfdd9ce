/// \file
/// Frozen weights that are still as they were loaded from files. A checkpoint names them by their checksums,
/// and a new layout of the store reads them again. If the model is sharded, all ranks must make the same
/// calls.
#pragma once

#include "runtime/state/Store.h"

namespace memopt::engine {

class FileWeights {
public:
  /// By the tensors' first names.
  using Checksums = std::map<std::string, std::string>;

  explicit FileWeights(runtime::Store &store) : store(store) {}

  /// Those whose files are also still where they were. The store must be settled, for the others too.
  Checksums findUnchanged();

  /// `read` spares calls in a row from reading a chunk again. It starts empty.
  bool isAsLoaded(const runtime::StateTensor &tensor, Checksums &read);

  enum class Match : uint8_t { None, Store, File };

  /// What has the value with this checksum.
  Match find(const runtime::StateTensor &tensor, const std::string &checksum, Checksums &read);

  /// Gives the tensor the value in its file again.
  void reload(const runtime::StateTensor &tensor);

  /// Comes when the tensors are stored in another way.
  void forget() { ofFiles.clear(); }

private:
  std::string presentChecksum(const runtime::StateTensor &tensor, Checksums &read);
  const std::string &fileChecksum(const runtime::StateTensor &tensor);

  runtime::Store &store;
  Checksums ofFiles;
};

} // namespace memopt::engine
