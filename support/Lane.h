/// \file
/// The queues that a step runs on.
#pragma once

#include <cstddef>
#include <cstdint>

namespace memopt {

/// A lane runs its work in order. Lanes run concurrently, and only waits order one against another.
enum class Lane : uint8_t { Compute, ToDevice, ToHost, Host, Collective };
inline constexpr size_t kLaneCount = 5;

constexpr size_t indexOf(Lane lane) { return static_cast<size_t>(lane); }

} // namespace memopt
