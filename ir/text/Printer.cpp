#include "ir/text/Syntax.h"
#include "ir/text/Text.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringSet.h>

#include <bit>
#include <charconv>
#include <cmath>
#include <limits>

namespace memopt::ir {
namespace {

using namespace syntax;

class Printer {
public:
  Printer(const Graph &graph, llvm::raw_ostream &out) : graph(graph), out(out) {
    llvm::StringSet<> taken;
    for (const Buffer &buffer : graph.buffers)
      goesByName.push_back(isIdentifier(buffer.name) && taken.insert(buffer.name).second);
  }

  void printGraph() {
    out << "mir " << kFormatVersion << "\ngraph @";
    printName(graph.name);
    if (graph.budget)
      out << " budget=" << graph.budget->count;
    out << " {\n";
    for (size_t id = 0; id < graph.buffers.size(); ++id)
      printBuffer(static_cast<BufferId>(id));
    if (!graph.buffers.empty() && !graph.nodes.empty())
      out << '\n';
    for (const Node &node : graph.nodes)
      printNode(node);
    out << "}\n";
  }

private:
  /// A broken graph prints too, since that is when a dump is most wanted.
  bool exists(BufferId id) const { return id >= 0 && static_cast<size_t>(id) < graph.buffers.size(); }

  void printString(llvm::StringRef text) { out << '"' << escaped(text) << '"'; }

  void printName(llvm::StringRef name) {
    if (isIdentifier(name))
      out << name;
    else
      printString(name);
  }

  void printReal(double value) {
    if (std::isnan(value)) {
      const auto bits = std::bit_cast<uint64_t>(value);
      out << "nan";
      if (bits != std::bit_cast<uint64_t>(std::numeric_limits<double>::quiet_NaN()))
        out << "(0x" << llvm::utohexstr(bits) << ')';
      return;
    }
    std::array<char, 32> digits{};
    const char *end = std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr;
    const llvm::StringRef text(digits.data(), end - digits.data());
    out << text;
    if (text.find_first_not_of("-0123456789") == llvm::StringRef::npos)
      out << ".0";
  }

  void printShape(const Shape &shape) {
    out << '[';
    llvm::interleave(shape, out, ",");
    out << ']';
  }

  void printReference(BufferId id) {
    if (exists(id) && goesByName[id])
      out << '%' << graph.buffers[id].name;
    else
      out << '%' << id;
  }

  void printBuffer(BufferId id) {
    const Buffer &buffer = graph.buffers[id];
    out << "  ";
    printReference(id);
    out << " = " << spell(kRoles, buffer.role) << ' ' << buffer.size.count;
    if (!goesByName[id] && !buffer.name.empty()) {
      out << " name=";
      printString(buffer.name);
    }
    if (buffer.format)
      out << " format=" << spell(kFormats, *buffer.format);
    if (buffer.onDisk)
      out << " home=disk";
    if (buffer.part)
      out << " part=[" << buffer.part->offset.count << ',' << buffer.part->wholeSize.count << ']';
    if (buffer.resident)
      out << " resident=" << buffer.resident->count;
    if (buffer.copyOf) {
      out << " copy_of=";
      printReference(*buffer.copyOf);
    }
    out << '\n';
  }

  void printOperand(const Operand &operand) {
    if (operand.access != Access::Read)
      out << spell(kAccesses, operand.access) << ' ';
    printReference(operand.buffer);
    out << '@' << operand.version;
    const bool whole =
        exists(operand.buffer) && operand.sizes.size() == 1 &&
        operand.sizes[0] == graph.buffers[operand.buffer].size.count / elementSize(operand.dtype);
    if (!whole || operand.dtype != DType::U8)
      out << ' ' << spell(kDTypes, operand.dtype);
    if (!whole)
      printShape(operand.sizes);
    if (operand.strides != contiguousStrides(operand.sizes)) {
      out << " strides=";
      printShape(operand.strides);
    }
    if (operand.offset != 0)
      out << " offset=" << operand.offset;
    if (operand.result != -1)
      out << " result=" << operand.result;
    if (operand.request != -1)
      out << " request=" << operand.request;
  }

