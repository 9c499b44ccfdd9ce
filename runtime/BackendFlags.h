/// \file
/// PyTorch's process-wide switches that steer which kernels run and how: TF32, cuDNN's, determinism, the
/// choice of attention kernel, and others. ATen reads them at each call.
#pragma once

#include <c10/core/Device.h>
#include <llvm/ADT/SmallVector.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <string>

namespace memopt::runtime {

/// New values for some flags, by name, as in `ir::Node::flags`.
using FlagChanges = std::map<std::string, int64_t>;

inline constexpr const char *kMatmulPrecisionFlag = "cuda.matmul.fp32_precision";

class BackendFlags {
public:
  static BackendFlags current();

  /// Makes these the process's flags.
  void apply() const;

  /// Throws `Failure` for an unknown name.
  BackendFlags with(const FlagChanges &changes) const;

  /// Leaves out the flags that only choose among operators, since a recorded call already shows that choice.
  FlagChanges changesFrom(const BackendFlags &base) const;

  /// Bytes that are equal for equal flags.
  std::string key() const;

  bool operator==(const BackendFlags &) const = default;

private:
  llvm::SmallVector<int64_t, 32> values;
};

/// Counts the times that a model was found to have changed the flags. Another thread can tell from it that
/// they have changed and changed back.
inline std::atomic<int64_t> flagChangesSeen = 0;

/// Puts the flags back at its end, whatever has changed them.
class FlagScope {
public:
  FlagScope() = default;
  explicit FlagScope(const BackendFlags &flags) { flags.apply(); }
  explicit FlagScope(const FlagChanges &changes) { before.with(changes).apply(); }
  FlagScope(const FlagScope &) = delete;
  FlagScope &operator=(const FlagScope &) = delete;
  ~FlagScope() { before.apply(); }

  const BackendFlags before = BackendFlags::current();
};

/// PyTorch reorders its attention kernels for the GPU when it first chooses one. After this call, that can no
/// longer be taken for a change that a model made.
void settleAttentionOrder(c10::Device device);

} // namespace memopt::runtime
