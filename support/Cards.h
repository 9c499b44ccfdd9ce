/// \file
/// Common GPUs, each in a typical host. Their rates follow from specifications, and are not measured.
#pragma once

#include "support/MachineFile.h"

#include <llvm/ADT/StringRef.h>

#include <vector>

namespace memopt {

std::vector<std::string> cardNames();

/// Case, spaces, dashes and brand names do not matter: "GeForce RTX 4090" and "4090" are "rtx-4090".
std::optional<MachineDescription> findCard(llvm::StringRef name);

} // namespace memopt
