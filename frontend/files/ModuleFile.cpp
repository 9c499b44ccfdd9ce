#include "frontend/files/ModuleFile.h"

#include "frontend/exported/Program.h"
#include "frontend/files/Archive.h"
#include "support/AtomicFile.h"
#include "support/Failure.h"

#include <torch/csrc/jit/operator_upgraders/upgraders_entry.h>
#include <torch/csrc/jit/serialization/export.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/import_source.h>

namespace memopt::frontend {
namespace {

const std::string kPlanFile = "memopt/plan";
const std::string kHowToMakeModule =
    "in Python, torch.jit.trace(model, example_inputs).save(\"model.pt\"), or torch.export.save";

std::shared_ptr<torch::jit::Source> sourceOf(Archive &archive, std::string qualifier) {
  std::ranges::replace(qualifier, '.', '/');
  std::string record = "code/" + qualifier + ".py";
  if (!archive.has(record))
    return nullptr;
  return std::make_shared<torch::jit::Source>(archive.text(record), record, /*starting_line_no=*/1);
}

torch::jit::Module importModule(Archive &archive) {
  // Code from an older PyTorch is compiled with the operators' old meanings.
  torch::jit::populate_upgraders_graph_map();

  auto unit = std::make_shared<torch::jit::CompilationUnit>();
  std::vector<c10::IValue> constants;
  torch::jit::SourceImporter importer(
      unit, &constants, [&](const std::string &qualifier) { return sourceOf(archive, qualifier); },
      archive.version());
  auto resolveType = [&](const c10::QualifiedName &name) {
    c10::TypePtr type = importer.loadType(name);
    if (!type)
      throw std::runtime_error("it has no code for " + name.qualifiedName());
    return c10::StrongTypePtr(unit, std::move(type));
  };
  c10::IValue table = archive.unpickle("constants", resolveType, torch::jit::ObjLoaderFunc);
  constants = table.toTupleRef().elements().vec();
  return {archive.unpickle("data", resolveType, torch::jit::ObjLoaderFunc, /*allowsMeta=*/true).toObject()};
}

} // namespace

ModuleFile readModule(const std::string &path, bool allowsMetaExport) try {
  Archive archive(path, kHowToMakeModule);
  const Archive::Kind kind = archive.kind();
  if (kind == Archive::Kind::PickledModule)
    throw Failure(path + " is a pickled Python module, not a TorchScript one: its code is not in the file",
                  kHowToMakeModule);
  if (kind == Archive::Kind::Pickle)
    throw Failure(path + " holds a state_dict or other tensors, not a TorchScript module", kHowToMakeModule);
  if (kind == Archive::Kind::Exported)
    return {exported::readProgram(archive, path, allowsMetaExport)};
  const std::string planRecord = "extra/" + kPlanFile;
  return {importModule(archive), archive.has(planRecord) ? archive.text(planRecord) : ""};
} catch (const Failure &) {
  throw;
} catch (const std::exception &error) {
  throw Failure("cannot load " + path + ": " + briefly(error),
                "it is damaged, or needs an operator that LibTorch lacks; try torch.jit.load on it");
}

void writeModule(const torch::jit::Module &module, const std::string &path, const std::string &plan) {
  torch::jit::ExtraFilesMap extraFiles;
  if (!plan.empty())
    extraFiles[kPlanFile] = plan;

  // Writing a mapped module reads all of it, so let go of each weight once it is out.
  std::unordered_map<const void *, at::Tensor> weights;
  for (const at::Tensor &weight : module.parameters())
    if (weight.has_storage())
      weights.emplace(weight.storage().data(), weight);

  AtomicFile file(path);
  std::exception_ptr rewritten; // LibTorch calls `write` from C code, which no exception may cross.
  auto write = [&](const void *data, size_t size) {
    file.write({static_cast<const char *>(data), size});
    try {
      if (auto weight = weights.find(data); weight != weights.end())
        releasePages(weight->second);
    } catch (const Failure &) {
      rewritten = std::current_exception();
    }
    return size;
  };
  try {
    torch::jit::ExportModule(module, write, extraFiles);
  } catch (const std::exception &error) {
    throw Failure("cannot save the module to " + path + ": " + briefly(error));
  }
  if (rewritten)
    std::rethrow_exception(rewritten);
  file.commit();
}

} // namespace memopt::frontend
