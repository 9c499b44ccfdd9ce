#include "frontend/Step.h"

#include "ir/ops/OpInfo.h"
#include "runtime/Tensors.h"
#include "support/Failure.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <llvm/ADT/DenseMap.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/variable.h>

#include <cstring>

namespace memopt::frontend {
namespace {

using torch::autograd::Node;

/// Sets autocast for one device on this thread, and puts it back.
class AutocastScope {
public:
  AutocastScope(c10::DeviceType device, std::optional<ir::DType> type)
      : device(device), wasEnabled(at::autocast::is_autocast_enabled(device)),
        oldType(at::autocast::get_autocast_dtype(device)) {
    at::autocast::set_autocast_enabled(device, type.has_value());
    if (type)
      at::autocast::set_autocast_dtype(device, runtime::scalarType(*type));
  }
  AutocastScope(const AutocastScope &) = delete;
  AutocastScope &operator=(const AutocastScope &) = delete;
  ~AutocastScope() {
    at::autocast::clear_cache();
    at::autocast::set_autocast_enabled(device, wasEnabled);
    at::autocast::set_autocast_dtype(device, oldType);
  }

private:
  c10::DeviceType device;
  bool wasEnabled;
  c10::ScalarType oldType;
};

bool sameOrder(const at::Tensor &a, const at::Tensor &b) {
  for (int64_t dim = 0; dim < a.dim(); ++dim)
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim))
      return false;
  return true;
}

/// LibTorch only empties the hook's slot, and every later backward pass would walk over it.
void removeHook(const at::Tensor &leaf, unsigned position) {
  leaf.remove_hook(position);
  auto &hooks = *torch::autograd::impl::get_autograd_meta(leaf)->cpp_hooks_list_;
  while (!hooks.empty() && !hooks.back())
    hooks.pop_back();
}

bool requiresGradient(const at::Tensor &tensor) { return tensor.defined() && tensor.requires_grad(); }

torch::autograd::edge_list edgesOf(const std::vector<at::Tensor> &tensors) {
  torch::autograd::edge_list edges(tensors.size());
  for (size_t index = 0; index < tensors.size(); ++index)
    if (requiresGradient(tensors[index]))
      edges[index] = torch::autograd::impl::gradient_edge(tensors[index]);
  return edges;
}

at::Tensor unusedLeaf() {
  const runtime::PlainDispatch plain;
  return at::empty({0}, c10::kFloat).set_requires_grad(true);
}

/// Whether the backward pass that has reached a leaf is not the one that wants `ours`. `autograd.grad` hands
/// its results back to the node that called it, but `backward` would leave them in the leaf.
bool isNestedPass(const torch::autograd::Edge &ours) {
  const auto &wants = *torch::autograd::get_current_graph_task_exec_info();
  if (wants.contains(ours.function.get()))
    return false;
  // Not the node that forward saw: the leaf gets another whenever its data changes device.
  const auto found = wants.find(torch::autograd::get_current_node().get());
  if (found == wants.end() || found->second.needed_)
    throw Failure(
        "the model's backward pass calls backward() again, as a checkpoint of one's own does",
        "call that part plainly, since mem-opt recomputes by itself, or use torch.utils.checkpoint");
  return true;
}

template <class Object> bool isNamed(const Object &object, const char *part) {
  return std::strstr(typeid(object).name(), part) != nullptr;
}

bool runsUserCode(Node &node) {
  const auto isUsers = [&](const auto &hook) { // `BackwardPass::run` leaves an empty one on each leaf.
    return !isNamed(node, "AccumulateGrad") || !isNamed(*hook, "CppFunctionTensorPreHook");
  };
  if (!node.pre_hooks().empty() || !node.post_hooks().empty() || !node.retains_grad_hooks().empty() ||
      llvm::any_of(node.tensor_pre_hooks(), isUsers))
    return true;
  if (isNamed(node, "8autograd9generated"))
    return false;
  if (const auto *inPlace = dynamic_cast<const torch::autograd::CopySlices *>(&node))
    return inPlace->fn && runsUserCode(*inPlace->fn);
  return !isNamed(node, "AccumulateGrad") && !isNamed(node, "CopyBackwards");
}

