/// \file
/// Tensors whose data is a private mapping of a file.
#pragma once

#include <ATen/core/TensorBase.h>

#include <memory>
#include <string>

namespace memopt::frontend {

/// If `tensor` is mapped from a file and unchanged, takes its pages out of the process's resident memory.
/// Reading it again brings them back.
void releasePages(const at::TensorBase &tensor);

/// A whole file, mapped so that writes change only this process's copy. Own it through a `shared_ptr`.
class MappedFile : public std::enable_shared_from_this<MappedFile> {
public:
  /// Throws `Failure` unless `path` is a readable regular file with something in it.
  explicit MappedFile(const std::string &path);
  MappedFile(const MappedFile &) = delete;
  MappedFile &operator=(const MappedFile &) = delete;
  ~MappedFile();

  size_t size() const { return length; }

  /// Copies from the file itself, which makes nothing resident. Returns how many bytes there were.
  size_t read(size_t offset, void *into, size_t count) const;

  /// Memory for a tensor's storage, which keeps the mapping alive.
  c10::DataPtr share(size_t offset);

  /// Drops the pages that lie wholly inside the range, unless something has written to them.
  void release(const char *start, size_t count) const;

private:
  bool isUnchanged(size_t offset, size_t count) const;

  int descriptor = -1;
  char *base = nullptr;
  size_t length = 0;
};

} // namespace memopt::frontend
