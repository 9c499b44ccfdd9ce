#include "ir/Limits.h"
#include "ir/text/Syntax.h"
#include "ir/verify/Checks.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/MathExtras.h>

namespace memopt::ir::verifier {
namespace {

using llvm::Error;
using llvm::formatv;

bool withinLimit(Bytes size) { return size.count >= 0 && size.count <= limits::kBytes; }

/// The bytes of a view's elements, taking an empty dimension as 1 so that no partial product is larger.
uint64_t saturatedBytes(const Operand &view) {
  auto bytes = static_cast<uint64_t>(elementSize(view.dtype));
  for (int64_t size : view.sizes)
    bytes = llvm::SaturatingMultiply<uint64_t>(bytes, std::max<int64_t>(size, 1));
  return bytes;
}

/// The byte after a non-empty view's last element.
uint64_t saturatedEnd(const Operand &view) {
  uint64_t end = static_cast<uint64_t>(view.offset) + 1;
  for (size_t dim = 0; dim < view.sizes.size(); ++dim)
    end = llvm::SaturatingMultiplyAdd<uint64_t>(view.sizes[dim] - 1, view.strides[dim], end);
  return llvm::SaturatingMultiply<uint64_t>(end, elementSize(view.dtype));
}

bool isOnItsLane(const Node &node) {
  if (node.lane == Lane::Compute)
    return true;
  if (node.kind == NodeKind::Call)
    return (node.lane == Lane::Host && node.op == builtin::kUpdate) ||
           (node.lane == Lane::Collective && isCollective(node));
  return (node.kind != NodeKind::Prefetch || node.lane == Lane::ToDevice) &&
         (node.kind != NodeKind::Offload || node.lane == Lane::ToHost);
}

class StructureCheck {
public:
  explicit StructureCheck(Context &context)
      : context(context), graph(context.graph), firstUpdate(graph.buffers.size()) {}

  Error run() {
    for (size_t id = 0; id < graph.buffers.size(); ++id)
      if (Error error = checkBuffer(static_cast<BufferId>(id)))
        return error;
    context.labels.reserve(graph.nodes.size());
    for (const Node &node : graph.nodes) {
      if (Error error = checkLabel(node))
        return error;
      if (Error error = checkNode(node))
        return error;
    }
    return Error::success();
  }

private:
  bool exists(BufferId id) const { return id >= 0 && static_cast<size_t>(id) < graph.buffers.size(); }

  Error reject(BufferId id, const llvm::Twine &problem) const {
    return context.error(nullptr, context.name(id) + " " + problem);
  }

  Error checkBuffer(BufferId id) {
    const Buffer &buffer = graph.buffers[id];
    if (!withinLimit(buffer.size) || !withinLimit(buffer.resident.value_or(Bytes{})))
      return reject(id, formatv("must have a size and an offset from 0 to {0}", limits::kBytes));
    if ((bufferBytes += buffer.size.count) > limits::kTotalBytes)
      return reject(id, formatv("takes the total size of the buffers above {0} bytes", limits::kTotalBytes));
    if (buffer.role == Role::HostValue && buffer.size.count != 0)
      return reject(id, "is a host value, so its size must be 0");
    if (buffer.format && buffer.role != Role::Parameter)
      return reject(id, "has a weight format but is no parameter");
    if (buffer.resident && (buffer.role == Role::Input || buffer.role == Role::Output))
      return reject(id, "is an input or an output, so it cannot be resident");
    if (buffer.onDisk && buffer.role != Role::Parameter && buffer.role != Role::OptimizerState)
      return reject(id, "is on the disk, which holds only parameters and optimizer state");
    if (buffer.resident && buffer.size.count == 0)
      return reject(id, "has size 0, so it cannot be resident");
    if (buffer.part)
      return checkPart(id, *buffer.part);
    return buffer.copyOf ? checkCopy(id, *buffer.copyOf) : Error::success();
  }

