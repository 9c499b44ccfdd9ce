/// \file
/// A file that tensors stay in while a model runs. Everything here throws `Failure`, and any thread may read.
#pragma once

#include "runtime/checkpoint/File.h"

#include <sys/stat.h>

#include <memory>
#include <set>

namespace memopt::checkpoint {

/// The alignment of offsets, sizes and memory that bypassing the page cache needs.
inline constexpr int64_t kDiskBlock = 4096;

class DataFile;

/// Bytes of a file. They stay there while any copy of this lives.
struct FileRange {
  std::shared_ptr<DataFile> file;
  int64_t offset = 0;
};

class DataFile : public std::enable_shared_from_this<DataFile> {
public:
  /// One of the user's, which is only read, and must not change meanwhile.
  static std::shared_ptr<DataFile> open(const std::string &path);

  /// An empty one in `folder`, which is created if need be. It has no name, so no other user can open it, and
  /// it is gone however the process ends.
  static std::shared_ptr<DataFile> createIn(const std::string &folder);

  DataFile(const std::string &path, File::Access access);
  DataFile(const DataFile &) = delete;
  DataFile &operator=(const DataFile &) = delete;
  ~DataFile();

  const std::string &path() const { return file.path(); }
  int descriptor() const { return file.handle(); }

  bool isUnchanged() const;
  void requireUnchanged() const;

  /// Whether a later run would find the same contents at its path or, for one of mem-opt's own, in its
  /// `sources`. A checkpoint's files do not last.
  bool isInPlace() const;

  void read(int64_t offset, void *into, int64_t count) const;

  /// Past the page cache, where the file system allows. `offset` and `into` are aligned, and the latter has
  /// room for whole blocks.
  void readDirect(int64_t offset, void *into, int64_t count) const;

  /// These three are for a file of mem-opt's own. `reserve` takes zeroed space, so that no write finds the
  /// disk full.
  FileRange reserve(int64_t size);
  void write(int64_t offset, const void *from, int64_t count);
  void writeDirect(int64_t offset, const void *from, int64_t count);

  std::set<std::shared_ptr<const DataFile>> sources; ///< The files that its contents were computed from.

private:
  bool isAsOpened(const struct stat &now) const;

  File file;
  int direct; ///< A second descriptor, or -1.
  bool isUnnamed;
  struct stat opened {};
  int64_t reserved = 0;
};

} // namespace memopt::checkpoint
