/// \file
/// Tools that show where memory goes: a tracer, a tracker and a search for chunk sizes.
///
/// Categories are "parameters", "gradients", "optimizer_state", "buffers", "inputs", "activations" (made by
/// forward or by recomputation) and "temporaries" (made by backward or an update, and kernel workspaces).
#pragma once

#include "memopt/memopt.h"

namespace memopt {

struct TracedOperator {
  std::string name, module;
  std::string phase;          ///< "forward", "backward" or "recompute".
  int64_t nonModelBytes = 0;  ///< The most held while it runs, besides parameters, gradients and their state.
  int64_t workspaceBytes = 0; ///< The part of that which the kernel takes for itself.
};

/// What a training step holds if nothing leaves the device.
struct MemoryTrace {
  MemorySnapshot peak;
  std::vector<TracedOperator> operators;   ///< In the order in which they run. Views are left out.
  std::vector<std::string> parameterOrder; ///< By first use, unused ones last, tied ones once.
  std::string device, amp;                 ///< As in `Report`.
};

/// Runs forward and backward once within `options.budget`, and leaves the model unchanged. With
/// `Recompute::Always` it reads the plan for that budget instead.
MEMOPT_API MemoryTrace traceMemory(const torch::jit::Module &module, const Inputs &example,
                                   const Options &options = {});
MEMOPT_API MemoryTrace traceMemory(Function function, const NamedTensors &tensors, const Inputs &example,
                                   const Options &options = {});

/// The arguments of ColossalAI's `search_chunk_configuration`. An "M" is 2^20 elements.
struct ChunkSearchOptions {
  double searchRangeM = 32;
  int64_t searchInterval = 1024;
  double minChunkSizeM = 32;
  bool filterExlargeParams = true;
  int64_t worldSize = 1;
};

/// Sizes count elements.
struct ChunkConfiguration {
  int64_t chunkSize = 0;
  bool keepGathered = false;
  int64_t totalElements = 0;
  int64_t wasted = 0;       ///< As ColossalAI reports it: before rounding, and without filtered parameters.
  int64_t trueWasted = 0;   ///< With all parameters in chunks of `chunkSize`.
  int64_t layoutWasted = 0; ///< In mem-opt's own chunks.
};

/// `sizes` are the parameters' element counts, in the order of packing.
MEMOPT_API ChunkConfiguration searchChunks(const std::vector<int64_t> &sizes,
                                           const ChunkSearchOptions &options = {});

/// Takes the parameters in order of registration, tied ones once.
MEMOPT_API ChunkConfiguration searchChunks(const torch::jit::Module &module,
                                           const ChunkSearchOptions &options = {});

/// While one lives, it sees what LibTorch allocates for this thread and for its backward passes. Destroy it
/// on the thread that made it. It cannot run inside another tracker or PyTorch's profiler.
class MEMOPT_API MemoryTracker {
public:
  using Snapshots = std::map<std::string, MemorySnapshot>; ///< By device: "cpu", "cuda:0".
  using Scope = std::shared_ptr<void>;                     ///< Ends when it is destroyed.

  MemoryTracker();
  MemoryTracker(const MemoryTracker &) = delete;
  MemoryTracker &operator=(const MemoryTracker &) = delete;
  ~MemoryTracker();

  /// Counts a model's tensors and any gradients that they have, until they are freed. An operator belongs
  /// to the module that owns the parameter used last, going by the dots in its name.
  void track(const NamedTensors &parameters, const NamedTensors &buffers = {});
  void track(const torch::jit::Module &module);

  /// Counts the arena of a model that mem-opt runs, divided as its plan is at the peak. The rest of it, and
  /// all of it in paged mode, is "arena". Call it once for each model.
  void track(const Model &model);

  void trackInputs(const Inputs &inputs);

  /// For state that was made before the tracker.
  void trackOptimizerState(const std::vector<at::Tensor> &state);

  /// Names the module of the operators in the scope and of their backward, whatever parameters they use.
  [[nodiscard]] Scope module(const std::string &name);

  /// Marks an optimizer's step. What it allocates and keeps is optimizer state.
  [[nodiscard]] Scope update();

  /// On CUDA, "other" is what else the allocator holds, such as earlier tensors that are not tracked.
  Snapshots current() const;
  Snapshots peak() const;

  ModulePeaks modulePeaks() const;

  /// Starts all peaks again from the present.
  void resetPeaks();

private:
  struct Impl;
  std::unique_ptr<Impl> impl;
};

} // namespace memopt
