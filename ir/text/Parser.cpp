#include "ir/Limits.h"
#include "ir/text/Scanner.h"
#include "ir/text/Syntax.h"
#include "ir/text/Text.h"
#include "support/Failure.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringMap.h>
#include <llvm/Support/FormatVariadic.h>

namespace memopt::ir {
namespace {

using namespace syntax;

class Parser {
public:
  Parser(llvm::StringRef text, llvm::StringRef fileName) : in(text, fileName) {}

  llvm::Expected<Graph> run() {
    parseHeader();
    while (in.ok() && !in.accept("}")) {
      countItem();
      if (in.at("%"))
        parseBuffer();
      else
        parseNode();
      in.expectLineEnd();
    }
    in.skipLineEnds();
    if (!in.at(Token::Kind::End))
      in.failExpected("the end of the file after the graph");
    for (const auto &[copy, original] : copies)
      graph.buffers[copy].copyOf = lookUp(original);
    labelNodes();
    if (llvm::Error error = in.takeError())
      return error;
    return std::move(graph);
  }

private:
  void countItem() {
    if (++items > limits::kTextItems)
      in.fail(in.peek().location,
              llvm::formatv("a file may hold at most {0} buffers, nodes, operands, arguments and notes",
                            limits::kTextItems));
  }

  /// Parses comma-separated items, and then `close`.
  void parseList(llvm::StringRef close, llvm::function_ref<void()> parseItem) {
    if (in.accept(close))
      return;
    do
      parseItem();
    while (in.accept(","));
    if (!in.accept(close))
      in.failExpected("',' or '" + close + "'");
  }

  /// Parses the words that follow, each with `parseOne`, which returns false for one that it does not know.
  void parseAttributes(llvm::StringRef owner, llvm::function_ref<bool()> parseOne) {
    llvm::SmallVector<llvm::StringRef, 16> seen;
    while (in.at(Token::Kind::Word)) {
      const Token key = in.peek();
      if (llvm::is_contained(seen, key.text))
        return in.fail(key.location, "'" + key.text + "' is given twice");
      seen.push_back(key.text);
      if (!parseOne())
        return in.failExpected("an attribute of " + owner);
    }
  }

  Bytes readBytes(llvm::StringRef what) { return {in.readInteger(what, 0, limits::kBytes)}; }

  int32_t readPlace() {
    return static_cast<int32_t>(in.readInteger("a place", -1, std::numeric_limits<int32_t>::max()));
  }

  NodeId readLabel() {
    in.expect("#");
    return static_cast<NodeId>(in.readInteger("a label", 0, limits::kLabel));
  }

  DType readDType() { return in.readOneOf<DType>(kDTypes, "an element type"); }

  void parseHeader() {
    in.skipLineEnds();
    if (!in.accept("mir"))
      return in.failExpected(llvm::formatv("'mir {0}', with which a .mir file starts", kFormatVersion));
    const Location location = in.peek().location;
    const int64_t version = in.readInteger("a format version", 1);
    if (version > kFormatVersion)
      return in.fail(location, llvm::formatv("the file has format version {0}, but this mem-opt reads only "
                                             "up to {1}\nhint: upgrade mem-opt, or write the file again "
                                             "with this one",
                                             version, kFormatVersion));
    in.expectLineEnd();
    in.expect("graph");
    if (in.accept("@"))
      graph.name = in.readName("the graph's name");
    if (in.acceptKey("budget"))
      graph.budget = Bytes{in.readInteger("a budget in bytes", 0)};
    in.expect("{");
    in.skipLineEnds();
  }

  Token readReference() {
    const Location location = in.peek().location;
    in.expect("%");
    if (!isIdentifier(in.peek().text) && !in.atInteger())
      in.failExpected("a buffer's name or number");
    Token reference = in.take();
    reference.location = location;
    return reference;
  }

  BufferId lookUp(const Token &reference) {
    const auto found = buffers.find(reference.text);
    if (found != buffers.end())
      return found->second;
    in.fail(reference.location, "%" + reference.text + " is not declared");
    return -1;
  }

