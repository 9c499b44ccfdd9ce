#include "runtime/fusion/FusedOperator.h"

#include "runtime/Tensors.h"
#include "runtime/fusion/Registry.h"
#include "support/Failure.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

namespace memopt::fusion {
namespace {

uint64_t markIfMisaligned(uint64_t address, size_t input) {
  return input < 64 && address % kVectorBytes != 0 ? uint64_t{1} << input : 0;
}

Variant variantOf(const ir::Node &call, c10::Device device) {
  Variant variant{device.index(), 0};
  for (size_t input = 0; input < call.arguments[0].items.size(); ++input)
    variant.second |=
        markIfMisaligned(call.operands[input].offset * ir::elementSize(call.operands[input].dtype), input);
  return variant;
}

bool canServe(const at::Tensor &input, const Instruction &load, c10::Device device) {
  const int64_t end = (input.storage_offset() + load.layout.span()) * input.element_size();
  return input.device() == device && input.scalar_type() == runtime::scalarType(load.dtype) &&
         end <= static_cast<int64_t>(input.storage().nbytes());
}

std::vector<at::Tensor> run(Known &known, at::TensorList inputs, c10::ArrayRef<double> scalars,
                            c10::Device device) {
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
  const Bytes size = kernel ? kernel->source.workspace : known.interpreter.workspace();
  const at::Tensor workspace =
      size > Bytes{} ? at::empty({size.count}, c10::TensorOptions(device).dtype(c10::kByte)) : at::Tensor();
  launch.workspace = workspace.defined() ? workspace.data_ptr() : nullptr;
  if (kernel)
    kernel->module->run(kernel->source, launch);
  else
    known.interpreter.run(launch);
  return results;
}

void runBoxed(const c10::OperatorHandle &, torch::jit::Stack *stack) {
  const torch::jit::Stack arguments = torch::jit::pop(*stack, 4);
  stack->emplace_back(run(Registry::get().find(arguments[1].toString()), arguments[0].toTensorVector(),
                          arguments[2].toDoubleVector(), arguments[3].toDevice()));
}

// A program may have no input to take its device from.
TORCH_LIBRARY_FRAGMENT(fused, library) {
  library.def("run(Tensor[] inputs, str program, float[] scalars, Device device) -> Tensor[]");
  library.impl("run", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                                      torch::CppFunction::makeFromBoxedFunction<&runBoxed>()));
}

} // namespace

void prepareKernels(const ir::Graph &graph, c10::Device device) {
  std::set<std::pair<llvm::StringRef, Variant>> wanted;
  for (const ir::Node &call : graph.nodes)
    if (call.op == kOperator && device.is_cuda())
      wanted.emplace(call.arguments[1].text, variantOf(call, device));
  Registry::get().prepare(wanted);
}

Bytes workspaceOf(const ir::Node &call, c10::Device device) {
  Known &known = Registry::get().findPrepared(call.arguments[1].text);
  return aligned(device.is_cuda() ? Registry::get().kernel(known, variantOf(call, device)).source.workspace
                                  : known.interpreter.workspace());
}

} // namespace memopt::fusion
