/// \file
/// Runs one kernel on guarded memory, in any of the host's instruction sets or on a GPU.
#pragma once

#include "runtime/optimizer/Isa.h"
#include "tests/runtime/optimizer/Reference.h"

#include <gtest/gtest.h>

#include <cstring>
#include <memory>
#include <optional>
#include <vector>

namespace memopt::optimizer::test {

/// A view of numbers of one type.
struct Array {
  Type type = Type::F32;
  std::byte *data = nullptr;
  int64_t count = 0;

  double operator[](int64_t index) const { return decode(type, data + index * sizeOf(type)); }
  void set(int64_t index, double value) const { encode(type, value, data + index * sizeOf(type)); }
  std::vector<std::byte> bytes() const { return {data, data + count * sizeOf(type)}; }

  /// With repeatable random numbers in [low, high).
  void fill(double low, double high, unsigned seed) const;
};

/// All the operands of a kernel in one block, each between guard bytes. Fresh arrays hold NaNs.
class Memory {
public:
  /// Has room for a few arrays of `count` elements.
  explicit Memory(int64_t count);

  /// Starts `shift` elements past a 256-byte boundary.
  Array array(Type type, int64_t count, int shift = 0) {
    return {type, take(count * sizeOf(type), shift * sizeOf(type)), count};
  }
  template <class T> T *place(const T &value) { return new (take(sizeof(T), 0)) T(value); }

  std::byte *data() const { return block.get(); }
  size_t size() const { return used; }
  bool guardsAreIntact() const;

private:
  struct Free {
    void operator()(std::byte *pointer) const { std::free(pointer); }
  };
  std::byte *take(size_t size, size_t shift);

  size_t capacity, used = 0;
  std::unique_ptr<std::byte, Free> block;
  std::vector<std::pair<size_t, size_t>> guards;
};

struct Backend {
  std::optional<Isa> isa; ///< Empty for CUDA.
};
void PrintTo(const Backend &backend, std::ostream *stream);

/// Skips a backend that this machine lacks. Each `run` also checks the guards.
class KernelTest : public testing::TestWithParam<Backend> {
protected:
  void SetUp() override;
  static void run(const Collect &work, Memory &memory) { run(std::vector{work}, memory); }
  static void run(const Finish &work, Memory &memory);
  static void run(const Update &work, Memory &memory) { run(std::vector{work}, memory); }
  /// On a GPU these are one kernel.
  static void run(const std::vector<Collect> &works, Memory &memory);
  static void run(const std::vector<Update> &works, Memory &memory);
};

inline auto allBackends() {
  return testing::Values(Backend{Isa::Portable}, Backend{Isa::Avx2}, Backend{Isa::Avx512}, Backend{});
}

/// Counts around the widths of vectors, packs and blocks.
inline constexpr std::array<int64_t, 12> kAwkwardCounts{0, 1, 3, 7, 8, 15, 17, 31, 33, 257, 1023, 2049};

/// Equal, or both NaN.
inline bool same(double a, double b) { return a == b || (a != a && b != b); }

} // namespace memopt::optimizer::test
