/// \file
/// Runs a verified plan. It decides nothing: every address, copy and wait is the plan's.
#pragma once

#include "passes/Planner.h"
#include "runtime/Conditions.h"
#include "runtime/Device.h"
#include "runtime/PlacedCall.h"
#include "runtime/Store.h"

#include <atomic>

namespace memopt::runtime {

class Executor {
public:
  /// `plan` and `store` must outlive the executor, and the store must keep its arena and the plan's
  /// residents.
  Executor(const ir::Graph &plan, Store &store, bool useRecordings);

  /// The host copy of the plan's input or output of this name; null if the plan has none.
  std::byte *home(llvm::StringRef name) const;

  /// Runs the nodes that serve `parts`, and returns when all lanes are idle. If a kernel rejects its input,
  /// a deferred update is still finished before the `Failure` leaves, so the state stays whole.
  void run(Parts parts, std::vector<passes::Span> *trace = nullptr);

  /// The end of the highest arena range that has been used.
  Bytes peak() const { return highest; }

private:
  struct Poison {
    std::byte *start;
    Bytes size;
    int lanes = 0;             ///< How many lanes use the range.
    std::atomic<int> done = 0; ///< How many have finished with it, over all runs.
  };

  /// A call or copy with its addresses.
  struct Task {
    const ir::Node *node = nullptr;
    std::variant<std::monostate, PlacedCall, OptimizerWork> call;
    std::byte *onDevice = nullptr, *onHost = nullptr; ///< For a copy.
    Bytes reach;                                      ///< The end of its highest arena range.
    bool savesRandomState = false;
    std::vector<std::shared_ptr<Poison>> poisons;
  };

  /// A wait, or tasks of one lane that nothing outside can come between.
  struct Batch {
    Lane lane = Lane::Compute;
    Parts parts = kAllParts;
    std::vector<Task> tasks;
    std::optional<ir::NodeId> waitsFor;
    bool signals = false; ///< A wait targets the last task.
    bool recordable = false;
    int runs = 0;
    std::unique_ptr<Recording> recording;
  };

  void findHomes();
  std::vector<Task> placeTasks();
  void addPoisons(std::vector<Task> &tasks) const;
  void formBatches(std::vector<Task> tasks, bool useRecordings);
  void runBatch(Batch &batch);
  void runTask(const Task &task);
  void runCall(const Task &task, const PlacedCall &call);

  const ir::Graph &plan;
  Store &store;
  Device &device;
  std::vector<Memory> homes; ///< By buffer.
  std::vector<Batch> batches;
  HostValues hostValues;
  std::unordered_map<ir::NodeId, at::Tensor> randomStates;
  Bytes highest;
};

} // namespace memopt::runtime
