/// \file
/// Runs a verified plan. It decides nothing: every address, copy and wait is the plan's.
#pragma once

#include "runtime/device/Device.h"
#include "runtime/executor/ActiveNodes.h"
#include "runtime/executor/PlacedCall.h"
#include "runtime/executor/PlacedLookup.h"
#include "runtime/executor/SharedKernel.h"
#include "runtime/ranks/Collective.h"
#include "runtime/state/Store.h"

#include <llvm/ADT/StringMap.h>

#include <atomic>
#include <set>

namespace memopt::runtime {

class Executor {
public:
  /// `plan` and `store` must outlive the executor, and the store must keep its arena and the plan's
  /// residents.
  Executor(const ir::Graph &plan, Store &store, bool useRecordings);
  Executor(const Executor &) = delete;
  Executor &operator=(const Executor &) = delete;
  ~Executor();

  /// The host memory that a plan borrows for its inputs, its outputs and what it offloads. All plans share
  /// it.
  static Bytes spillSize(const ir::Graph &plan);

  /// Copies the plan's resident constants into the arena. Needed whenever anything else has used that.
  void loadConstants();

  /// The host copy of the plan's input or output of this name; null if the plan has none.
  std::byte *home(llvm::StringRef name) const;

  /// The caller's own memory on the device, by the name of the input or output whose home it stands in for.
  using Outside = std::map<std::string, std::byte *>;

  /// Starts a run of the nodes that serve `parts`. Until it has ended, the store is the run's alone.
  /// An `idle` rank takes part in the collectives and the update, but runs none of the model's calls.
  void begin(Parts parts, std::vector<ir::Span> *trace = nullptr, bool idle = false);

  /// When a run may pause on its way to a stop.
  struct Pause {
    Seconds after{0};            ///< Kernels that take this long are queued first.
    bool keepsGenerator = false; ///< Nothing else will use the random generator until the stop.
    bool keepsOutside = false;   ///< Nor the caller's memory, which stays until then.
  };

  /// Queues the run's nodes up to `stop`, and puts the caller's stream behind those that use `outside`. Only
  /// `Stop::End` waits for the lanes. If a kernel rejects its input the run ends, but a deferred update is
  /// still finished before the `Failure` leaves, so the state stays whole.
  ///
  /// With `pause` it returns once any thread could queue the rest, and ends only a run that has failed. No
  /// method but `goOn` may follow, until this one has been called with the same stop and no pause.
  void runTo(Stop stop, const Outside &outside = {}, std::optional<Pause> pause = {});

  /// Gets each call of an operator, and a function that makes it.
  using AroundCall = llvm::function_ref<void(const ir::Node &, llvm::function_ref<void()>)>;

  /// For any one thread: queues more of a paused run, until `mustStop`. A failure is kept for `runTo`.
  void goOn(const std::atomic<bool> &mustStop, AroundCall aroundCall) noexcept;
  bool isPaused() const { return run && run->isPaused; }

  /// For a run that has paused before `Stop::AfterForward`: lets `goOn` pass that stop, with this memory for
  /// the backward pass. The run still counts as being at that stop, but keeps the memory if it has gone on.
  void allowEarlyBackward(const Outside &outside);
  bool hasStartedBackward() const { return run && run->hasPassedStop; }

  /// Ends a run where it has stopped. What it has changed in the state still goes home.
  void abandon();

  bool isRunning() const { return run.has_value(); }

  /// Blocks until no queued copy reads the home of this input, which may then be changed.
  void awaitFetches(llvm::StringRef name);

  /// At a stop: the home of this input has changed, and the run may have fetched it already.
  void refresh(llvm::StringRef name);

  /// After backward: ends the run with its gradients at their homes in the store, and returns the sum of
  /// their squares. With `accumulates`, the plan takes them there by itself.
  double endKeepingGradients(bool accumulates);

  /// That squared norm alone. The run stays where it is.
  double sumOfSquares();

  /// Starts a run of the update alone and takes it to the same stop, as if it had summed those gradients.
  void resumeForUpdate(double squares);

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
    std::variant<std::monostate, PlacedCall, OptimizerWork, PlacedCollective, PlacedLookup> call;
    std::byte *onDevice = nullptr, *onHost = nullptr; ///< For a copy.
    Bytes reach;                                      ///< The end of its highest arena range.
    bool savesRandomState = false;
    std::vector<std::shared_ptr<Poison>> poisons;
    /// The buffers that may have arrived compressed, and that no call has read since. It starts its batch
    /// then.
    std::vector<std::pair<ir::BufferId, std::byte *>> expands;
    std::vector<std::byte *> addresses; ///< Of the operands' buffers, for a call of the optimizer.
    /// If several tasks from this one on run as one kernel, their work.
    std::vector<OptimizerWork> shared;
  };

