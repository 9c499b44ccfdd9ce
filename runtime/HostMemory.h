/// \file
/// Host memory: how much there is, and large blocks of it.
#pragma once

#include "support/Units.h"

#include <cstddef>
#include <memory>

namespace memopt::runtime {

/// The machine's memory, or its cgroup's limit if that is lower.
Bytes totalHostMemory();

/// What this process could still take without swapping or reaching its cgroup's limit.
Bytes availableHostMemory();

Bytes processMemory();
Bytes processPeakMemory();

/// Zeroed pages, huge where the system allows, that cost nothing until they are touched. Throws `Failure`.
std::shared_ptr<std::byte> mapPages(Bytes size);

/// Faults the pages in on all cores, which is several times as fast as letting the CUDA driver do it.
void touchPages(std::byte *pages, Bytes size);

} // namespace memopt::runtime
