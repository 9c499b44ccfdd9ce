/// \file
/// `--world-size`: runs the command once for each rank, as child processes that talk on loopback.
#pragma once

#include <optional>
#include <string>

namespace memopt::tool {

/// Which rank this process is, if this launcher or `torchrun` started it as one.
std::optional<int> ownRank();

/// Returns rank 0's exit status once all ranks have ended. If one fails, the others are ended and its error
/// is thrown here. No rank outlives this process.
int launchRanks(int count, char **argv);

/// In a rank of `launchRanks`, hands it the error to report, and returns true.
bool passErrorToLauncher(const std::string &message, int64_t minimumBudget);

} // namespace memopt::tool