  Error checkPart(BufferId id, Part part) const {
    const Buffer &buffer = graph.buffers[id];
    if ((buffer.role != Role::Parameter && buffer.role != Role::Gradient) || buffer.copyOf)
      return reject(id, "is a part, so it must be a chunk's weights or gradients");
    if (!withinLimit(part.offset) || !withinLimit(part.wholeSize) || aligned(part.offset) != part.offset ||
        buffer.size == Bytes{})
      return reject(id, formatv("must have a size, and start at a multiple of {0}", kAlignment.count));
    const auto follows = [&](BufferId next) {
      if (!exists(next - 1) || !exists(next))
        return false;
      const Buffer &before = graph.buffers[next - 1], &after = graph.buffers[next];
      return before.part && after.part && before.part->offset + before.size == after.part->offset &&
             withinLimit(after.resident.value_or(Bytes{})) && before.whole() == after.whole();
    };
    if ((part.offset > Bytes{} && !follows(id)) ||
        (part.offset + buffer.size != part.wholeSize && !follows(id + 1)))
      return reject(id, "is a part, so its neighbours must be the rest of the whole, with the same home");
    return Error::success();
  }

  Error checkCopy(BufferId id, BufferId original) const {
    const Buffer &copy = graph.buffers[id];
    if (!exists(original) || graph.buffers[original].copyOf)
      return reject(id, "must be a copy of a buffer that is no copy itself");
    if (copy.size != graph.buffers[original].size)
      return reject(id, "differs in size from " + context.name(original) + ", of which it is a copy");
    if (!isTransient(copy.role) && copy.role != Role::Gradient)
      return reject(id, "is a copy, so it cannot be state, an input or an output");
    return Error::success();
  }

  Error checkLabel(const Node &node) {
    if (node.id < 0 || node.id >= graph.nextId || node.id > limits::kLabel)
      return context.error(&node, formatv("label #{0} is out of range", node.id));
    const auto [entry, fresh] = context.labels.try_emplace(node.id, &node);
    if (!fresh)
      return context.error(&node, formatv("label #{0} is used twice", node.id), entry->second,
                           "first used here");
    return Error::success();
  }

  Error checkNode(const Node &node) {
    const bool call = node.kind == NodeKind::Call, wait = node.kind == NodeKind::Wait;
    if ((!call && !(node.op.empty() && node.operands.empty() && node.arguments.empty())) ||
        ((call || wait) && node.buffer != -1) || (!wait && node.target != -1) ||
        (node.kind != NodeKind::Alloc && node.offset))
      return context.error(&node, "the node has a field that belongs to another kind of node");
    if (!isOnItsLane(node))
      return context.error(&node, formatv("this {0} cannot run on the {1} lane",
                                          syntax::spell(syntax::kNodeKinds, node.kind),
                                          syntax::spell(syntax::kLanes, node.lane)));
    if (call)
      return checkCall(node);
    if (wait)
      return checkWait(node);
    if (!exists(node.buffer))
      return context.error(&node, formatv("there is no buffer {0}", node.buffer));
    if (graph.buffers[node.buffer].size.count == 0)
      return context.error(&node,
                           context.name(node.buffer) + " has size 0, so it is never placed, moved or freed");
    if (!withinLimit(node.offset.value_or(Bytes{})))
      return context.error(&node, formatv("an offset must be from 0 to {0}", limits::kBytes));
    return Error::success();
  }

  Error checkWait(const Node &node) const {
    const Node *target = context.findEarlier(node.target, node);
    if (!target)
      return context.error(&node, formatv("waits for #{0}, which is no earlier node", node.target));
    if (target->kind != NodeKind::Call && target->kind != NodeKind::Prefetch &&
        target->kind != NodeKind::Offload)
      return context.error(&node, "only a call or a copy can be waited for", target, "this is neither");
    return Error::success();
  }

