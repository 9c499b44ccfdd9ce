#include "engine/sharded/RankSync.h"

#include "engine/sharded/Consistency.h"
#include "ir/ops/OpInfo.h"
#include <bit>
#include <llvm/ADT/StringExtras.h>

namespace memopt::engine {
namespace {

/// These operators combine a batch's rows, so on several ranks they act as under DistributedDataParallel.
void noteRowMixing(const ir::Graph &plan, const Options &options) {
  const auto updatesWith = [&](ir::Trait trait) {
    return llvm::any_of(plan.nodes, [&](const ir::Node &node) {
      return ir::opInfo(node.op).has(trait) && llvm::any_of(node.operands, [&](const ir::Operand &operand) {
               return operand.changes() && runtime::Store::holds(plan.buffers[operand.buffer].role) &&
                      plan.buffers[operand.buffer].role != ir::Role::Gradient;
             });
    });
  };
  if (updatesWith(ir::kUpdatesStatistics))
    options.notice("batch norm uses each rank's own rows, so results differ from those of one process");
  if (updatesWith(ir::kWritesUsedRows))
    options.notice("an embedding with max_norm keeps only rank 0's renormalized rows, so results differ from "
                   "those of one process");
}

} // namespace

const char *topicOf(Purpose purpose) {
  return purpose == Purpose::Train || purpose == Purpose::Loop ? "training on a batch" : "evaluating a batch";
}

void RankSync::beginBatch(const Inputs &inputs, Purpose purpose, const std::string &planKey,
                          llvm::function_ref<void()> finishUpdate) {
  if (!ranks)
    return;
  requireWholeState();
  if (ranks->isSimulated() && !isExample)
    throw Failure("simulated ranks can plan a model, but not run it", "use joinRanks or useProcessGroup");
  const bool trains = purpose == Purpose::Train || purpose == Purpose::Loop;
  current = shareBatch(*ranks, topicOf(purpose), inputs, planKey,
                       /*mustMatch=*/!model.compiler.source().runsInEveryCall());
  if (purpose == Purpose::Train && ranks->size() > 1 && !isExample)
    weighByLossTerms(*ranks, current, inputs, model.options);
  if (purpose == Purpose::Loop && current.someAreIdle)
    throw Failure("a rank has no rows of this batch, so it has no loss to start backward from",
                  "drop batches with fewer rows than there are ranks, or train with step");
  if (current.someAreIdle && model.compiler.source().runsInEveryCall())
    throw Failure("a rank has no rows of this batch", "drop batches with fewer rows than there are ranks");
  if (lastTrained) {
    // The ranks' plans may defer different updates, so one that came after the copy would be lost or doubled.
    if (lastTrained->writesWeights)
      finishUpdate();
    shareBuffers(model.store, lastTrained->compiled.planned, /*evaluates=*/!trains);
  }
  if (!trains)
    lastTrained.reset();
}

void RankSync::notePlan(const compiler::PlanPtr &plan, bool trains) {
  if (!std::exchange(isExample, false) && ranks && trains)
    lastTrained = plan;
}

Compiled RankSync::compile(const Inputs &inputs, const StepKind &kind, const std::function<void()> &freeArena,
                           bool afresh, const frontend::Recording *recording) {
  const Inputs &own = current.isIdle() ? current.inputs : inputs;
  if (!ranks)
    return model.compiler.compile(own, kind, freeArena, afresh, recording);
  freeArena();
  const auto compileOwn = [&](const StepKind &agreed, bool anew) {
    return model.compiler.compile(
        own, agreed, [] {}, anew, recording);
  };
  Compiled compiled = compileTogether(model.store, current.leader, kind, compileOwn);
  if (isExample && kind.how.train && ranks->size() > 1 && ranks->rank() == 0)
    noteRowMixing(compiled.planned, model.options);
  if (!recording && model.compiler.source().runsInEveryCall())
    for (std::string *key : {&compiled.captured.forwardKey, &compiled.captured.backwardKey})
      if (!key->empty())
        record("planning", [key]() -> std::string & { return *key; });
  return compiled;
}

void RankSync::record(const char *topic, llvm::function_ref<std::string &()> work) {
  requireWholeState();
  std::string *key = nullptr;
  together(ranks, topic, [&] { key = &work(); });
  if (ranks)
    *key = llvm::join(ranks->exchange(topic, *key), " ");
}

double RankSync::sum(double own) const {
  if (!ranks)
    return own;
  double total = 0;
  for (const std::string &bits :
       ranks->exchange("measuring the gradients", std::to_string(std::bit_cast<uint64_t>(own))))
    total += std::bit_cast<double>(static_cast<uint64_t>(std::stoull(bits)));
  return total;
}

bool RankSync::any(bool own) const {
  return ranks ? llvm::is_contained(ranks->exchange("running backward", own ? "1" : "0"), "1") : own;
}

void RankSync::run(llvm::function_ref<void()> work) {
  if (!ranks)
    return work();
  spoiled = true;
  together(ranks, "running a batch", work);
  spoiled = false;
}

void RankSync::requireWholeState() const {
  if (spoiled)
    throw Failure("a rank failed in the middle of a step, so the ranks' shards no longer belong together",
                  "start all ranks again from the last checkpoint");
}

} // namespace memopt::engine
