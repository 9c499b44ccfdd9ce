#include "ir/Editing.h"

#include "ir/RowLookup.h"
#include "ir/fusion/Program.h"
#include "ir/ops/Experts.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/SmallSet.h>

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>

namespace memopt::ir {

using Kind = Argument::Kind;

std::optional<int64_t> integerArgument(const Node &call, size_t index) {
  if (index >= call.arguments.size() ||
      (call.arguments[index].kind != Kind::Int && call.arguments[index].kind != Kind::Bool))
    return std::nullopt;
  return call.arguments[index].integer;
}

std::optional<double> numberOf(const Argument &argument) {
  const bool isTensor = argument.kind == Kind::Number || argument.kind == Kind::Wrapped;
  if (argument.kind == Kind::Float || (isTensor && isFloating(argument.dtype)))
    return argument.real;
  if (argument.kind == Kind::Int || argument.kind == Kind::Bool || (isTensor && isIntegral(argument.dtype)))
    return static_cast<double>(argument.integer);
  return std::nullopt;
}

Argument integer(int64_t value) { return {.kind = Kind::Int, .integer = value}; }

Argument integers(llvm::ArrayRef<int64_t> values) {
  Argument list{.kind = Kind::List};
  for (int64_t value : values)
    list.items.push_back(integer(value));
  return list;
}

Argument operandAt(size_t index) { return {.kind = Kind::Operand, .integer = static_cast<int64_t>(index)}; }

Argument dtypeArgument(DType dtype) {
  // LibTorch's numbers, in the order of `DType`. Its file formats hold them, so they do not change.
  constexpr std::array kNumbers{11, 0, 1, 2, 3, 4, 5, 15, 6, 7, 9, 10, 27, 28, 29, 8, 24, 23, 26, 25, 44, 45};
  return integer(kNumbers[static_cast<size_t>(dtype)]);
}

std::vector<Argument> castArguments(DType dtype) {
  return {operandAt(0), dtypeArgument(dtype), {}, {}, {}, {.kind = Kind::Bool}, {}};
}

void appendKey(std::string &key, llvm::ArrayRef<int64_t> numbers) {
  key.append(reinterpret_cast<const char *>(numbers.data()), numbers.size() * sizeof(int64_t));
}

void appendKey(std::string &key, const std::vector<Argument> &arguments) {
  for (const Argument &argument : arguments) {
    key += static_cast<char>(argument.kind);
    if (argument.kind == Kind::None)
      continue;
    const auto count = static_cast<int64_t>(argument.text.size() + argument.items.size());
    appendKey(key, {count << 8 | static_cast<int64_t>(argument.dtype), argument.integer,
                    std::bit_cast<int64_t>(argument.real)});
    key += argument.text;
    appendKey(key, argument.items);
  }
}

void addWorkspace(Graph &graph, Node &call, Bytes size) {
  call.operands.push_back(
      flatView(graph.addBuffer({size, Role::Temporary}), Access::Workspace, DType::U8, size.count));
  call.operands.back().version = 1;
}

Bytes workspaceOf(const Graph &graph, const Node &call) {
  const bool has = !call.operands.empty() && call.operands.back().access == Access::Workspace;
  return has ? graph.buffers[call.operands.back().buffer].size : Bytes{};
}

Node callLike(const Node &origin, std::string op, std::vector<Argument> arguments) {
  return {.location = origin.location,
          .op = std::move(op),
          .arguments = std::move(arguments),
          .phase = origin.phase,
          .module = origin.module,
          .sequence = origin.sequence,
          .flags = origin.flags};
}

Operand asArgument(Operand view, Access access) {
  view.access = access;
  view.result = view.request = -1;
  return view;
}

Operand freshLike(Graph &graph, Operand like, DType dtype, Phase phase) {
  llvm::SmallVector<size_t, 4> order(like.sizes.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (!llvm::is_contained(like.strides, 0))
    std::ranges::stable_sort(order, {}, [&](size_t dim) { return like.strides[dim]; });
  int64_t count = 1;
  for (size_t dim : order)
    like.strides[dim] = std::exchange(count, count * like.sizes[dim]);
  like.dtype = dtype;
  like.offset = 0;
  const std::optional<double> growth = graph.buffers[like.buffer].growth;
  like.buffer = addTransient(graph, {count * elementSize(dtype)}, phase);
  graph.buffers[like.buffer].growth = growth;
  return like;
}

Operand appendCall(Graph &graph, const Node &origin, std::string op, llvm::ArrayRef<Operand> reads,
                   std::vector<Argument> arguments, const Operand &result) {
  Node node = callLike(origin, std::move(op), std::move(arguments));
  for (const Operand &view : reads)
    node.operands.push_back(asArgument(view));
  node.operands.emplace_back(asArgument(result, Access::Define)).result = 0;
  graph.append(std::move(node));
  return asArgument(result);
}

void appendInPlace(Graph &graph, const Node &origin, std::string op, const Operand &target,
                   llvm::ArrayRef<Operand> reads, std::vector<Argument> arguments) {
  Node node = callLike(origin, std::move(op), std::move(arguments));
  node.operands.push_back(asArgument(target, Access::Write));
  for (const Operand &view : reads)
    node.operands.push_back(asArgument(view));
  graph.append(std::move(node));
}

void appendEmpty(Graph &graph, const Node &origin, const Operand &result) {
  appendCall(graph, origin, "aten.empty_strided", {},
             {integers(result.sizes),
              integers(result.strides),
              dtypeArgument(result.dtype),
              {},
              {.kind = Kind::Device},
              {}},
             result);
}

void appendCopy(Graph &graph, const Node &origin, const Operand &to, const Operand &from) {
  appendInPlace(graph, origin, "aten.copy_", to, {from}, {operandAt(0), operandAt(1), {.kind = Kind::Bool}});
}

bool is16Bit(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }

bool isTransient(const Buffer &buffer) {
  return buffer.role == Role::Activation || buffer.role == Role::Temporary;
}

bool sameLayout(const Operand &a, const Operand &b) {
  if (a.sizes != b.sizes || a.offset != b.offset)
    return false;
  for (size_t dim = 0; dim < a.sizes.size(); ++dim)
    if (a.sizes[dim] > 1 && a.strides[dim] != b.strides[dim])
      return elementCount(a) == 0;
  return true;
}

bool isRowMajor(const Operand &view) {
  int64_t stride = 1;
  for (size_t dim = view.sizes.size(); dim-- > 0; stride *= view.sizes[dim])
    if (view.sizes[dim] != 1 && view.strides[dim] != stride)
      return elementCount(view) == 0;
  return true;
}

bool coversBuffer(const Graph &graph, const Operand &view) {
  llvm::SmallVector<std::pair<int64_t, int64_t>, 4> dims;
  for (size_t dim = 0; dim < view.sizes.size(); ++dim)
    if (view.sizes[dim] != 1)
      dims.emplace_back(view.strides[dim], view.sizes[dim]);
  llvm::sort(dims);
  int64_t count = 1;
  for (const auto &[stride, size] : dims)
    if (stride != std::exchange(count, count * size))
      return false;
  return view.offset == 0 && count > 0 &&
         count * elementSize(view.dtype) == graph.buffers[view.buffer].size.count;
}

bool isNative(const Node &call) {
  constexpr llvm::StringLiteral kOwn[] = {fusion::kOperator, kDecodeWeights, kLookUpRows, kReadBounds,
                                          kMultiplyGroups};
  return !atenName(call).empty() || isBuiltin(call) || llvm::is_contained(kOwn, call.op);
}

const Operand *soleResult(const Node &call) {
  const Operand *result = nullptr;
  for (const Operand &operand : call.operands) {
    if (operand.access == Access::Read || operand.access == Access::Workspace)
      continue;
    if (result || operand.access != Access::Define || operand.result < 0)
      return nullptr;
    result = &operand;
  }
  return call.draw < 0 ? result : nullptr;
}

Bytes roomOf(const Graph &graph, const Node &call) {
  llvm::SmallSet<BufferId, 8> seen;
  Bytes room;
  for (const Operand &operand : call.operands)
    if (seen.insert(operand.buffer).second)
      room += aligned(graph.buffers[operand.buffer].nominalSize());
  return room;
}

std::vector<Users> findUsers(const Graph &graph) {
  std::vector<Users> users(graph.buffers.size());
  for (size_t position = 0; position < graph.nodes.size(); ++position) {
    const auto add = [position](auto &list) {
      if (list.empty() || list.back() != position)
        list.push_back(position);
    };
    for (const Operand &operand : graph.nodes[position].operands) {
      add(users[operand.buffer].all);
      if (operand.changes())
        add(users[operand.buffer].writers);
    }
  }
  return users;
}

void replaceBuffer(Graph &graph, std::vector<Users> &users, BufferId from, BufferId to) {
  for (size_t position : users[from].all)
    for (Operand &operand : graph.nodes[position].operands)
      if (operand.buffer == from)
        operand.buffer = to;
  const auto merge = [](auto &into, auto &rest) {
    if (rest.empty())
      return;
    // A buffer that takes over many others has many users, and the new ones mostly come last.
    const auto inOrder = llvm::lower_bound(into, rest.front()) - into.begin();
    llvm::append_range(into, rest);
    std::inplace_merge(into.begin() + inOrder, into.end() - rest.size(), into.end());
    into.erase(std::unique(into.begin() + inOrder, into.end()), into.end());
    rest.clear();
  };
  merge(users[to].all, users[from].all);
  merge(users[to].writers, users[from].writers);
}

} // namespace memopt::ir
