/// \file
/// The plans that the solver has made for a model, each of which serves all smaller batches. See
/// docs/internals/solver.md.
#pragma once

#include "compiler/Compiled.h"
#include "compiler/StepKind.h"
#include "passes/planning/Fit.h"

#include <future>
#include <list>

namespace memopt::compiler {

/// One way of rewriting a step, with the plans that have been solved for that.
struct Rung {
  frontend::Captured
      captured;        ///< Before any pass. Its buffers' nominal sizes are those that it has room for.
  double headroom = 1; ///< See `Rewriter::Context`.
  StepKind kind;
  Bytes largestTried;             ///< Calls of `captured` with a larger tensor may not have been run.
  std::optional<Compiled> solved; ///< Empty if the residents have moved since.
  /// Plans for shorter batches, by the `batchBytes` of their logical graphs. Empty where the search failed.
  std::map<Bytes, std::optional<Compiled>> shorter;

  /// Whether its plan is of the kind that `wanted` asks for.
  bool serves(const StepKind &wanted) const;
};

class Ladder {
public:
  struct Match {
    Rung &rung;
    passes::BufferMap buffers;
    bool isWithin; ///< The rung has room for every buffer.
  };

  Ladder() = default;
  Ladder(const Ladder &) = delete;
  Ladder &operator=(const Ladder &) = delete;
  ~Ladder() { cancel(); }

  bool empty() const { return rungs.empty(); }

  /// The rungs that make the same calls as a captured graph, from the smallest up. They stay valid until
  /// `add`.
  std::vector<Match> find(const ir::Graph &captured);

  /// The same for a step of which only the forward pass is known, and only the rungs that have room for that.
  std::vector<Rung *> withRoomFor(const frontend::StepSoFar &forward);

  /// Whether the step takes more memory than every rung has room for, whatever calls those make.
  bool isLargest(const frontend::Captured &step) const;

  /// When the ladder is full, the rung that was used longest ago goes.
  void add(Rung rung);
  void noteUse(const Rung &rung);

  void keepLastUsed(size_t count);

  /// Keeps the rungs only to be solved again.
  void dropPlans();
  void clear();

  /// Has another thread solve one of the `shorter` plans of `rung`. `solve` must call its argument often, and
  /// may throw.
  void solveInBackground(Rung &rung, Bytes size,
                         std::function<Compiled(std::function<void()> checkInterrupt)> solve);
  bool isSolving() const { return background.has_value(); }

  /// Counts a new shape. A background search joins the ladder a fixed number of those after it began, even if
  /// that means waiting, so that the same batches get the same plans in every run.
  void tick(bool isFromTemplate, const std::function<void()> &checkInterrupt);

private:
  struct Background {
    Rung *rung;
    Bytes size;
    int ticksLeft;
    std::future<Compiled> solved;
  };

  std::vector<Rung *> rising();
  void cancel();

  std::list<Rung> rungs; ///< The last used is last.
  std::optional<Background> background;
  std::atomic<bool> cancelled = false;
};

} // namespace memopt::compiler