  void printHostTensor(const Argument &argument) {
    out << '(' << spell(kDTypes, argument.dtype);
    if (argument.kind != Argument::Kind::Empty) {
      out << ", ";
      if (isFloating(argument.dtype))
        printReal(argument.real);
      else
        out << argument.integer;
    }
    out << ')';
  }

  void printArguments(const std::vector<Argument> &arguments) {
    llvm::interleaveComma(arguments, out, [this](const Argument &argument) { printArgument(argument); });
  }

  void printArgument(const Argument &argument) {
    using Kind = Argument::Kind;
    switch (argument.kind) {
    case Kind::Bool:
      out << (argument.integer != 0 ? "true" : "false");
      break;
    case Kind::Int:
      out << argument.integer;
      break;
    case Kind::Float:
      printReal(argument.real);
      break;
    case Kind::String:
      printString(argument.text);
      break;
    case Kind::List:
      out << '[';
      printArguments(argument.items);
      out << ']';
      break;
    case Kind::Operand:
      out << '$' << argument.integer;
      break;
    default:
      out << llvm::find_if(kArgumentWords, [&](const auto &word) {
               return word.first == argument.kind;
             })->second;
      if (argument.kind >= Kind::Empty)
        printHostTensor(argument);
    }
  }

  void printCall(const Node &node) {
    printName(node.op);
    out << '(';
    llvm::interleaveComma(node.operands, out, [this](const Operand &operand) { printOperand(operand); });
    out << ')';
    if (!node.arguments.empty()) {
      out << " args(";
      printArguments(node.arguments);
      out << ')';
    }
  }

  void printAttributes(const Node &node) {
    if (node.offset)
      out << " offset=" << node.offset->count;
    if (node.lane != Lane::Compute)
      out << " lane=" << spell(kLanes, node.lane);
    if (node.phase != Phase::Forward)
      out << " phase=" << spell(kPhases, node.phase);
    if (node.deferred)
      out << " deferred";
    if (node.replays)
      out << " replays=#" << *node.replays;
    if (node.draw != -1)
      out << " draw=" << node.draw;
    if (node.sequence != -1)
      out << " sequence=" << node.sequence;
    if (node.gradMode)
      out << " grad_mode";
    if (node.syncs)
      out << " syncs";
    if (!node.module.empty()) {
      out << " module=";
      printString(node.module);
    }
    if (std::bit_cast<uint64_t>(node.time.count()) != 0) {
      out << " time=";
      printReal(node.time.count());
    }
  }

  void printNumbers(const char *title, const std::map<std::string, int64_t> &numbers) {
    if (numbers.empty())
      return;
    out << ' ' << title << '(';
    llvm::interleaveComma(numbers, out, [this](const auto &entry) {
      printName(entry.first);
      out << '=' << entry.second;
    });
    out << ')';
  }

  void printNode(const Node &node) {
    out << "  #" << node.id << ' ';
    if (node.kind == NodeKind::Call) {
      printCall(node);
    } else if (node.kind == NodeKind::Wait) {
      out << "wait #" << node.target;
    } else {
      out << spell(kNodeKinds, node.kind) << ' ';
      printReference(node.buffer);
    }
    printAttributes(node);
    printNumbers("flags", node.flags);
    printNumbers("notes", node.notes);
    out << '\n';
  }

  const Graph &graph;
  llvm::raw_ostream &out;
  std::vector<bool> goesByName; ///< Otherwise the buffer goes by its index.
};

} // namespace

const char *nameOf(Phase phase) { return spell(kPhases, phase); }

const char *shownPhaseOf(const Node &call) { return call.replays ? "recompute" : nameOf(call.phase); }

std::string print(const Graph &graph) {
  std::string text;
  llvm::raw_string_ostream out(text);
  out.SetBuffered();
  Printer(graph, out).printGraph();
  out.flush();
  return text;
}

} // namespace memopt::ir
