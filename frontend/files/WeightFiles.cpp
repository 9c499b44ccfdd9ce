#include "frontend/files/WeightFiles.h"

#include "frontend/files/MappedFile.h"
#include "frontend/files/TensorFile.h"
#include "support/DiskCache.h"
#include "support/Failure.h"
#include "support/Resources.h"
#include "support/Units.h"

#include <ATen/ops/empty.h>
#include <llvm/ADT/StringRef.h>
#include <nlohmann/json.hpp>

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

namespace memopt::frontend {
namespace {

using checkpoint::DataFile;
using checkpoint::FileRange;

const int64_t kPageBytes = ::sysconf(_SC_PAGESIZE);

/// Owns a storage: a private mapping of a range of a file, or of zeros if it has none.
struct WeightMapping {
  FileRange range;
  char *pages;
  size_t length;

  static void drop(void *context) {
    const std::unique_ptr<WeightMapping> mapping(static_cast<WeightMapping *>(context));
    ::munmap(mapping->pages, mapping->length);
  }
};

c10::DataPtr mapRange(FileRange range, size_t size) {
  const int64_t skipped = range.offset % kPageBytes;
  const size_t length = roundUp(std::max<int64_t>(skipped + static_cast<int64_t>(size), 1), kPageBytes);
  // MAP_NORESERVE lets more than the machine's memory be mapped writable.
  void *pages = ::mmap(nullptr, length, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_NORESERVE | (range.file ? 0 : MAP_ANONYMOUS),
                       range.file ? range.file->descriptor() : -1, range.offset - skipped);
  if (pages == MAP_FAILED)
    throw Failure("cannot map " + toString(Bytes{static_cast<int64_t>(size)}) +
                      " of weights: " + std::generic_category().message(errno),
                  "raise the process's limit on virtual memory");
  auto *mapping = new WeightMapping{std::move(range), static_cast<char *>(pages), length};
  return {mapping->pages + skipped, mapping, WeightMapping::drop, c10::kCPU};
}

c10::Storage storageOf(FileRange range, size_t size) {
  return {c10::Storage::use_byte_size_t(), size, mapRange(std::move(range), size)};
}

const WeightMapping *mappingOf(const at::TensorBase &tensor) {
  if (!tensor.defined() || !tensor.has_storage())
    return nullptr;
  return tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().cast_context<WeightMapping>(
      WeightMapping::drop);
}

/// Whether mapped memory still has the bytes of that range, or zeros if it has no file.
bool isAsInFile(const char *data, size_t size, const FileRange &range) {
  const int64_t skipped = reinterpret_cast<intptr_t>(data) % kPageBytes;
  if (hasPrivatePages(data - skipped, roundUp(skipped + static_cast<int64_t>(size), kPageBytes)) == false)
    return true;
  constexpr size_t kBlock = size_t{1} << 20;
  std::vector<char> block(std::min(kBlock, size));
  for (size_t done = 0; done < size; done += kBlock) {
    const size_t count = std::min(kBlock, size - done);
    if (range.file)
      range.file->read(range.offset + static_cast<int64_t>(done), block.data(), static_cast<int64_t>(count));
    if (std::memcmp(block.data(), data + done, count) != 0)
      return false;
  }
  return true;
}

/// The path and the offset, if that memory is a private mapping of a file that still has its name.
std::optional<std::pair<std::string, int64_t>> findMappedFile(const void *data, size_t size) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t start = 0, end = 0;
    llvm::StringRef rest = line;
    if (rest.consumeInteger(16, start) || !rest.consume_front("-") || rest.consumeInteger(16, end) ||
        end <= address)
      continue;
    std::istringstream fields(rest.str());
    std::string permissions, device, path;
    int64_t offset = 0;
    ino_t inode = 0;
    std::getline(fields >> permissions >> std::hex >> offset >> device >> std::dec >> inode >> std::ws, path);
    if (struct stat now{}; start <= address && address + size <= end && permissions.ends_with('p') &&
                           ::stat(path.c_str(), &now) == 0 && now.st_ino == inode)
      return {{path, offset + static_cast<int64_t>(address - start)}};
    break;
  }
  return std::nullopt;
}

std::vector<std::string> shardsListedIn(const std::filesystem::path &index) {
  const checkpoint::File file(index, checkpoint::File::Access::Read);
  std::set<std::string> shards;
  try {
    const nlohmann::json listing =
        nlohmann::json::parse(file.read(0, std::min(file.size(), checkpoint::kLargestHeader)));
    for (const nlohmann::json &name : listing.at("weight_map"))
      shards.insert(index.parent_path() / std::filesystem::path(name.get<std::string>()).filename());
  } catch (const nlohmann::json::exception &) {
    throw Failure(index.string() + " is damaged: it lists no shards", "copy or download it again");
  }
  return {shards.begin(), shards.end()};
}

