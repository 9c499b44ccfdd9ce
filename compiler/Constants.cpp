#include "compiler/Constants.h"

#include "frontend/capture/ConstantFolding.h"
#include "ir/Editing.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/xxhash.h>

namespace memopt::compiler {

ConstantHandles addConstants(runtime::Store &store, llvm::ArrayRef<runtime::StateTensor> constants) {
  ConstantHandles handles;
  for (const runtime::StateTensor &constant : constants)
    handles[constant.name] = store.addConstant(constant);
  return handles;
}

void matchConstants(const ir::Graph &graph, std::vector<runtime::StateTensor> &constants) {
  std::map<llvm::StringRef, ir::BufferId> named;
  for (ir::BufferId id = 0; id < std::ssize(graph.buffers); ++id)
    if (graph.buffers[id].role == ir::Role::Constant)
      named[graph.buffers[id].name] = id;
  std::erase_if(constants,
                [&](const runtime::StateTensor &constant) { return !named.contains(constant.name); });
  for (runtime::StateTensor &constant : constants)
    constant.view.buffer = named.at(constant.name);
}

std::map<ir::BufferId, std::string> foldInto(std::vector<runtime::StateTensor> &constants,
                                             const ir::Graph &graph, llvm::ArrayRef<ir::BufferId> ids) {
  matchConstants(graph, constants);
  std::ranges::sort(constants, {}, [](const runtime::StateTensor &constant) { return constant.view.buffer; });
  std::map<ir::BufferId, std::string> names;
  std::vector<runtime::StateTensor> folded;
  std::vector<ir::Operand> views;
  for (ir::BufferId id : ids)
    views.push_back(ir::flatView(id, ir::Access::Read, ir::DType::U8, graph.buffers[id].size.count));
  const std::vector<ir::Users> users = ir::findUsers(graph);
  const auto fold = [&](llvm::ArrayRef<ir::Operand> wanted) {
    const auto writersOf = [&](ir::BufferId id) { return llvm::ArrayRef<size_t>(users[id].writers); };
    return frontend::foldConstants(graph, writersOf, constants, wanted);
  };
  // Together they share work, as the times of an unrolled loop do. If that fails, some may still fold alone.
  const auto all = fold(views);
  for (size_t index = 0; index < views.size(); ++index) {
    const ir::Operand &bytes = views[index];
    const auto alone = all ? std::nullopt : fold(bytes);
    if (!all && !alone)
      continue;
    const at::Tensor &value = all ? (*all)[index] : alone->front();
    const llvm::StringRef contents(static_cast<const char *>(value.const_data_ptr()), value.nbytes());
    const std::string &name = names[bytes.buffer] =
        "folded-" + llvm::utohexstr(llvm::xxHash64(contents)) + "-" + std::to_string(contents.size());
    folded.push_back({name, ir::Role::Constant, std::nullopt, bytes, c10::kByte, value});
  }
  llvm::append_range(constants, folded);
  return names;
}

} // namespace memopt::compiler
