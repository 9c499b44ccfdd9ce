/// \file
/// Machine descriptions as JSON, and what `--machine` accepts: such a file, or the name of a card.
#pragma once

#include "support/GpuSpec.h"
#include "support/Machine.h"

#include <optional>

namespace memopt {

struct MachineDescription {
  Machine machine;
  std::optional<GpuSpec> gpu; ///< A calibration has none, since kernels are timed where they run.
};

std::string toJsonText(const MachineDescription &description);

/// Throws `Failure` if the file is not a machine description.
MachineDescription readMachineFile(const std::string &path);

/// The file of that name, or else the card. Throws `Failure` if there is neither.
MachineDescription findMachine(const std::string &fileOrCard);

} // namespace memopt
