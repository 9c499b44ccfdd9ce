#include "runtime/fusion/Registry.h"

#include "runtime/fusion/Nvrtc.h"
#include "support/Failure.h"
#include "support/Parallel.h"

namespace memopt::fusion {
namespace {

constexpr int64_t kRoundsKept = 32;

} // namespace

void Registry::build(const std::vector<std::pair<Known *, Variant>> &wanted) {
  struct Job {
    decltype(modules)::iterator module;
    int capability;
    bool hasFinish;
    std::string code;
    std::exception_ptr failure;
  };
  std::vector<Job> jobs;
  std::vector<std::pair<CudaSource, decltype(modules)::iterator>> sources;
  for (const auto &[known, variant] : wanted) {
    CudaSource source = writeCuda(known->program, variant.second);
    const auto module = modules.try_emplace({variant.first, std::exchange(source.text, {})}).first;
    if (!module->second && std::ranges::find(jobs, module, &Job::module) == jobs.end())
      jobs.push_back({module, capabilityOf(variant.first), source.finishBlocks > 0});
    sources.emplace_back(std::move(source), module);
  }
  parallelFor(std::ssize(jobs), 1, [&](int64_t index, int64_t) {
    Job &job = jobs[index];
    try {
      job.code = compileCuda(job.module->first.second, job.capability);
    } catch (const std::exception &) {
      job.failure = std::current_exception();
    }
  });
  for (const Job &job : jobs) {
    if (job.failure)
      std::rethrow_exception(job.failure);
    job.module->second = std::make_shared<CudaModule>(job.code, job.hasFinish, job.module->first.first);
  }
  for (size_t index = 0; index < wanted.size(); ++index)
    wanted[index].first->kernels[wanted[index].second] = {std::move(sources[index].first),
                                                          sources[index].second->second};
}

Registry &Registry::get() {
  static auto *const registry = new Registry; // Kernels must not be unloaded after CUDA has shut down.
  return *registry;
}

Known &Registry::findLocked(llvm::StringRef text) {
  auto found = programs.find(text);
  if (found == programs.end()) {
    std::optional<Program> program = parse(text);
    if (!program)
      throw Failure("the program of a fused call is not valid", "plan the model again");
    found = programs.try_emplace(text, std::move(*program)).first;
  }
  found->second.lastRound = rounds;
  return found->second;
}

Known &Registry::find(const c10::intrusive_ptr<c10::ivalue::ConstantString> &text) {
  const std::scoped_lock lock(mutex);
  Known &known = findLocked(text->string());
  // Each call of an unrolled loop is a caller, so they are only gone through when their number has doubled.
  if (known.callers.emplace(text).second && known.callers.size() > 2 * known.liveCallers) {
    std::erase_if(known.callers, [](const auto &caller) { return caller.expired(); });
    known.liveCallers = known.callers.size();
  }
  return known;
}

Known &Registry::findPrepared(llvm::StringRef text) {
  const std::scoped_lock lock(mutex);
  return findLocked(text);
}

const CudaKernel &Registry::kernel(Known &known, Variant variant) {
  const std::scoped_lock lock(mutex);
  if (!known.kernels.contains(variant))
    build({{&known, variant}});
  return known.kernels.at(variant);
}

void Registry::prepare(const std::set<std::pair<llvm::StringRef, Variant>> &wanted) {
  const std::scoped_lock lock(mutex);
  ++rounds;
  std::vector<std::pair<Known *, Variant>> missing;
  for (const auto &[text, variant] : wanted)
    if (Known &known = findLocked(text); !known.kernels.contains(variant))
      missing.emplace_back(&known, variant);
  for (auto next = programs.begin(); next != programs.end();) {
    const auto entry = next++;
    if (entry->second.lastRound + kRoundsKept < rounds &&
        std::ranges::all_of(entry->second.callers, [](const auto &caller) { return caller.expired(); }))
      programs.erase(entry);
  }
  build(missing);
}

} // namespace memopt::fusion
