#include "runtime/fusion/FusedOperator.h"

#include "runtime/Tensors.h"
#include "runtime/fusion/CudaKernel.h"
#include "runtime/fusion/Interpreter.h"
#include "runtime/fusion/Nvrtc.h"
#include "support/Failure.h"
#include "support/Parallel.h"

#include <ATen/ops/empty.h>
#include <llvm/ADT/StringMap.h>
#include <torch/library.h>

#include <mutex>
#include <set>

namespace memopt::fusion {
namespace {

/// The device's index, and which inputs are misaligned.
using Variant = std::pair<int, uint64_t>;

struct Known {
  explicit Known(Program parsed) : program(std::move(parsed)), interpreter(program) {}

  Program program;
  Interpreter interpreter;
  std::map<Variant, CudaKernel> kernels;
};

/// Forgets nothing, so what it hands out stays valid.
class Registry {
public:
  static Registry &get() {
    static auto *const registry = new Registry;
    return *registry;
  }

  Known &find(llvm::StringRef text) {
    const std::scoped_lock lock(mutex);
    if (const auto found = programs.find(text); found != programs.end())
      return found->second;
    std::optional<Program> program = parse(text);
    if (!program)
      throw Failure("the program of a fused call is not valid", "plan the model again");
    return programs.try_emplace(text, std::move(*program)).first->second;
  }

  const CudaKernel &kernel(Known &known, Variant variant) {
    const std::scoped_lock lock(mutex);
    if (!known.kernels.contains(variant))
      buildLocked({{&known, variant}});
    return known.kernels.at(variant);
  }

  void build(std::set<std::pair<Known *, Variant>> wanted) {
    const std::scoped_lock lock(mutex);
    std::erase_if(wanted, [](const auto &one) { return one.first->kernels.contains(one.second); });
    buildLocked({wanted.begin(), wanted.end()});
  }

private:
  static void buildLocked(const std::vector<std::pair<Known *, Variant>> &wanted) {
    struct Job {
      CudaSource source;
      int capability;
      std::string code;
      std::exception_ptr failure;
    };
    std::vector<Job> jobs;
    for (const auto &[known, variant] : wanted)
      jobs.push_back({writeCuda(known->program, variant.second), capabilityOf(variant.first)});
    parallelFor(std::ssize(jobs), 1, [&](int64_t index, int64_t) {
      Job &job = jobs[index];
      try {
        job.code = compileCuda(job.source.text, job.capability);
      } catch (const std::exception &) {
        job.failure = std::current_exception();
      }
    });
    for (size_t index = 0; index < jobs.size(); ++index) {
      if (jobs[index].failure)
        std::rethrow_exception(jobs[index].failure);
      const auto &[known, variant] = wanted[index];
      known->kernels.try_emplace(variant, std::move(jobs[index].source), jobs[index].code, variant.first);
    }
  }

  std::mutex mutex;
  llvm::StringMap<Known> programs;
};

uint64_t markIfMisaligned(uint64_t address, size_t input) {
  return input < 64 && address % kVectorBytes != 0 ? uint64_t{1} << input : 0;
}

bool canServe(const at::Tensor &input, const Instruction &load, c10::Device device) {
  const int64_t end = (input.storage_offset() + load.layout.span()) * input.element_size();
  return input.device() == device && input.scalar_type() == runtime::scalarType(load.dtype) &&
         end <= static_cast<int64_t>(input.storage().nbytes());
}

std::vector<at::Tensor> run(at::TensorList inputs, std::string_view text, c10::ArrayRef<double> scalars,
                            c10::Device device) {
  Known &known = Registry::get().find({text.data(), text.size()});
  const Program &program = known.program;
  Launch launch{.scalars = {scalars.begin(), scalars.end()}};
  std::vector<at::Tensor> results;
  Variant variant{device.index(), 0};
  bool suits =
      std::ssize(inputs) == program.count(Op::Load) && std::ssize(scalars) == program.count(Op::Scalar);
  for (const Instruction &instruction : program.instructions) {
    const size_t next = launch.inputs.size();
    suits = suits && (instruction.op != Op::Load || canServe(inputs[next], instruction, device));
    if (!suits)
      throw Failure("the arguments of a fused call do not suit its program", "plan the model again");
    if (instruction.op == Op::Load) {
      launch.inputs.push_back(const_cast<void *>(inputs[next].const_data_ptr()));
      variant.second |= markIfMisaligned(reinterpret_cast<uintptr_t>(launch.inputs.back()), next);
    } else if (instruction.stores()) {
      const auto options = c10::TensorOptions(device).dtype(runtime::scalarType(instruction.dtype));
      launch.outputs.push_back(
          results.emplace_back(at::empty({program.elementsOf(instruction)}, options)).data_ptr());
    }
  }

  if (device.is_cuda() && !device.has_index())
    variant.first = results.front().device().index();
  const CudaKernel *kernel = device.is_cuda() ? &Registry::get().kernel(known, variant) : nullptr;
  const Bytes size = kernel ? kernel->workspace() : known.interpreter.workspace();
  const at::Tensor workspace =
      size > Bytes{} ? at::empty({size.count}, c10::TensorOptions(device).dtype(c10::kByte)) : at::Tensor();
  launch.workspace = workspace.defined() ? workspace.data_ptr() : nullptr;
  if (kernel)
    kernel->run(launch);
  else
    known.interpreter.run(launch);
  return results;
}

// A program may have no input to take its device from.
TORCH_LIBRARY(fused, library) {
  library.def("run(Tensor[] inputs, str program, float[] scalars, Device device) -> Tensor[]",
              torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, run));
}

} // namespace

void prepareKernels(const ir::Graph &graph, c10::Device device) {
  if (!device.is_cuda())
    return;
  std::set<std::pair<Known *, Variant>> wanted;
  for (const ir::Node &call : graph.nodes) {
    if (call.op != kOperator)
      continue;
    Variant variant{device.index(), 0};
    for (size_t input = 0; input < call.arguments[0].items.size(); ++input)
      variant.second |=
          markIfMisaligned(call.operands[input].offset * ir::elementSize(call.operands[input].dtype), input);
    wanted.emplace(&Registry::get().find(call.arguments[1].text), variant);
  }
  Registry::get().build(std::move(wanted));
}

} // namespace memopt::fusion