std::vector<std::string> weightFilesAt(const std::string &path) {
  std::error_code error;
  if (!std::filesystem::is_directory(path, error))
    return {path};
  for (const auto &entry : std::filesystem::directory_iterator(path, error))
    if (entry.path().filename().string().ends_with(".safetensors.index.json"))
      return shardsListedIn(entry.path());
  std::vector<std::string> paths;
  for (const auto &entry : std::filesystem::directory_iterator(path, error))
    if (entry.path().extension() == ".safetensors" && !entry.path().filename().string().starts_with('.'))
      paths.push_back(entry.path());
  if (paths.empty())
    throw Failure(path + " has no .safetensors file", "name the folder or the file that holds the weights");
  std::ranges::sort(paths);
  return paths;
}

} // namespace

std::vector<std::pair<std::string, at::Tensor>> mapWeights(const std::string &path) {
  std::vector<std::pair<std::string, at::Tensor>> weights;
  std::set<std::string> names;
  for (const std::string &each : weightFilesAt(path)) {
    const std::shared_ptr<DataFile> file = DataFile::open(std::filesystem::absolute(each));
    const checkpoint::SafetensorsReader reader(each);
    for (const auto &[name, stored] : reader.tensors()) {
      if (!names.insert(name).second)
        throw Failure("two files in " + path + " hold " + name.substr(0, 200),
                      "keep only one model's files there");
      const auto [type, shape] = torchTypeOf(name, stored.type);
      // Kernels need each element aligned.
      if (stored.size == 0 || stored.offset % static_cast<int64_t>(c10::elementSize(type)) != 0)
        weights.emplace_back(name, readTensor(reader, name));
      else
        weights.emplace_back(
            name, at::empty({0}, type).set_(storageOf({file, stored.offset}, stored.size), 0, shape));
    }
  }
  return weights;
}

std::optional<FileRange> originOf(const at::TensorBase &tensor) {
  const WeightMapping *mapping = mappingOf(tensor);
  if (!mapping || !mapping->range.file || !tensor.is_non_overlapping_and_dense() || tensor.is_conj() ||
      tensor.is_neg())
    return std::nullopt;
  FileRange range{mapping->range.file,
                  mapping->range.offset + tensor.storage_offset() * tensor.element_size()};
  range.file->requireUnchanged();
  if (!isAsInFile(static_cast<const char *>(tensor.const_data_ptr()), tensor.nbytes(), range))
    return std::nullopt;
  return range;
}

bool releaseWeightPages(const at::TensorBase &tensor) {
  const WeightMapping *mapping = mappingOf(tensor);
  return mapping &&
         isAsInFile(static_cast<const char *>(tensor.storage().data()), tensor.storage().nbytes(),
                    mapping->range) &&
         ::madvise(mapping->pages, mapping->length, MADV_DONTNEED) == 0;
}

at::Tensor placeholderFor(const at::Tensor &meta) {
  return at::empty({0}, meta.options().device(c10::kCPU))
      .set_(storageOf({}, meta.storage().nbytes()), meta.storage_offset(), meta.sizes(), meta.strides())
      .set_requires_grad(meta.requires_grad());
}

void makePlaceholder(const c10::Storage &storage) {
  storage.set_data_ptr_noswap(mapRange({}, storage.nbytes()));
}

bool isPlaceholder(const at::TensorBase &tensor) {
  const WeightMapping *mapping = mappingOf(tensor);
  return mapping && !mapping->range.file && isAsInFile(mapping->pages, mapping->length, {});
}

bool WeightLoader::adopt(const std::vector<at::Tensor> &tensors) {
  const auto adoptOne = [&](const at::Tensor &tensor) {
    if (const WeightMapping *own = mappingOf(tensor))
      return own->range.file != nullptr;
    if (!tensor.is_cpu() || !tensor.has_storage() || tensor.storage().resizable() ||
        tensor.storage().nbytes() == 0)
      return false;
    const c10::Storage &storage = tensor.storage();
    const auto found = findMappedFile(storage.data(), storage.nbytes());
    if (!found)
      return false;
    std::shared_ptr<DataFile> &file = files[found->first];
    if (!file)
      file = DataFile::open(found->first);
    const FileRange range{file, found->second};
    if (!isAsInFile(static_cast<const char *>(storage.data()), storage.nbytes(), range))
      return false;
    storage.set_data_ptr_noswap(mapRange(range, storage.nbytes()));
    return true;
  };
  return std::ranges::count_if(tensors, adoptOne) == std::ssize(tensors);
}

void WeightLoader::spill(const at::Tensor &tensor, const std::vector<at::Tensor> &sources) {
  if (!std::ranges::all_of(sources, releaseWeightPages))
    return;
  if (!spillFile)
    spillFile = DataFile::createIn(folder.empty() ? inCache("weights").string() : folder);
  for (const auto &[path, file] : files)
    spillFile->sources.insert(file);
  const c10::Storage &storage = tensor.storage();
  const auto size = static_cast<int64_t>(storage.nbytes());
  const FileRange range = spillFile->reserve(size);
  spillFile->write(range.offset, storage.data(), size);
  storage.set_data_ptr_noswap(mapRange(range, size));
  releaseFreedMemory();
}

} // namespace memopt::frontend
