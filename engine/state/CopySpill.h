/// \file
/// Keeps copies of a model's state from exceeding the host budget, by moving them to a file.
#pragma once

#include "engine/ModelContext.h"
#include "frontend/files/WeightFiles.h"

namespace memopt::engine {

class CopySpill {
public:
  explicit CopySpill(const ModelContext &model) : pool(model.pool), loader(model.options.offloadDir) {}

  /// Comes after each new copy. It stays in memory while there is `reserve` left beside it.
  void keep(const at::Tensor &copy, Bytes reserve = {}) {
    const Bytes size{static_cast<int64_t>(copy.storage().nbytes())};
    if (size >= kSmallestSpilled && copy.is_cpu() && copy.storage().resizable() &&
        pool.freeHostMemory() < reserve + size)
      loader.spill(copy, {});
  }

private:
  static constexpr Bytes kSmallestSpilled{kib(64)};

  const runtime::MemoryPool &pool;
  frontend::WeightLoader loader;
};

} // namespace memopt::engine
