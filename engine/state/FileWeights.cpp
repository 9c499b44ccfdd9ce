#include "engine/state/FileWeights.h"

#include "runtime/Operators.h"
#include "runtime/Tensors.h"
#include "runtime/state/StateValues.h"
#include "support/Parallel.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/xxhash.h>

namespace memopt::engine {
namespace {

/// The XXH64 of the little-endian XXH64 of each MiB of the elements, in row-major order.
std::string checksumOfValue(const at::Tensor &value) {
  constexpr int64_t kPart = 1 << 20;
  const runtime::PlainDispatch plain;
  const at::Tensor dense = value.contiguous();
  const llvm::StringRef bytes(static_cast<const char *>(dense.const_data_ptr()), dense.nbytes());
  std::vector<uint64_t> parts(divideUp(std::ssize(bytes), kPart));
  parallelFor(std::ssize(bytes), kPart, [&](int64_t begin, int64_t end) {
    parts[begin / kPart] = llvm::xxHash64(bytes.slice(begin, end));
  });
  return llvm::utohexstr(llvm::xxHash64(
      llvm::StringRef(reinterpret_cast<const char *>(parts.data()), parts.size() * sizeof(uint64_t))));
}

at::Tensor valueInFile(runtime::StateTensor tensor) {
  const runtime::PlainDispatch plain;
  tensor.source.reset();
  return runtime::denseSource(tensor);
}

} // namespace

std::string FileWeights::presentChecksum(const runtime::StateTensor &tensor, Checksums &read) {
  const runtime::PlainDispatch plain;
  const runtime::StateTensor &kept = store.tensor(tensor.role, tensor.name);
  if (kept.origin && !kept.source.defined() && (runtime::isRoundedAndFrozen(kept) || store.isUntouched(kept)))
    return fileChecksum(kept);
  if (runtime::isRounded(kept) || kept.role != ir::Role::Parameter)
    return checksumOfValue(store.read(tensor.role, tensor.name, std::nullopt));
  for (const ir::Chunk &chunk : store.layout().wholeChunks())
    if (!read.contains(kept.name) && std::ranges::count(chunk.members, kept.name, &ir::ChunkMember::name) > 0)
      store.access(kept.role, chunk.name, /*writes=*/false, [&](std::byte *weights) {
        for (const ir::ChunkMember &member : chunk.members)
          read[member.name] = checksumOfValue(runtime::tensorAt(
              weights + member.offset.count, store.tensor(kept.role, member.name).view, c10::kCPU));
      });
  return read[kept.name];
}

const std::string &FileWeights::fileChecksum(const runtime::StateTensor &tensor) {
  std::string &checksum = ofFiles[tensor.name];
  if (checksum.empty())
    checksum = checksumOfValue(valueInFile(tensor));
  return checksum;
}

bool FileWeights::isAsLoaded(const runtime::StateTensor &tensor, Checksums &read) {
  if (!tensor.origin || tensor.format || tensor.role != ir::Role::Parameter ||
      runtime::hasLostItsDigits(store.tensor(tensor.role, tensor.name)))
    return false;
  const std::string present = presentChecksum(tensor, read);
  return tensor.origin->file->isInPlace() && present == fileChecksum(tensor);
}

FileWeights::Checksums FileWeights::findUnchanged() {
  Checksums found, read;
  for (const ir::Chunk &chunk : store.layout().wholeChunks())
    for (const ir::ChunkMember &member : chunk.members)
      if (isAsLoaded(store.tensor(ir::Role::Parameter, member.name), read))
        found[member.name] = ofFiles.at(member.name);
  return found;
}

FileWeights::Match FileWeights::find(const runtime::StateTensor &tensor, const std::string &checksum,
                                     Checksums &read) {
  if (presentChecksum(tensor, read) == checksum)
    return Match::Store;
  return tensor.origin && fileChecksum(tensor) == checksum ? Match::File : Match::None;
}

void FileWeights::reload(const runtime::StateTensor &tensor) {
  store.write(tensor.role, tensor.name, valueInFile(tensor));
}

} // namespace memopt::engine
