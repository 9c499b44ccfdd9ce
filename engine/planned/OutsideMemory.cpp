#include "engine/planned/OutsideMemory.h"

#include "frontend/KeptTensors.h"
#include "runtime/Tensors.h"

#include <ATen/ops/empty.h>
#include <llvm/ADT/DenseMap.h>

namespace memopt::engine {

Bytes OutsideMemory::sizeOf(const frontend::Port &output) const {
  for (const ir::Buffer &buffer : plan.buffers)
    if (buffer.role == ir::Role::Output && buffer.name == output.buffer)
      return buffer.size;
  return runtime::extent(output.view);
}

void OutsideMemory::addCaches(llvm::ArrayRef<frontend::Port> ports, runtime::CacheMemory &memory) {
  std::map<std::string, Bytes> wanted;
  for (const frontend::Port &port : ports)
    if (port.isCache)
      wanted[port.buffer] = sizeOf(port);
  const std::vector<c10::Storage> storages = memory.take(llvm::to_vector(llvm::make_second_range(wanted)));
  for (const auto &[port, storage] : llvm::zip(wanted, storages))
    tensors[port.first] =
        runtime::tensorOn(storage, ir::flatView(0, ir::Access::Read, ir::DType::U8, port.second.count));
}

at::Tensor OutsideMemory::addOutput(const frontend::Port &port) {
  if (port.buffer.empty())
    return frontend::tensorWithoutValue(
        port.view, device,
        "this result of the model has not been computed\n"
        "hint: pass a clone() of it to code that bypasses PyTorch's operators");
  at::Tensor &bytes = tensors[port.buffer];
  if (!bytes.defined())
    bytes = at::empty({sizeOf(port).count}, at::TensorOptions(device).dtype(c10::kByte));
  starts[port.buffer] = static_cast<std::byte *>(bytes.mutable_data_ptr());
  return runtime::tensorOn(bytes.storage(), port.view);
}

void OutsideMemory::borrowInputs(llvm::ArrayRef<frontend::Port> ports, std::vector<at::Tensor> values) {
  std::erase_if(values, [](const at::Tensor &value) { return !value.defined(); });
  llvm::DenseMap<ir::BufferId, int> sharers;
  for (const frontend::Port &port : ports)
    ++sharers[port.view.buffer];
  for (const auto &[port, value] : llvm::zip(ports, values))
    if (!port.storageStart && sharers[port.view.buffer] == 1 && liesAs(value, port) && value.numel() > 0)
      addInput(port, value);
}

bool OutsideMemory::liesAs(const at::Tensor &value, const frontend::Port &port) const {
  ir::Operand view = runtime::viewOf(value, port.view.buffer);
  view.offset = 0;
  return view == port.view && value.device() == device && !value.is_conj() && !value.is_neg() &&
         !value._is_zerotensor();
}

void OutsideMemory::addInput(const frontend::Port &port, const at::Tensor &value) {
  at::Tensor &kept = tensors[port.buffer] = value;
  if (!liesAs(value, port)) {
    const at::Tensor bytes =
        at::empty({runtime::extent(port.view).count}, at::TensorOptions(device).dtype(c10::kByte));
    kept = runtime::tensorOn(bytes.storage(), port.view).copy_(value);
  }
  starts[port.buffer] = static_cast<std::byte *>(kept.data_ptr());
}

} // namespace memopt::engine
