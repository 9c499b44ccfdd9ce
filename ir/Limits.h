/// \file
/// Bounds on a graph, far above any real model, within which no pass's arithmetic overflows.
#pragma once

#include <cstddef>
#include <cstdint>

namespace memopt::ir::limits {

inline constexpr size_t kTextBytes = size_t{256} << 20;
inline constexpr size_t kTextItems = size_t{1} << 23; ///< Buffers, nodes, operands, arguments and notes.
inline constexpr int kListDepth = 16;
inline constexpr size_t kRank = 64;
inline constexpr int32_t kLabel = (1 << 30) - 1;
inline constexpr int32_t kVersion = 1 << 30;
inline constexpr int64_t kBytes = int64_t{1} << 50;      ///< One buffer, view or offset.
inline constexpr int64_t kTotalBytes = int64_t{1} << 58; ///< All buffers together, or all views.
inline constexpr double kSeconds = 1e6;                  ///< One call.

} // namespace memopt::ir::limits
