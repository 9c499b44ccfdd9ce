/// \file
/// The model and data of `mem-opt demo`.
#pragma once

#include "memopt/memopt.h"

namespace memopt::tool {

struct DemoModel {
  std::string description;
  Function loss; ///< Takes tokens, and the tokens that follow them.
  NamedTensors parameters;
  std::vector<Inputs> batches;
};

/// GPT-2's architecture with random weights, and text in which each token fixes the next. The large one is
/// for a GPU, where the libraries' workspaces would dwarf the small one.
DemoModel makeDemoModel(bool large);

} // namespace memopt::tool