  /// A wait, or tasks of one lane that nothing outside can come between.
  struct Batch {
    Lane lane = Lane::Compute;
    Parts parts = kAllParts;
    std::vector<Task> tasks;
    std::optional<ir::NodeId> waitsFor;
    bool signals = false; ///< A wait targets the last task.
    Seconds time{0};
    bool draws = false;
    bool needsCallersThread = false; ///< It may run Python code, or it uses the disk.
    bool recordable = false;
    int runs = 0;
    std::unique_ptr<Recording> recording;
  };

  /// A buffer that is in the arena at a stop, without being resident.
  struct Held {
    std::byte *address;
    Parts filledBy;
  };

  struct StopPlace {
    size_t node = 0, batch = 0; ///< The first beyond the stop.
    std::map<ir::BufferId, Held> held;
  };

  struct Timed {
    ir::NodeId node;
    std::unique_ptr<Event> start, end;
  };

  struct Run {
    Parts parts = 0;
    std::vector<ir::Span> *trace = nullptr;
    bool idle = false, isPaused = false;
    Parts promised = 0; ///< The collectives that other ranks count on, even after a failure here.
    size_t next = 0;    ///< A batch.
    Stop stop = Stop::AfterForward;
    std::unordered_map<ir::NodeId, std::unique_ptr<Event>> signals;
    std::unordered_map<ir::BufferId, std::unique_ptr<Event>> lastFetches; ///< Of inputs, before a stop.
    std::unordered_map<ir::BufferId, std::byte *> outside;                ///< Until the next stop.
    std::set<ir::BufferId> delivered;                                     ///< Outputs that have gone outside.
    std::vector<std::unique_ptr<Event>> outsideFetches;                   ///< Since the last stop.
    bool hasDelivered = false;                                            ///< Since the last stop.
    std::optional<Outside> earlyBackward;
    bool hasPassedStop = false;
    std::unique_ptr<Event> delivery; ///< Of the outputs at the stop that it has passed.
    std::unordered_map<ir::BufferId, compression::Layout> unexpanded; ///< As each was fetched.
    std::set<ir::NodeId> needless; ///< The prefetches of weights that the last run has left in place.
    std::unique_ptr<Event> origin;
    std::vector<Timed> timed;
    std::exception_ptr failure;
    AroundCall aroundCall; ///< Set during `goOn`.
  };

  std::optional<ir::BufferId> findPort(llvm::StringRef name) const;
  void findHomes();
  std::vector<Task> placeTasks();
  void findStops(const std::vector<Task> &tasks);
  const StopPlace &present() const { return stops[static_cast<size_t>(run->stop)]; }
  const ir::Node *finishCall() const;
  void deliver(const Task &offload);
  void deliverTheRest();
  void holdCallerBack();
  void setOutside(const Outside &outside);
  void noteNeeds(Batch &batch) const;
  bool needsCaller(const Batch &batch, Pause pause) const;
  void passStop(const std::atomic<bool> &mustStop);
  size_t placeOf(Pause pause) const;
  void queue(Batch &batch);
  void end();
  void addPoisons(std::vector<Task> &tasks) const;
  void formBatches(std::vector<Task> tasks);
  static void shareKernels(Batch &batch);
  void runBatch(Batch &batch);
  void runTasks(llvm::ArrayRef<Task> tasks);
  void runCopy(const Task &task);
  void expandOperands(const Task &task);
  void runTask(const Task &task);
  void runCall(const Task &task, const PlacedCall &call);

  const ir::Graph &plan;
  Store &store;
  Device &device;
  std::vector<ir::Carried> carried;
  llvm::StringMap<ir::BufferId> ports; ///< The inputs and outputs, by name.
  std::vector<Memory> homes;           ///< By buffer.
  /// The same for frozen weights that the plan only fetches, and whose form the store may change between
  /// runs.
  std::vector<const HostHome *> compressibleHomes;
  std::vector<Batch> batches;
  std::array<StopPlace, 3> stops;
  std::vector<bool> fetched; ///< By buffer: whether the plan ever prefetches it.
  std::optional<Run> run;
  HostValues hostValues;
  OverflowMemory overflow{device};
  bool recording = false;
  /// The generator before and after each random call that will be replayed.
  std::unordered_map<ir::NodeId, std::pair<at::Tensor, at::Tensor>> randomStates;
  Bytes highest;
};

} // namespace memopt::runtime
