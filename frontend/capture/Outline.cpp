#include "frontend/capture/Outline.h"

#include "ir/fusion/Program.h"
#include "runtime/Operators.h"

#include <ATen/core/function_schema.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringMap.h>
#include <llvm/Support/xxhash.h>

#include <bit>
#include <charconv>

namespace memopt::frontend {
namespace {

using namespace ir;
using Kind = Argument::Kind;

uint64_t hashOf(llvm::ArrayRef<int64_t> values) {
  return llvm::xxHash64({reinterpret_cast<const char *>(values.data()), values.size() * sizeof(int64_t)});
}

bool isTensorNumber(const Argument &argument) {
  return argument.kind == Kind::Number || argument.kind == Kind::Wrapped;
}

bool holdsInteger(const Argument &argument) {
  return argument.kind == Kind::Int || (isTensorNumber(argument) && !isFloating(argument.dtype));
}

/// As the count that a mean divides by. Zero has a sign, so it stays as it is.
bool holdsWholeReal(const Argument &argument) {
  constexpr double kExactUpTo = 0x1p53;
  return (argument.kind == Kind::Float || (isTensorNumber(argument) && isFloating(argument.dtype))) &&
         argument.real != 0 && std::abs(argument.real) < kExactUpTo &&
         argument.real == std::trunc(argument.real);
}

/// Calls `visit` with each stretch of a fused program's text, and the number that follows it, if any.
template <class Visit> void splitAtNumbers(llvm::StringRef text, Visit visit) {
  while (!text.empty()) {
    const char *digits = llvm::find_if(text, llvm::isDigit);
    int64_t number = 0;
    const char *end = std::from_chars(digits, text.end(), number).ptr;
    visit(text.take_front(digits - text.begin()), digits == end ? std::nullopt : std::optional(number));
    text = text.drop_front(end - text.begin());
  }
}

/// The places of the arguments that name dimensions.
llvm::ArrayRef<size_t> dimensionArguments(const Node &call) {
  thread_local llvm::StringMap<llvm::SmallVector<size_t, 2>> byOperator;
  if (!call.op.starts_with("aten."))
    return {};
  const auto [entry, isNew] = byOperator.try_emplace(call.op);
  if (isNew)
    for (const auto &formal : llvm::enumerate(runtime::Operator(call.op).schema().arguments()))
      if (formal.value().name().starts_with("dim"))
        entry->second.push_back(formal.index());
  return entry->second;
}

void addArguments(Outliner &out, const std::vector<Argument> &arguments, bool isFused) {
  out.addStructure(std::ssize(arguments));
  for (const Argument &argument : arguments) {
    const bool isWhole = holdsWholeReal(argument);
    out.addStructure(static_cast<int64_t>(argument.kind) << 16 | static_cast<int64_t>(argument.dtype) << 8 |
                     isWhole);
    if (isWhole || holdsInteger(argument)) {
      out.addNumber(isWhole ? static_cast<int64_t>(argument.real) : argument.integer);
    } else if (argument.kind == Kind::List) {
      addArguments(out, argument.items, isFused);
    } else if (argument.kind == Kind::String && isFused) {
      std::string words;
      splitAtNumbers(argument.text, [&](llvm::StringRef before, std::optional<int64_t> number) {
        words.append(before.begin(), before.end());
        if (number) {
          words += '#';
          out.addNumber(*number);
        }
      });
      out.addText(words);
    } else if (argument.kind == Kind::String) {
      out.addText(argument.text);
    } else if (argument.kind != Kind::None) {
      out.addStructure({argument.integer, std::bit_cast<int64_t>(argument.real)});
    }
  }
}

void fillArguments(Filler &in, std::vector<Argument> &arguments, bool isFused) {
  for (Argument &argument : arguments) {
    if (holdsWholeReal(argument)) {
      argument.real = static_cast<double>(in.take());
    } else if (holdsInteger(argument)) {
      argument.integer = in.take();
    } else if (argument.kind == Kind::List) {
      fillArguments(in, argument.items, isFused);
    } else if (argument.kind == Kind::String && isFused) {
      std::string text;
      text.reserve(argument.text.size() + argument.text.size() / 4);
      splitAtNumbers(argument.text, [&](llvm::StringRef before, std::optional<int64_t> number) {
        text.append(before.begin(), before.end());
        if (number)
          text += std::to_string(in.take());
      });
      argument.text = std::move(text);
    }
  }
}

} // namespace

std::string Outline::key() const {
  return llvm::utohexstr(structure) + '-' + llvm::utohexstr(hashOf(numbers));
}

void Outliner::addText(llvm::StringRef text) {
  structure.push_back(std::bit_cast<int64_t>(llvm::xxHash64(text)));
}

void Outliner::add(const Operand &view) {
  addStructure({view.buffer, static_cast<int64_t>(view.access) << 8 | static_cast<int64_t>(view.dtype),
                view.result, std::ssize(view.sizes)});
  for (const auto [size, stride] : llvm::zip(view.sizes, view.strides)) {
    structure.push_back(std::min<int64_t>(size, 2));
    numbers.push_back(size);
    numbers.push_back(stride);
  }
  numbers.push_back(view.offset);
}

void Outliner::add(const Node &call) {
  addText(call.op);
  addStructure({static_cast<int64_t>(call.phase), call.gradMode, call.draw, std::ssize(call.flags)});
  for (const auto &[name, value] : call.flags) {
    addText(name);
    addStructure(value);
  }
  addArguments(*this, call.arguments, call.op == fusion::kOperator);
  for (size_t place : dimensionArguments(call)) {
    const Argument &named = call.arguments.at(place);
    addStructure(named.integer);
    for (const Argument &item : named.items)
      addStructure(item.integer);
  }
  for (const Operand &view : call.operands)
    if (view.access != Access::Workspace)
      add(view);
  addStructure(-1);
}

void Outliner::add(const Graph &graph, size_t firstBuffer, size_t firstCall) {
  addStructure({std::ssize(graph.buffers), std::ssize(graph.nodes)});
  for (const Buffer &buffer : llvm::drop_begin(graph.buffers, firstBuffer)) {
    structure.push_back(static_cast<int64_t>(buffer.role));
    if (!buffer.name.empty() && buffer.role != Role::Constant)
      addText(buffer.name);
    numbers.push_back(buffer.size.count);
  }
  for (const Node &call : llvm::drop_begin(graph.nodes, firstCall))
    add(call);
}

Outline Outliner::finish() { return {hashOf(structure), std::move(numbers)}; }

int64_t Filler::take() { return std::exchange(rest, rest.drop_front()).front(); }

void Filler::fill(Operand &view) {
  for (auto [size, stride] : llvm::zip(view.sizes, view.strides)) {
    size = take();
    stride = take();
  }
  view.offset = take();
}

void Filler::fill(Graph &graph) {
  for (Buffer &buffer : graph.buffers)
    buffer.size = {take()};
  for (Node &call : graph.nodes) {
    fillArguments(*this, call.arguments, call.op == fusion::kOperator);
    for (Operand &view : call.operands)
      if (view.access != Access::Workspace)
        fill(view);
  }
}

} // namespace memopt::frontend