  void parseBuffer() {
    const Token reference = readReference();
    const auto id = static_cast<BufferId>(graph.buffers.size());
    if (!buffers.try_emplace(reference.text, id).second)
      in.fail(reference.location, "%" + reference.text + " is declared twice");
    Buffer &buffer = graph.buffers.emplace_back();
    versions.push_back(0);
    if (isIdentifier(reference.text))
      buffer.name = reference.text;
    in.expect("=");
    buffer.role = in.readOneOf<Role>(kRoles, "a role");
    buffer.size = readBytes("a size in bytes");
    parseAttributes("a buffer", [&] {
      if (in.acceptKey("name"))
        buffer.name = in.readName("a name");
      else if (in.acceptKey("format"))
        buffer.format = in.readOneOf<WeightFormat>(kFormats, "a weight format");
      else if (in.acceptKey("resident"))
        buffer.resident = readBytes("an offset in bytes");
      else if (in.acceptKey("home"))
        buffer.onDisk = in.readOneOf<bool>({"host", "disk"}, "a home");
      else if (in.acceptKey("part"))
        buffer.part = parsePart();
      else if (in.acceptKey("copy_of"))
        copies.emplace_back(id, readReference());
      else
        return false;
      return true;
    });
  }

  Part parsePart() {
    in.expect("[");
    const Bytes offset = readBytes("an offset in bytes");
    in.expect(",");
    const Bytes whole = readBytes("a size in bytes");
    in.expect("]");
    return {offset, whole};
  }

  Shape parseShape() {
    Shape shape;
    in.expect("[");
    parseList("]", [&] {
      if (shape.size() == limits::kRank)
        in.fail(in.peek().location, llvm::formatv("a view may have at most {0} dimensions", limits::kRank));
      shape.push_back(in.readInteger("an integer"));
    });
    return shape;
  }

  Operand parseOperand() {
    countItem();
    Operand operand;
    operand.access = in.acceptOneOf<Access>(kAccesses).value_or(Access::Read);
    if (!in.at("%"))
      in.failExpected("an operand, such as %x or define %y");
    operand.buffer = lookUp(readReference());
    if (!in.ok())
      return operand;
    operand.version = in.accept("@") ? static_cast<int32_t>(in.readInteger("a version", 0, limits::kVersion))
                                     : versions[operand.buffer] + int{operand.changes()};
    if (operand.version > limits::kVersion)
      in.fail(in.peek().location, "no version is left for this operand");
    const std::optional<DType> dtype = in.acceptOneOf<DType>(kDTypes);
    operand.dtype = dtype.value_or(DType::U8);
    operand.sizes = dtype && in.at("[")
                        ? parseShape()
                        : Shape{graph.buffers[operand.buffer].size.count / elementSize(operand.dtype)};
    operand.strides = contiguousStrides(operand.sizes);
    parseAttributes(dtype ? "a view" : "a view, or an element type", [&] {
      if (in.acceptKey("strides"))
        operand.strides = parseShape();
      else if (in.acceptKey("offset"))
        operand.offset = in.readInteger("an offset in elements");
      else if (in.acceptKey("result"))
        operand.result = readPlace();
      else if (in.acceptKey("request"))
        operand.request = readPlace();
      else
        return false;
      return true;
    });
    return operand;
  }

  Argument parseHostTensor(Argument::Kind kind) {
    in.expect("(");
    Argument argument{.kind = kind, .dtype = readDType()};
    if (kind != Argument::Kind::Empty) {
      in.expect(",");
      if (isFloating(argument.dtype))
        argument.real = in.readReal("a number");
      else
        argument.integer = in.readInteger("an integer");
    }
    in.expect(")");
    return argument;
  }

  std::vector<Argument> parseArguments(llvm::StringRef close, int depth) {
    if (depth > limits::kListDepth)
      in.fail(in.peek().location, llvm::formatv("lists may nest at most {0} deep", limits::kListDepth));
    std::vector<Argument> arguments;
    parseList(close, [&] { arguments.push_back(parseArgument(depth)); });
    return arguments;
  }