bool isRegular(const Node &node) {
  if (!isNamed(node, "8autograd9generated")) { // A leaf, a copy or user code.
    const auto *inPlace = dynamic_cast<const torch::autograd::CopySlices *>(&node);
    return !inPlace || (inPlace->fn && isRegular(*inPlace->fn));
  }
  thread_local llvm::DenseMap<const void *, bool> known;
  const auto [entry, isNew] = known.try_emplace(&typeid(node));
  if (isNew) {
    const ir::OpInfo &info = ir::opInfoOfSpelling(llvm::StringRef(node.name()).rsplit("Backward").first);
    entry->second = info.family != ir::Family::None || info.has(ir::kAffineSizes) ||
                    info.has(ir::kMatrixUnits) || info.has(ir::kSlidesWindow) ||
                    info.has(ir::kUpdatesStatistics) || info.has(ir::kUnmarkedView);
  }
  return entry->second;
}

} // namespace

c10::IValue runForward(Interceptor &interceptor, Binding::Forward model, const runtime::Stack &inputs,
                       const StepOptions &options) {
  if (inputs.size() < options.targets)
    throw Failure("the batch has fewer inputs than the loss has targets",
                  "put the targets last in each batch");
  const AutocastScope autocast(interceptor.device().type(), options.amp);
  const auto targets = inputs.end() - static_cast<std::ptrdiff_t>(options.targets);
  const c10::IValue result = model({inputs.begin(), targets});
  interceptor.module.clear();
  return options.loss ? options.loss(result, {targets, inputs.end()}) : result;
}

at::Tensor lossIn(const c10::IValue &result) {
  const std::vector<at::Tensor> tensors = runtime::tensorsIn(result);
  const char *hint = "return the loss first, or name a criterion with --loss";
  if (tensors.empty() || !tensors.front().defined())
    throw Failure("the model returns no tensor to use as the loss", hint);
  const at::Tensor &loss = tensors.front();
  if (loss.numel() != 1 || !loss.is_floating_point())
    throw Failure(c10::str("the loss must be one floating-point number, but it is ", loss.scalar_type(),
                           " of shape ", loss.sizes()),
                  hint);
  if (!loss.requires_grad())
    throw Failure("the loss depends on no trainable parameter",
                  "check that parameters require gradients and that the model was not frozen");
  return loss;
}

Indices chooseSeeded(const std::vector<at::Tensor> &results, const Indices &wanted) {
  Indices chosen;
  for (size_t index : wanted)
    if (index < results.size() && requiresGradient(results[index]))
      chosen.push_back(index);
  if (const auto first = llvm::find_if(results, requiresGradient); chosen.empty() && first != results.end())
    chosen.push_back(first - results.begin());
  return chosen;
}

void requireGradientsLike(const runtime::Stack &copies, const runtime::Stack &originals) {
  const std::vector<at::Tensor> tensors = runtime::tensorsIn(copies);
  const std::vector<at::Tensor> given = runtime::tensorsIn(originals);
  for (size_t index = 0; index < tensors.size(); ++index)
    if (requiresGradient(given[index]))
      tensors[index].set_requires_grad(true);
}

/// A leaf that takes data of another type, as a callable's does between two runs, forgets its place in the
/// graph. So that is looked up at once.
struct BackwardPass::Edges {
  torch::autograd::edge_list results, leaves, inputs;
};

BackwardPass::BackwardPass(const std::vector<at::Tensor> &results, std::vector<at::Tensor> leaves,
                           const std::vector<at::Tensor> &inputs)
    : leaves(std::move(leaves)),
      edges(std::make_shared<Edges>(Edges{edgesOf(results), edgesOf(this->leaves), edgesOf(inputs)})) {}

