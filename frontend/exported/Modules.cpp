#include "frontend/exported/Modules.h"

#include "frontend/exported/Format.h"
#include "frontend/exported/Program.h"

#include <torch/csrc/jit/frontend/resolver.h>

namespace memopt::frontend::exported {
namespace {

/// The owner's path and the own name.
std::pair<std::string, std::string> splitLast(const std::string &path) {
  const size_t dot = path.rfind('.');
  const std::string name = path.substr(dot + 1);
  // TorchScript writes these names into its code without escaping them.
  if (name.empty() || name.find_first_of("\"\\\n\r") != std::string::npos)
    refuseFeature("the attribute name '" + shown(path) + "'");
  return {dot == std::string::npos ? "" : path.substr(0, dot), name};
}

jit::Value *reach(jit::Graph &graph, llvm::StringRef path) {
  jit::Value *value = graph.inputs()[0];
  for (; !path.empty(); path = path.split('.').second)
    value = graph.insertGetAttr(value, path.split('.').first.str());
  return value;
}

} // namespace

Modules::Modules() { byPath.emplace("", makeModule("ExportedProgram")); }

jit::Module Modules::makeModule(const std::string &className) {
  jit::Module module("__torch__.exported." + className, unit, /*shouldMangle=*/true);
  module.register_attribute("training", c10::BoolType::get(), true);
  const auto body = std::make_shared<jit::Graph>();
  body->addInput("self")->setType(module.type());
  body->registerOutput(body->insertConstant(c10::IValue()));
  addMethod(module, kModuleMark, body);
  return module;
}

jit::Module Modules::add(const std::string &path) {
  if (has(path))
    return byPath.at(path);
  if (llvm::StringRef(path).count('.') >= kDeepest)
    throw Malformed("its modules are nested too deeply");
  const auto [parent, name] = splitLast(path);
  const jit::Module module = makeModule("Module");
  add(parent).register_module(name, module);
  return byPath[path] = module;
}

jit::Value *Modules::addTensor(jit::Graph &graph, const std::string &name, const at::Tensor &tensor,
                               bool isParameter) {
  const auto [owner, own] = splitLast(name);
  add(owner).register_parameter(own, tensor, /*is_buffer=*/!isParameter);
  return reach(graph, name);
}

bool Modules::hasTensor(const std::string &name) const {
  const auto [owner, own] = splitLast(name);
  return has(owner) && byPath.at(owner).hasattr(own);
}

void Modules::tie(const std::string &name, const std::string &other) {
  const auto [owner, own] = splitLast(name);
  const auto [otherOwner, otherOwn] = splitLast(other);
  byPath.at(owner).setattr(own, byPath.at(otherOwner).attr(otherOwn));
}

jit::Function &Modules::addMethod(const jit::Module &module, const std::string &name,
                                  std::shared_ptr<jit::Graph> body) {
  jit::Function *method =
      unit->create_function(c10::QualifiedName(*module.type()->name(), name), std::move(body));
  module.type()->addMethod(method);
  return *method;
}

void Modules::mark(jit::Graph &graph, const std::string &path) {
  jit::Node *call = graph.insertNode(graph.create(c10::prim::CallMethod, {reach(graph, path)}));
  call->s_(c10::attr::name, kModuleMark)->output()->setType(c10::NoneType::get());
}

jit::Value *Modules::makeAutocast(jit::Graph &graph, const std::string &device, c10::ScalarType type,
                                  bool enabled, bool followsDevice) {
  const std::array<std::pair<const char *, c10::IValue>, 4> attributes{
      {{"device", device}, {"fast_dtype", type}, {"_enabled", enabled}, {kFollowsDevice, followsDevice}}};
  if (!autocast) {
    // TorchScript's own autocast pass knows the class by this name and the first three attributes.
    autocast = c10::ClassType::create("__torch__.torch.amp.autocast_mode.autocast", unit);
    unit->register_type(autocast);
    for (const auto &[name, value] : attributes)
      autocast->addAttribute(name, value.type());
    const jit::SimpleSelf self(autocast);
    unit->define(autocast->name(),
                 "def __enter__(self) -> None:\n  return None\n"
                 "def __exit__(self, kind: Any, value: Any, trace: Any) -> None:\n  return None\n",
                 jit::nativeResolver(), &self);
  }
  jit::Value *object = graph.insertNode(graph.createObject(autocast))->output();
  for (const auto &[name, value] : attributes)
    graph.insertNode(graph.createSetAttr(object, name, graph.insertConstant(value)));
  return object;
}

} // namespace memopt::frontend::exported
