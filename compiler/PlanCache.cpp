#include "compiler/PlanCache.h"

#include "frontend/Overlap.h"
#include "frontend/StorageLayouts.h"
#include "ir/UpdateCalls.h"
#include "runtime/Tensors.h"

#include <llvm/ADT/StringExtras.h>

#include <set>
#include <sstream>

namespace memopt::compiler {
namespace {

constexpr size_t kMostPlans = 32;

int64_t startInChunk(const ir::Graph &plan, const ir::Operand &view) {
  return plan.buffers[view.buffer].offsetInWhole().count / ir::elementSize(view.dtype) + view.offset;
}

} // namespace

Plan::Plan(std::string key, Compiled compiled, int64_t epoch)
    : key(std::move(key)), compiled(std::move(compiled)), epoch(epoch),
      updated(ir::updatedParameters(this->compiled.planned)) {
  const ir::Graph &planned = this->compiled.planned;
  std::set<ir::BufferId> changed;
  std::set<std::string> waiting;
  for (const ir::Node &node : planned.nodes) {
    if (node.phase == ir::Phase::Forward)
      forwardTime += node.time;
    if (node.phase == ir::Phase::Backward)
      backwardTime += node.time;
    if (node.draw >= 0 ||
        (node.kind == ir::NodeKind::Offload && planned.buffers[node.buffer].role == ir::Role::Input))
      isRepeatable = false;
    if (node.deferred)
      waiting.insert(c10::str(node.module, '@', startInChunk(planned, node.operands[0]), ':',
                              node.operands.size(), ':', static_cast<int>(node.operands[1].dtype)));
    for (const ir::Operand &operand : node.operands) {
      const ir::Role role = planned.buffers[operand.buffer].role;
      if (node.op == ir::builtin::kUpdate || !operand.changes() ||
          (role != ir::Role::Parameter && role != ir::Role::ModuleBuffer))
        continue;
      changed.insert(operand.buffer);
      writesWeights |= role == ir::Role::Parameter;
      backwardWrites |= node.phase == ir::Phase::Backward;
    }
  }
  deferred = llvm::join(waiting, " ");
  for (ir::BufferId id : changed)
    written.push_back(planned.buffers[id]);
}

std::string PlanCache::keyOf(const Inputs &inputs, Purpose purpose, const StepKind &kind,
                             const frontend::Source &model) const {
  std::ostringstream key;
  const std::vector<at::Tensor> tensors = runtime::tensorsIn(inputs);
  key << static_cast<int>(purpose) << frontend::describeLayout(tensors);
  for (const c10::IValue &input : inputs) {
    if (!input.isTensor())
      key << runtime::mapTensors(input, [](const at::Tensor &) { return at::Tensor(); });
    key << '|';
  }
  if (purpose == Purpose::Loop)
    for (const at::Tensor &tensor : tensors)
      key << (tensor.defined() && tensor.requires_grad());
  if (kind.how.train)
    key << '|' << kind.update.accumulate << kind.update.needsStats << c10::ArrayRef(kind.how.leftOut);
  key << '|' << model.mode() << '|' << runtime::BackendFlags::current().key();
  if (keysStorages)
    key << '|' << frontend::describeStorages(tensors);
  return key.str();
}

PlanPtr PlanCache::find(const std::string &key, llvm::function_ref<bool(const Plan &)> serves) {
  PlanPtr found;
  for (const PlanPtr &plan : plans)
    if (plan->key == key && serves(*plan) && (!found || plan->lastUse > found->lastUse))
      found = plan;
  if (found)
    found->lastUse = ++uses;
  return found;
}

PlanPtr PlanCache::insert(std::string key, Compiled compiled, const PlanPtr &stale) {
  if (stale && stale == example() && compiled.planTime == Seconds{}) {
    // It was fitted into its old plan, so reports go on telling how that came about.
    compiled.wasStored = stale->compiled.wasStored;
    compiled.planTime = stale->compiled.planTime;
    compiled.alternatives = std::move(stale->compiled.alternatives);
  }
  if (!plans.empty() && stale != example())
    compiled.captured.graph = {};
  PlanPtr plan = std::make_shared<Plan>(std::move(key), std::move(compiled), epoch);
  plan->lastUse = ++uses;
  flagsWereSet |=
      llvm::any_of(plan->compiled.planned.nodes, [](const ir::Node &node) { return !node.flags.empty(); });
  (stale ? *std::ranges::find(plans, stale) : plans.emplace_back()) = plan;
  // Decoding has a new shape for each token, which must not push the training plans out.
  const auto trains = [](const PlanPtr &each) { return !each->updated.empty(); };
  const bool keepsTraining = std::cmp_less_equal(std::ranges::count_if(plans, trains), kMostPlans / 2);
  if (plans.size() > kMostPlans)
    plans.erase(std::ranges::min_element(plans.begin() + 1, plans.end(), {}, [&](const PlanPtr &each) {
      return std::pair(keepsTraining && trains(each), each->lastUse);
    }));
  return plan;
}

void PlanCache::keepLastUsed() {
  std::erase_if(plans, [this, first = example()](const PlanPtr &plan) {
    return plan != first && plan->lastUse < uses;
  });
}

void PlanCache::keepOnly(const PlanPtr &kept) {
  if (example() != kept)
    example()->key.clear(); // So nothing finds it.
  plans.erase(
      std::remove_if(plans.begin() + 1, plans.end(), [&](const PlanPtr &plan) { return plan != kept; }),
      plans.end());
}

} // namespace memopt::compiler
