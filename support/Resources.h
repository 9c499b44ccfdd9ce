/// \file
/// The memory and cores that Linux grants this process, which in a container are less than the machine has.
#pragma once

#include "support/Units.h"

#include <filesystem>
#include <optional>

namespace memopt {

// Where a function takes `root`, it reads `proc` and `sys/fs/cgroup` under that folder. Both versions of
// cgroups are understood, and the limits of a group's ancestors count too.

/// The machine's memory, or the cgroup's limit if that is lower.
Bytes totalHostMemory(const std::filesystem::path &root = "/");

/// What this process could still take without swapping, being throttled or reaching its cgroup's limit.
Bytes availableHostMemory(const std::filesystem::path &root = "/");

Bytes processMemory();
Bytes processPeakMemory();

/// Small objects between freed ones keep `malloc` from giving their pages back by itself.
void releaseFreedMemory();

/// How many ranks the launcher has started on this machine, if it says so in LOCAL_WORLD_SIZE.
std::optional<int> localRanks();

/// The cores that this process should keep busy if `ranks` like it share the affinity mask and the CPU quota.
int coresPerRank(int ranks, const std::filesystem::path &root = "/");

} // namespace memopt