  Argument parseArgument(int depth) {
    using Kind = Argument::Kind;
    countItem();
    if (in.accept("$"))
      return {.kind = Kind::Operand, .integer = in.readInteger("an operand's index")};
    if (in.atInteger())
      return {.kind = Kind::Int, .integer = in.readInteger("an integer")};
    if (in.accept("["))
      return {.kind = Kind::List, .items = parseArguments("]", depth + 1)};
    if (in.at(Token::Kind::String))
      return {.kind = Kind::String, .text = in.readName("a string")};
    if (in.at("true") || in.at("false"))
      return {.kind = Kind::Bool, .integer = in.take().text == "true"};
    for (const auto &[kind, word] : kArgumentWords)
      if (in.accept(word))
        return kind >= Kind::Empty ? parseHostTensor(kind) : Argument{kind};
    return {.kind = Kind::Float, .real = in.readReal("an argument")};
  }

  void parseCall(Node &node) {
    parseList(")", [&] { node.operands.push_back(parseOperand()); });
    if (!in.ok())
      return;
    for (const Operand &operand : node.operands)
      if (operand.changes())
        versions[operand.buffer] = operand.version;
    if (in.accept("args")) {
      in.expect("(");
      node.arguments = parseArguments(")", 0);
    }
  }

  void parseNumbers(std::map<std::string, int64_t> &numbers) {
    in.expect("(");
    parseList(")", [&] {
      countItem();
      std::string key = in.readName("a name");
      in.expect("=");
      numbers[std::move(key)] = in.readInteger("an integer");
    });
  }

  bool parseNodeAttribute(Node &node) {
    if (node.kind == NodeKind::Alloc && in.acceptKey("offset"))
      node.offset = readBytes("an offset in bytes");
    else if (in.acceptKey("lane"))
      node.lane = in.readOneOf<Lane>(kLanes, "a lane");
    else if (in.acceptKey("phase"))
      node.phase = in.readOneOf<Phase>(kPhases, "a phase");
    else if (in.acceptKey("replays"))
      node.replays = readLabel();
    else if (in.acceptKey("draw"))
      node.draw = readPlace();
    else if (in.acceptKey("sequence"))
      node.sequence = in.readInteger("a sequence number");
    else if (in.acceptKey("module"))
      node.module = in.readName("a module's path");
    else if (in.acceptKey("time"))
      node.time = Seconds(in.readReal("a time in seconds"));
    else if (in.accept("deferred"))
      node.deferred = true;
    else if (in.accept("grad_mode"))
      node.gradMode = true;
    else if (in.accept("syncs"))
      node.syncs = true;
    else if (in.accept("notes"))
      parseNumbers(node.notes);
    else if (in.accept("flags"))
      parseNumbers(node.flags);
    else
      return false;
    return true;
  }

  void parseNode() {
    Node &node = graph.nodes.emplace_back();
    node.location = in.peek().location;
    if (in.at("#"))
      node.id = readLabel();
    std::string word = in.readName("a buffer, a node or '}'");
    const auto *kind = llvm::find(kNodeKinds, word);
    if (in.accept("(")) {
      node.op = std::move(word);
      parseCall(node);
    } else if (kind == kNodeKinds.begin() || kind == kNodeKinds.end()) {
      in.failExpected("'(' after an operator's name");
    } else {
      node.kind = static_cast<NodeKind>(kind - kNodeKinds.begin());
      if (node.kind == NodeKind::Wait)
        node.target = readLabel();
      else
        node.buffer = lookUp(readReference());
    }
    parseAttributes("a node", [&] { return parseNodeAttribute(node); });
  }

  /// Nodes written without a label get those after the highest written one.
  void labelNodes() {
    for (const Node &node : graph.nodes)
      graph.nextId = std::max(graph.nextId, node.id + 1);
    for (Node &node : graph.nodes) {
      if (node.id < 0)
        node.id = graph.nextId++;
      if (node.id > limits::kLabel)
        return in.fail(node.location, "no label is left for this node");
    }
  }

  Scanner in;
  Graph graph;
  llvm::StringMap<BufferId> buffers;
  std::vector<int32_t> versions;                  ///< Per buffer, the one last made: an operand's default.
  std::vector<std::pair<BufferId, Token>> copies; ///< Resolved last: a copy may precede its original.
  size_t items = 0;
};

} // namespace

llvm::Expected<Graph> parse(llvm::StringRef text, llvm::StringRef fileName) {
  if (text.size() > limits::kTextBytes)
    return errorWith(llvm::formatv("{0}:1:1: error: a .mir file may hold at most {1} MiB", fileName,
                                   limits::kTextBytes >> 20));
  return Parser(text, fileName).run();
}

} // namespace memopt::ir