  Error checkCall(const Node &node) {
    if (node.op.empty())
      return context.error(&node, "the call names no operator");
    if (!(node.time.count() >= 0 && node.time.count() <= limits::kSeconds))
      return context.error(&node,
                           formatv("a call's time must be from 0 to {0:f0} seconds", limits::kSeconds));
    for (const Operand &operand : node.operands)
      if (Error error = checkView(node, operand))
        return error;
    for (const Operand &operand : node.operands)
      if (node.lane == Lane::Host && graph.buffers[operand.buffer].onDisk)
        return context.error(&node, "the host cannot use " + context.name(operand.buffer) +
                                        ", which is on the disk");
    if (Error error = checkArguments(node, node.arguments, 0))
      return error;
    if (node.op == builtin::kUpdate)
      return checkUpdate(node);
    return node.deferred ? context.error(&node, "only an update can be deferred") : Error::success();
  }

  Error checkView(const Node &node, const Operand &view) {
    if (!exists(view.buffer))
      return context.error(&node, formatv("there is no buffer {0}", view.buffer));
    const auto rejectView = [&](const llvm::Twine &problem) {
      return context.error(&node, "a view of " + context.name(view.buffer) + " " + problem);
    };
    const auto negative = [](int64_t value) { return value < 0; };
    if (view.sizes.size() != view.strides.size())
      return rejectView(formatv("has {0} sizes but {1} strides", view.sizes.size(), view.strides.size()));
    if (llvm::any_of(view.sizes, negative) || llvm::any_of(view.strides, negative) || view.offset < 0)
      return rejectView("has a negative size, stride or offset");
    const uint64_t bytes = saturatedBytes(view);
    if (view.sizes.size() > limits::kRank || bytes > limits::kBytes || view.offset > limits::kBytes)
      return rejectView("is too large");
    if ((viewBytes += static_cast<int64_t>(bytes)) > limits::kTotalBytes)
      return rejectView(formatv("takes the total size of the views above {0} bytes", limits::kTotalBytes));
    const Buffer &buffer = graph.buffers[view.buffer];
    // A host value's elements lie outside the arena, so its size of 0 does not bound them.
    if (buffer.role == Role::HostValue || llvm::is_contained(view.sizes, 0))
      return Error::success();
    if (const uint64_t end = saturatedEnd(view); end > static_cast<uint64_t>(buffer.size.count))
      return rejectView(formatv("ends at byte {0}, but the buffer has {1}", end, buffer.size.count));
    return Error::success();
  }

  Error checkArguments(const Node &node, const std::vector<Argument> &arguments, int depth) const {
    if (depth > limits::kListDepth)
      return context.error(&node, formatv("lists may nest at most {0} deep", limits::kListDepth));
    for (const Argument &argument : arguments) {
      if (argument.kind == Argument::Kind::Operand &&
          (argument.integer < 0 || argument.integer >= std::ssize(node.operands)))
        return context.error(&node, formatv("argument ${0} names no operand of the call", argument.integer));
      if (argument.kind == Argument::Kind::List)
        if (Error error = checkArguments(node, argument.items, depth + 1))
          return error;
    }
    return Error::success();
  }

  Error checkUpdate(const Node &node) {
    if (node.operands.empty())
      return context.error(&node, "an update needs its chunk as its first operand");
    const BufferId chunk = node.operands.front().buffer;
    const Node *&first = firstUpdate[chunk];
    if (!first)
      first = &node;
    if (first->lane != node.lane || first->deferred != node.deferred)
      return context.error(
          &node, "the updates of " + context.name(chunk) + " must share a lane and be all deferred or none",
          first, "this one differs");
    return Error::success();
  }

  Context &context;
  const Graph &graph;
  std::vector<const Node *> firstUpdate; ///< Per chunk.
  int64_t bufferBytes = 0, viewBytes = 0;
};

} // namespace

Error checkStructure(Context &context) { return StructureCheck(context).run(); }

} // namespace memopt::ir::verifier
