#include "runtime/state/Gradients.h"

#include "ir/UpdateCalls.h"
#include "runtime/Operators.h"
#include "runtime/Tensors.h"
#include "runtime/ranks/Ranks.h"
#include "runtime/state/StateValues.h"

#include <llvm/ADT/STLExtras.h>

#include <ATen/ops/zeros.h>
#include <set>

namespace memopt::runtime {
namespace {

at::Tensor gradientsAt(std::byte *memory, const ir::Chunk &chunk, bool wide) {
  const int64_t count = chunk.gradientSize.count / elementSizes(*chunk.format).weight;
  return tensorAt(memory, ir::flatView(0, ir::Access::Read, ir::gradientType(*chunk.format, wide), count),
                  c10::kCPU);
}

/// A run has plain values. Only the 8-bit kernel rounds them as each step must.
void updateAsEncoded(const optimizer::Update &plain, size_t slotCount) {
  optimizer::Update work = plain;
  work.encodesSlots = true;
  std::vector<std::vector<std::byte>> blocks(slotCount);
  for (size_t slot = 0; slot < slotCount; ++slot) {
    blocks[slot].resize(slotBytes(work.format, true, work.count));
    work.slots[slot] = blocks[slot].data();
    optimizer::encodeSlot(work.format, work.slots[slot], 0, work.count, plain.slots[slot]);
  }
  optimizer::runOnHost(work);
  for (size_t slot = 0; slot < slotCount; ++slot)
    optimizer::decodeSlot(work.format, work.slots[slot], 0, work.count, plain.slots[slot]);
}

} // namespace

void widenGradients(Store &store, const std::vector<int32_t> &kept) {
  std::vector<ir::Buffer> staying = store.residents();
  std::erase_if(staying, [](const ir::Buffer &buffer) { return buffer.role == ir::Role::Gradient; });
  store.arrange(staying);

  const std::set<int32_t> wanted(kept.begin(), kept.end());
  std::vector<std::pair<const ir::Chunk *, Memory>> old;
  for (const ir::Chunk &chunk : store.layout().chunks)
    if (llvm::any_of(chunk.members,
                     [&](const ir::ChunkMember &member) { return wanted.contains(member.trainedIndex); }))
      old.emplace_back(&chunk, store.hostCopy(chunk.gradientBuffer(false)));
  store.dropGradients();

  // Those that will be resident then need no memory on the host.
  for (const auto &[chunk, narrow] : old)
    store.declare(chunk->gradientBuffer(true), [chunk = chunk, narrow = narrow](std::byte *wide) {
      const PlainDispatch plain;
      gradientsAt(wide, *chunk, true).copy_(gradientsAt(narrow.get(), *chunk, false));
    });
}

at::Tensor zeroGradient(const StateTensor &parameter) {
  const ir::Operand &view = parameter.view;
  // Ranks merge whole words.
  return at::zeros({roundUp(ir::elementCount(view), 2)},
                   scalarType(ir::gradientType(*parameter.format, /*wide=*/true)))
      .as_strided(shapeOf(parameter), {view.strides.data(), view.strides.size()});
}

std::map<std::string, at::Tensor> Store::readGradients(const std::set<std::string> &names) {
  std::map<std::string, at::Tensor> values;
  for (const std::string &name : names)
    values[name] = zeroGradient(tensor(ir::Role::Parameter, name));
  const auto isWanted = [&](const ir::ChunkMember &member) { return names.contains(member.name); };
  for (const ir::Chunk &chunk : chunks.chunks) {
    if (llvm::none_of(chunk.members, isWanted) || (chunk.replicated && chunks.rank != 0))
      continue;
    const Key key{ir::Role::Gradient, chunk.gradientBuffer(false).name};
    const Memory memory = contents(entries.at(key));
    const at::Tensor all =
        gradientsAt(memory.get(), chunk, entries.at(key).buffer.size > chunk.gradientBuffer(false).size);
    const int64_t width = elementSizes(*chunk.format).weight;
    for (const ir::ChunkMember &member : llvm::make_filter_range(chunk.members, isWanted))
      values[member.name]
          .as_strided({member.size.count / width}, {1}, member.start.count / width)
          .copy_(all.narrow(0, member.gradientOffset.count / width, member.size.count / width));
  }
  for (auto &[name, value] : values)
    if (group)
      group->merge(name, static_cast<std::byte *>(value.mutable_data_ptr()),
                   {static_cast<int64_t>(value.storage().nbytes())});
  return values;
}

void updateOnHost(Store &store, const std::map<int32_t, UpdateSettings> &settings,
                  const std::map<std::string, at::Tensor> &gradients, const GradientStats &stats) {
  const std::vector<double> zeros(StateRun::kLongest); // These are zeros of any narrower type too.
  const auto isWanted = [&](const ir::ChunkMember &member) { return settings.contains(member.trainedIndex); };
  const auto update = [&](const StateRun &run) {
    const auto found = gradients.find(run.tensor.name);
    const void *gradient = zeros.data();
    if (found != gradients.end())
      gradient = static_cast<const std::byte *>(found->second.const_data_ptr()) +
                 run.first * found->second.element_size();
    optimizer::Update work{*run.tensor.format,
                           true,
                           run.count,
                           run.weight,
                           gradient,
                           {},
                           run.master,
                           &settings.at(run.trainedIndex),
                           &stats};
    llvm::copy(run.slots, work.slots);
    if (run.tensor.encodesSlots)
      updateAsEncoded(work, run.slots.size());
    else
      optimizer::runOnHost(work);
  };
  for (const ir::Chunk &chunk : store.layout().wholeChunks())
    if (llvm::any_of(chunk.members, isWanted))
      store.access(ir::Role::Parameter, chunk.name, /*writes=*/true, [&](std::byte *weights) {
        forEachTrainedRun(store, chunk, weights, /*writes=*/true, update, isWanted);
      });
}

} // namespace memopt::runtime
