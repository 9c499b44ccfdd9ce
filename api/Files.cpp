#include "api/Plugin.h"
#include "engine/PublicErrors.h"
#include "frontend/files/Batches.h"
#include "frontend/files/MappedFile.h"
#include "frontend/files/ModuleFile.h"
#include "memopt/sweep.h"
#include "support/Failure.h"

#include <iostream>

namespace memopt {
namespace {

bool isForInference(const std::string &plan) {
  try {
    return !plan.empty() && storedOptions(plan).infer;
  } catch (const Error &) {
    return false; // Whoever uses the plan reports it.
  }
}

ModelFile openModel(const std::string &path, bool allowsMetaExport) {
  return guarded([&] {
    auto [module, plan] = frontend::readModule(path, allowsMetaExport);
    ModelFile file = api::fromPlugin(module);
    if (file.plan.empty())
      file.plan = std::move(plan);
    return file;
  });
}

} // namespace

ModelFile loadModel(const std::string &path) { return openModel(path, /*allowsMetaExport=*/false); }

ModelFile loadModelToSweep(const std::string &path) { return openModel(path, /*allowsMetaExport=*/true); }

bool detachFromModelFiles(int64_t mostBytes) {
  return guarded([&] { return frontend::detachMappedFiles(std::max<int64_t>(mostBytes, 0)); });
}

void saveModel(const torch::jit::Module &module, const std::string &path, const std::string &plan) {
  return guarded([&] {
    const torch::jit::Module plain = api::fromPlugin(module).module;
    if (isForInference(plan))
      frontend::writeModule(api::asPlugin(plain, plan), path, {});
    else
      frontend::writeModule(plain, path, plan);
  });
}

std::vector<Inputs> loadBatches(const std::string &path, const torch::jit::Module &module, int targets,
                                const Notice &notice) {
  return guarded([&] {
    std::optional<torch::jit::Method> forward = module.find_method("forward");
    if (!forward)
      throw Failure("the module has no forward method", "trace or script a module that defines forward");
    if (targets < 0)
      throw Failure("the number of targets is negative");
    const Notice toStderr = [](const std::string &text) { std::cerr << "mem-opt: " << text << '\n'; };
    return frontend::readBatches(path, forward->function().getSchema(), static_cast<size_t>(targets),
                                 notice ? notice : toStderr);
  });
}

} // namespace memopt
