/// \file
/// Learns what a call returns, allocates and costs by running it once on scratch tensors.
#pragma once

#include "frontend/capture/AttentionShapes.h"
#include "frontend/capture/ProfileGuesser.h"
#include "runtime/BackendFlags.h"
#include "runtime/device/Device.h"
#include "support/GpuSpec.h"
#include "support/Machine.h"

#include <unordered_map>

namespace memopt::frontend {

/// How much work goes into a call's time.
enum class Timing : uint8_t {
  None,   ///< It is estimated from the call's traffic.
  Rough,  ///< One more run.
  InStep, ///< As many runs as it takes to get the time that the call has in a real step.
};

/// Whether a tensor is larger than a plan has `room` for, and too large to be worth a run on the host.
inline bool isOversized(Bytes size, Bytes room) { return size > std::max(room, Bytes{mib(256)}); }
bool hasOversizedCall(const ir::Graph &graph, Bytes room);

/// Uses no device memory beyond its scratch range. A call that needs more runs on host memory that the device
/// can address, which gives its shapes and workspace exactly; its time is then estimated from its traffic.
/// A call that can be tiled is not run if one of its tensors is oversized. Leaves the random generator as it
/// found it.
class Profiler {
public:
  Profiler(runtime::Device &device, Machine machine) : device(device), machine(std::move(machine)) {}

  void setScratch(std::byte *start, Bytes size);

  /// To be called for each new plan. Forgets the signatures that none of the recent ones has used.
  void forgetOldCalls();

  /// `call` has its arguments but no results yet. Calls of one signature share one run.
  const Profile &profile(const ir::Graph &graph, const ir::Node &call);

  /// The same for the next call of `graph`, but only its results count. They may be a guess. `flags` are the
  /// present ones.
  const Profile &expect(const ir::Graph &graph, const ir::Node &call, const runtime::BackendFlags &flags);

  /// Gives each call of a captured graph its workspace, if it lacks that, and the time that `timing` finds.
  void complete(ir::Graph &graph);

  c10::Device where() const { return device.where(); }

  bool isOversized(Bytes size) const { return frontend::isOversized(size, largestUsable); }

  Timing timing = Timing::InStep;
  bool guesses = false; ///< Recorders go by `expect`, and their graphs need `complete`.
  Bytes largestUsable{INT64_MAX};
  bool cutsAttention = false; ///< Then a call of it that has too little room runs only on fewer tokens.

  /// If set, the step is captured on the CPU as this GPU would run it, and each profile is an estimate. Such
  /// a step can be planned, but must not run.
  std::optional<GpuSpec> absentGpu;

  /// The time on `absentGpu` of a call that has its results among its operands.
  Seconds timeOnAbsentGpu(const ir::Node &call) const;

  std::function<void(const ir::Node &)> beforeRun = [](const ir::Node &) {};

  AttentionShapes attentionShapes;

  /// If set, it is called before the next call runs, until it has once returned. It must end in `setScratch`.
  std::function<void()> findScratch;

private:
  class Observer;
  const Profile &profileAt(const ir::Graph &graph, const ir::Node &call, const std::string &signature,
                           std::optional<size_t> place);
  std::optional<Profile> predictOversized(const ir::Node &call) const;
  Profile run(const ir::Graph &graph, const ir::Node &call, const std::string &signature);
  Profile estimate(const ir::Graph &graph, const ir::Node &call, const std::string &signature);
  Seconds estimateTime(const ir::Node &call, const Profile &profile) const;
  Seconds measureTime(const ir::Node &call, const std::string &signature, llvm::function_ref<void()> runOnce,
                      Seconds coldTime) const;

  runtime::Device &device;
  Machine machine;
  std::byte *scratch = nullptr;
  Bytes scratchSize;
  struct Known {
    Profile profile;
    Timing timing;
    Bytes largestUsable;
    bool isGuess = false;
    int64_t lastCapture = 0;
  };
  std::unordered_map<std::string, Known> profiles;
  ProfileGuesser guesser;
  int64_t captures = 0;
};

} // namespace memopt::frontend