std::vector<at::Tensor> BackwardPass::run(Interceptor &interceptor, std::vector<at::Tensor> gradients,
                                          const Indices &leftOut, Collect collect, bool keepsGraph) const {
  const AutocastScope noAutocast(interceptor.device().type(), std::nullopt);
  interceptor.phase = ir::Phase::Backward;
  torch::autograd::edge_list roots, wanted;
  std::vector<at::Tensor> seeds;
  for (size_t index = 0; index < gradients.size(); ++index) {
    if (gradients[index].defined()) {
      roots.push_back(edges->results[index]);
      if (interceptor.kept)
        interceptor.kept->track(gradients[index]);
      seeds.push_back(std::move(gradients[index]));
    }
  }
  llvm::copy_if(edges->inputs, std::back_inserter(wanted), std::mem_fn(&torch::autograd::Edge::is_valid));

  // A node may start a backward pass of its own, which reaches the same hooks. Only ours wants this leaf.
  const at::Tensor marker = unusedLeaf();
  const torch::autograd::Edge ours = torch::autograd::impl::gradient_edge(marker);

  std::vector<std::pair<at::Tensor, unsigned>> hooks;
  const auto unhook = llvm::make_scope_exit([&] {
    for (const auto &[leaf, position] : hooks)
      removeHook(leaf, position);
  });
  for (size_t index = 0; index < leaves.size(); ++index) {
    const at::Tensor &leaf = leaves[index];
    if (!edges->leaves[index].is_valid() || leaf.numel() == 0 || std::ranges::binary_search(leftOut, index))
      continue;
    wanted.push_back(edges->leaves[index]);
    hooks.emplace_back(leaf, leaf.register_hook([&, index](const at::Tensor &gradient) {
      if (!gradient.defined() || isNestedPass(ours))
        return gradient;
      const at::Tensor stored = WorkingCopies::narrow(leaf), given = gradient.to(stored.scalar_type());
      collect(index, given.layout() == c10::kStrided && sameOrder(leaf, given)
                         ? given
                         : stored.new_empty_strided(leaf.sizes(), leaf.strides()).copy_(given));
      // Autograd holds what a hook returns until backward ends, so it gets a tensor that costs no memory.
      return leaf.detach();
    }));
  }
  std::vector<at::Tensor> ofInputs(edges->inputs.size());
  if (roots.empty() || wanted.empty())
    return ofInputs;
  wanted.push_back(ours);
  const std::vector<at::Tensor> found = torch::autograd::Engine::get_default_engine().execute(
      roots, seeds, keepsGraph, /*create_graph=*/false, /*accumulate_grad=*/false, wanted);
  auto next = found.begin();
  for (size_t index = 0; index < ofInputs.size(); ++index)
    if (edges->inputs[index].is_valid())
      ofInputs[index] = *next++;
  for (at::Tensor &gradient : ofInputs)
    if (gradient.defined())
      gradient = twinOf(gradient); // So that it does not seem to be kept by the model.
  return ofInputs;
}

BackwardPass::Structure BackwardPass::structure(const Interceptor &interceptor) const {
  Structure found;
  llvm::DenseMap<Node *, int64_t> places;
  std::vector<Node *> nodes;
  const auto add = [&](const torch::autograd::edge_list &list) {
    found.numbers.push_back(std::ssize(list));
    for (const torch::autograd::Edge &edge : list) {
      const auto [place, isNew] = places.try_emplace(edge.function.get(), places.size());
      if (isNew && edge.is_valid())
        nodes.push_back(edge.function.get());
      found.numbers.insert(found.numbers.end(), {edge.is_valid() ? place->second : -1, edge.input_nr});
    }
  };
  for (const torch::autograd::edge_list *list : {&edges->leaves, &edges->inputs, &edges->results})
    add(*list);
  for (size_t next = 0; next < nodes.size(); ++next) {
    Node &node = *nodes[next];
    const bool isLeaf = node.sequence_nr() == UINT64_MAX;
    found.numbers.push_back(reinterpret_cast<intptr_t>(typeid(node).name()));
    found.numbers.push_back(
        isLeaf ? -1 : static_cast<int64_t>(node.sequence_nr()) - interceptor.firstSequenceNumber());
    found.hasUserCode |= runsUserCode(node);
    found.isRegular = found.isRegular && isRegular(node);
    add(node.next_edges());
  }
  return found;
}

} // namespace memopt::frontend
