#include "frontend/files/Pickle.h"

#include <llvm/Support/MathExtras.h>
#include <llvm/Support/SwapByteOrder.h>

#include <bit>
#include <stdexcept>

namespace memopt::frontend {
namespace {

using Kind = Pickled::Kind;

constexpr size_t kLongestName = 256, kMostArguments = 256;

/// Named as in Python's pickletools.
enum Opcode : char {
  Mark = '(',
  Stop = '.',
  BinFloat = 'G',
  BinInt = 'J',
  BinInt1 = 'K',
  BinInt2 = 'M',
  None = 'N',
  BinPersId = 'Q',
  Reduce = 'R',
  BinUnicode = 'X',
  Append = 'a',
  Build = 'b',
  Global = 'c',
  Appends = 'e',
  BinGet = 'h',
  LongBinGet = 'j',
  EmptyList = ']',
  BinPut = 'q',
  LongBinPut = 'r',
  SetItem = 's',
  Tuple = 't',
  EmptyTuple = ')',
  SetItems = 'u',
  EmptyDict = '}',
  BinBytes = 'B',
  ShortBinBytes = 'C',
  Proto = '\x80',
  NewObj = '\x81',
  Tuple1 = '\x85',
  Tuple2 = '\x86',
  Tuple3 = '\x87',
  NewTrue = '\x88',
  NewFalse = '\x89',
  Long1 = '\x8a',
  ShortBinUnicode = '\x8c',
  StackGlobal = '\x93',
  Memoize = '\x94',
  Frame = '\x95',
};

void require(bool holds, const char *otherwise = "its pickle is damaged") {
  if (!holds)
    throw std::runtime_error(otherwise);
}

Pickled global(const std::string &module, const std::string &name) {
  return {.kind = Kind::Global, .text = module.substr(0, kLongestName) + "." + name.substr(0, kLongestName)};
}

} // namespace

Pickle::Pickle(std::string_view bytes) : rest(bytes) {
  for (char opcode = take(1)[0]; opcode != Stop; opcode = take(1)[0])
    if (!pushLeaf(opcode))
      execute(opcode);
  require(stack.size() == 1);
}

std::string_view Pickle::take(uint64_t count) {
  require(count <= rest.size());
  const std::string_view taken = rest.substr(0, count);
  rest.remove_prefix(count);
  return taken;
}

uint64_t Pickle::takeNumber(size_t bytes) {
  uint64_t number = 0;
  take(bytes).copy(reinterpret_cast<char *>(&number), bytes);
  return number;
}

std::string Pickle::takeLine() {
  std::string line(take(rest.find('\n')));
  take(1);
  return line;
}

Pickled *Pickle::push(Pickled node) {
  require(nodes.size() < kMostNodes, "it holds too many values");
  return stack.emplace_back(&nodes.emplace_back(std::move(node)));
}

std::vector<Pickled *> Pickle::pop(size_t count) {
  require(count <= stack.size());
  std::vector<Pickled *> popped(stack.end() - static_cast<std::ptrdiff_t>(count), stack.end());
  stack.resize(stack.size() - count);
  return popped;
}

std::vector<Pickled *> Pickle::popToMark() {
  require(!marks.empty() && marks.back() <= stack.size());
  const size_t count = stack.size() - marks.back();
  marks.pop_back();
  return pop(count);
}

Pickled &Pickle::top() {
  require(!stack.empty());
  return *stack.back();
}

void Pickle::extend(std::vector<Pickled *> Pickled::*member, const std::vector<Pickled *> &added) {
  std::vector<Pickled *> &list = top().*member;
  list.insert(list.end(), added.begin(), added.end());
  require(top().entries.size() % 2 == 0);
}

void Pickle::remember(uint64_t index) {
  require(index <= memo.size() + 1);
  memo.resize(std::max<size_t>(memo.size(), index + 1));
  memo[index] = &top();
}

void Pickle::recall(uint64_t index) {
  require(index < memo.size() && memo[index]);
  stack.push_back(memo[index]);
}

bool Pickle::pushLeaf(char opcode) {
  const auto integer = [this](int64_t value) { return push({.kind = Kind::Int, .integer = value}); };
  const auto text = [this](size_t lengthBytes) {
    return push({.kind = Kind::String, .text = std::string(take(takeNumber(lengthBytes)))});
  };
  switch (opcode) {
  case None:
    return push({});
  case NewTrue:
  case NewFalse:
    return push({.kind = Kind::Bool, .integer = opcode == NewTrue});
  case BinInt:
    return integer(static_cast<int32_t>(takeNumber(4)));
  case BinInt1:
  case BinInt2:
    return integer(static_cast<int64_t>(takeNumber(opcode == BinInt1 ? 1 : 2)));
  case Long1: {
    const uint64_t bytes = takeNumber(1);
    require(bytes <= 8, "it holds an integer of more than 64 bits");
    return integer(bytes == 0 ? 0 : llvm::SignExtend64(takeNumber(bytes), bytes * 8));
  }
  case BinFloat:
    return push(
        {.kind = Kind::Float, .real = std::bit_cast<double>(llvm::sys::getSwappedBytes(takeNumber(8)))});
  case BinUnicode:
  case BinBytes:
    return text(4);
  case ShortBinUnicode:
  case ShortBinBytes:
    return text(1);
  case EmptyTuple:
    return push({.kind = Kind::Tuple});
  case EmptyList:
    return push({.kind = Kind::List});
  case EmptyDict:
    return push({.kind = Kind::Dict});
  case Global: {
    const std::string module = takeLine();
    return push(global(module, takeLine()));
  }
  default:
    return false;
  }
}

void Pickle::execute(char opcode) {
  switch (opcode) {
  case Proto:
  case Frame:
    take(opcode == Proto ? 1 : 8);
    break;
  case Mark:
    marks.push_back(stack.size());
    break;
  case BinPut:
  case LongBinPut:
    return remember(takeNumber(opcode == BinPut ? 1 : 4));
  case Memoize:
    return remember(memo.size());
  case BinGet:
  case LongBinGet:
    return recall(takeNumber(opcode == BinGet ? 1 : 4));
  case Tuple:
  case Tuple1:
  case Tuple2:
  case Tuple3:
    push({.kind = Kind::Tuple, .items = opcode == Tuple ? popToMark() : pop(opcode - Tuple1 + 1)});
    break;
  case Append:
  case Appends:
    return extend(&Pickled::items, opcode == Append ? pop(1) : popToMark());
  case SetItem:
  case SetItems:
    return extend(&Pickled::entries, opcode == SetItem ? pop(2) : popToMark());
  case StackGlobal: {
    const std::vector<Pickled *> parts = pop(2);
    push(global(parts[0]->text, parts[1]->text));
    break;
  }
  case BinPersId:
    push({.kind = Kind::Persistent, .items = pop(1)});
    break;
  case Reduce:
  case NewObj: {
    const std::vector<Pickled *> parts = pop(2);
    require(parts[0]->kind == Kind::Global && parts[1]->items.size() <= kMostArguments);
    push({.kind = opcode == Reduce ? Kind::Call : Kind::Instance,
          .text = parts[0]->text,
          .items = parts[1]->items});
    break;
  }
  case Build: {
    Pickled *state = pop(1).front();
    top().state = state;
    break;
  }
  default:
    require(false, "its pickle is damaged, or holds a type that only Python can read");
  }
}

} // namespace memopt::frontend
