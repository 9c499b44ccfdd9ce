#include "runtime/paged/PagedState.h"

#include "ir/UpdateCalls.h"
#include "runtime/Tensors.h"
#include "runtime/executor/PlacedCall.h"

#include <llvm/ADT/Hashing.h>
#include <llvm/ADT/STLExtras.h>

#include <cstring>
#include <numeric>

namespace memopt::runtime {
namespace {

using ir::Access;
using ir::Role;

template <class Value> Value *as(std::byte *address) { return reinterpret_cast<Value *>(address); }

template <class Value> double sumOfSquares(const Value *values, int64_t count) {
  return std::accumulate(values, values + count, 0.0,
                         [](double sum, double value) { return sum + value * value; });
}

} // namespace

PagedState::PagedState(Store &store, Pager &pager, bool accumulates, const std::vector<int32_t> &accumulated)
    : store(store), pager(pager), accumulates(accumulates) {
  int64_t partialTotal = 0;
  for (const ir::Chunk &chunk : store.layout().chunks) {
    ChunkPages &pages = chunks.emplace_back(ChunkPages{&chunk, addPage(chunk.weightBuffer())});
    for (const ir::ChunkMember &member : chunk.members) {
      members[member.name] = {&pages, &member, partialTotal};
      if (!member.pieces.empty())
        partialTotal += partialCount(member.size.count / elementSizes(*chunk.format).weight);
    }
    addOptimizerPages(pages);
  }
  controls = addScalars({2 * sizeof(Controls)});
  partials = addScalars(Bytes{sizeof(double)} * partialTotal);
  settings = addScalars(ir::kSettingsPair * store.layout().trainedCount);
  stats = addScalars({sizeof(GradientStats)});
  for (auto &[name, member] : members)
    if (llvm::is_contained(accumulated, member.member->trainedIndex))
      countGradient(member);
}

void PagedState::addOptimizerPages(ChunkPages &pages) {
  const ir::Chunk &chunk = *pages.chunk;
  if (chunk.format)
    pages.gradients = addPage(chunk.gradientBuffer(accumulates));
  for (size_t slice = 0; slice < chunk.slices.size(); ++slice)
    pages.slices.push_back(addPage(chunk.sliceBuffer(slice)));
}

void PagedState::reload(bool wide) {
  accumulates = wide;
  std::erase_if(all, [](const PagePtr &page) {
    return page->role == Role::Gradient || page->role == Role::OptimizerState;
  });
  for (ChunkPages &pages : chunks) {
    pages.slices.clear();
    addOptimizerPages(pages);
  }
}

PagePtr PagedState::addPage(const ir::Buffer &buffer) {
  const AccessOrder::Key key = llvm::hash_combine(buffer.role, buffer.name);
  return all.emplace_back(pager.addState(store.hostCopy(buffer), buffer.size, buffer.role, key));
}

PagePtr PagedState::addScalars(Bytes size) {
  const AccessOrder::Key key = llvm::hash_combine(Role::Input, all.size());
  return all.emplace_back(pager.addState(store.pool.device().allocateHost(size), size, Role::Input, key));
}

at::Tensor PagedState::tensorFor(const StateTensor &tensor) {
  const ir::Operand &view = tensor.view;
  const auto found = members.find(tensor.name);
  if (found == members.end())
    return tensorOn(pager.makeStorage(addPage({extent(view), tensor.role, tensor.name})), view);
  const Member &member = found->second;
  return tensorOn(pager.makeStorage(member.pages->weights, member.member->offset, extent(view)), view);
}

/// Records a gradient that is in the store already, with its sum of squares.
void PagedState::countGradient(Member &member) {
  member.hasGradient = true;
  const WeightFormat format = *member.pages->chunk->format;
  const ElementSizes sizes = elementSizes(format);
  std::byte *start =
      member.pages->gradients->host + member.member->gradientOffset.count / sizes.weight * sizes.wideGradient;
  const int64_t count = member.member->size.count / sizes.weight;
  as<double>(partials->host)[member.firstPartial] = format == WeightFormat::F64
                                                        ? sumOfSquares(as<double>(start), count)
                                                        : sumOfSquares(as<float>(start), count);
}

void PagedState::writeControls(const UpdateControl &control) {
  // A parameter may get its first gradient in any batch of an update, so there are controls for both cases.
  pager.forgetDeviceCopy(*controls);
  for (int first = 0; first < 2; ++first) {
    as<Controls>(controls->host)[first] = control.controls();
    as<Controls>(controls->host)[first].firstBatch = first;
  }
}

void PagedState::beginBatch(const UpdateControl &control) {
  writeControls(control);
  for (ChunkPages &pages : chunks)
    pages.collected = 0;
  if (!control.isFirstBatch())
    return;
  pager.forgetDeviceCopy(*partials);
  std::memset(partials->host, 0, partials->size.count);
  for (auto &[name, member] : members)
    member.hasGradient = false;
  dropGradients();
}

void PagedState::dropGradients() {
  for (ChunkPages &pages : chunks) {
    if (pages.gradients) {
      pager.forgetDeviceCopy(*pages.gradients);
      pages.gradients->hostIsCurrent = false;
    }
  }
}

void PagedState::collect(const std::string &name, const at::Tensor &gradient, AccessOrder::Key key) {
  Member &member = members.at(name);
  ChunkPages &pages = *member.pages;
  const WeightFormat format = *pages.chunk->format;
  const int64_t weightSize = elementSizes(format).weight;
  const int64_t gradientSize = accumulates ? elementSizes(format).wideGradient : weightSize;
  const bool first = !std::exchange(member.hasGradient, true);
  {
    Pager::Call call(pager, key);
    std::byte *source = call.use(Pager::pageOf(gradient), Access::Read) +
                        Pager::startOf(gradient.storage()).count + gradient.storage_offset() * weightSize;
    std::byte *target =
        call.use(pages.gradients, pages.gradients->hasData() ? Access::Write : Access::Define);
    store.pool.device().launch(
        optimizer::Collect{format, accumulates, gradient.numel(), source,
                           target + member.member->gradientOffset.count / weightSize * gradientSize,
                           as<double>(call.use(partials, Access::Write)) + member.firstPartial,
                           as<Controls>(call.use(controls, Access::Read)) + int{first}});
  }
  if (++pages.collected == pages.chunk->members.size() && !pages.updatesOnDevice)
    pager.writeBack(*pages.gradients);
}

std::vector<int32_t> PagedState::parametersWithGradients() const {
  std::vector<int32_t> found;
  for (const auto &[name, member] : members)
    if (member.hasGradient)
      found.push_back(member.member->trainedIndex);
  return found;
}

GradientStats PagedState::finish() {
  {
    Pager::Call call(pager, stats->key);
    store.pool.device().launch(optimizer::Finish{partials->size.count / static_cast<int64_t>(sizeof(double)),
                                                 as<double>(call.use(partials, Access::Read)),
                                                 as<Controls>(call.use(controls, Access::Read)),
                                                 as<GradientStats>(call.use(stats, Access::Define))});
  }
  pager.writeBack(*stats);
  pager.synchronize();
  return *as<GradientStats>(stats->host);
}

optimizer::Update
PagedState::placeUpdate(const Member &member, const ir::Piece &piece,
                        llvm::function_ref<std::byte *(const PagePtr &, Access)> address) const {
  const ChunkPages &pages = *member.pages;
  const std::array buffers{&pages.weights, &pages.gradients, &pages.slices[piece.slice], &settings, &stats};
  const ir::Node call =
      ir::updateCall(*pages.chunk->format, accumulates, *member.member, piece, {0, 1, 2, 3, 4});
  const std::vector<std::byte *> addresses = c10::fmap(call.operands, [&](const ir::Operand &operand) {
    return address(*buffers[operand.buffer], operand.access);
  });
  return std::get<optimizer::Update>(placeBuiltin(call, addresses));
}

void PagedState::updateOnHost(ChunkPages &pages) {
  pager.prepareForWrite(*pages.weights);
  std::vector<Page *> used{pages.weights.get(), pages.gradients.get()};
  for (const PagePtr &slice : pages.slices)
    used.push_back(slice.get());
  for (Page *page : used) {
    pager.writeBack(*page);
    pager.forgetDeviceCopy(*page);
  }
  std::vector<optimizer::Update> work;
  for (const ir::ChunkMember &member : pages.chunk->members)
    if (const Member &state = members.at(member.name); state.hasGradient)
      for (const ir::Piece &piece : member.pieces)
        work.push_back(placeUpdate(state, piece, [](const PagePtr &page, Access) { return page->host; }));
  // The next step may replace the stats before an update that it does not wait for has run.
  pager.runOnHost(used, [work = std::move(work), kept = *as<GradientStats>(stats->host)] {
    for (optimizer::Update piece : work) {
      piece.stats = &kept;
      optimizer::runOnHost(piece);
    }
  });
}

void PagedState::updateOnDevice(ChunkPages &pages) {
  for (const ir::ChunkMember &member : pages.chunk->members) {
    const Member &state = members.at(member.name);
    for (const ir::Piece &piece : state.hasGradient ? member.pieces : std::vector<ir::Piece>{}) {
      Pager::Call call(pager, llvm::hash_combine(member.name, piece.first));
      store.pool.device().launch(placeUpdate(
          state, piece, [&call](const PagePtr &page, Access access) { return call.use(page, access); }));
    }
  }
}

std::vector<int32_t> PagedState::update(const UpdateControl &control, const GradientStats &result,
                                        Bytes spare) {
  std::vector<int32_t> updated;
  if (result.skip)
    return updated;
  pager.forgetDeviceCopy(*settings);
  std::ranges::copy(control.settingsTable(), as<UpdateSettings>(settings->host));
  onDeviceBytes = {};
  std::vector<ChunkPages *> onDevice;
  for (ChunkPages &pages : chunks) {
    const size_t before = updated.size();
    for (const ir::ChunkMember &member : pages.chunk->members)
      if (members.at(member.name).hasGradient)
        updated.push_back(member.trainedIndex);
    const Bytes size = pages.chunk->optimizerBytes();
    pages.updatesOnDevice = onDeviceBytes + size <= spare;
    if (pages.updatesOnDevice)
      onDeviceBytes += size;
    if (updated.size() > before && pages.updatesOnDevice)
      onDevice.push_back(&pages);
    else if (updated.size() > before)
      updateOnHost(pages);
  }
  for (ChunkPages *pages : onDevice)
    updateOnDevice(*pages);
  return updated;
}

void PagedState::settle() {
  for (const PagePtr &page : all) {
    if (!page->offset)
      continue;
    pager.writeBack(*page);
    pager.forgetDeviceCopy(*page);
  }
  pager.synchronize();
}

} // namespace memopt::runtime
