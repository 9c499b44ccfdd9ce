/// \file
/// The tree of modules that an exported program becomes. A graph's first input must be its root.
#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/ir.h>

#include <map>

namespace memopt::frontend::exported {

namespace jit = torch::jit;

class Modules {
public:
  Modules();

  jit::Module root() const { return byPath.at(""); }
  bool has(const std::string &path) const { return byPath.contains(path); }

  /// Also adds its parents, where they are missing.
  jit::Module add(const std::string &path);

  /// Adds a parameter or a buffer, and returns it as `graph` sees it.
  jit::Value *addTensor(jit::Graph &graph, const std::string &name, const at::Tensor &tensor,
                        bool isParameter);

  bool hasTensor(const std::string &name) const;

  /// Makes `name` stand for the tensor that `other` has.
  void tie(const std::string &name, const std::string &other);

  jit::Function &addMethod(const jit::Module &module, const std::string &name,
                           std::shared_ptr<jit::Graph> body);

  /// Says that the nodes inserted next are those of the module at `path`.
  void mark(jit::Graph &graph, const std::string &path);

  /// A `torch.autocast` object, as TorchScript makes one for a `with` statement.
  jit::Value *makeAutocast(jit::Graph &graph, const std::string &device, c10::ScalarType type, bool enabled,
                           bool followsDevice);

private:
  jit::Module makeModule(const std::string &className);

  std::shared_ptr<jit::CompilationUnit> unit = std::make_shared<jit::CompilationUnit>();
  std::map<std::string, jit::Module> byPath;
  c10::ClassTypePtr autocast;
};

} // namespace memopt::frontend::exported
