/// \file
/// Sizes, rates and durations, as types that never convert into one another.
#pragma once

#include <chrono>
#include <compare>
#include <cstdint>
#include <string>

namespace memopt {

struct Bytes {
  int64_t count = 0;

  friend constexpr std::strong_ordering operator<=>(Bytes a, Bytes b) { return a.count <=> b.count; }
  friend constexpr bool operator==(Bytes, Bytes) = default;
  friend constexpr Bytes operator+(Bytes a, Bytes b) { return {a.count + b.count}; }
  friend constexpr Bytes operator-(Bytes a, Bytes b) { return {a.count - b.count}; }
  friend constexpr Bytes operator*(Bytes a, int64_t times) { return {a.count * times}; }
  friend constexpr Bytes &operator+=(Bytes &a, Bytes b) { return a = a + b; }
  friend constexpr Bytes &operator-=(Bytes &a, Bytes b) { return a = a - b; }
};

inline Bytes scaled(Bytes size, double factor) {
  return {static_cast<int64_t>(static_cast<double>(size.count) * factor)};
}

struct Bandwidth {
  double bytesPerSecond = 0;
};

using Seconds = std::chrono::duration<double>;

inline Seconds operator/(Bytes size, Bandwidth rate) {
  return Seconds(static_cast<double>(size.count) / rate.bytesPerSecond);
}

/// Every arena range starts on a multiple of this, as an allocation from `cudaMalloc` does.
inline constexpr Bytes kAlignment{256};

constexpr int64_t divideUp(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }
constexpr int64_t roundUp(int64_t value, int64_t multiple) { return divideUp(value, multiple) * multiple; }

/// The room that `size` bytes take in the arena.
constexpr Bytes aligned(Bytes size) { return {roundUp(size.count, kAlignment.count)}; }

/// For people: "512 B", "1.50 GiB".
std::string toString(Bytes size);

/// For people: "830 us", "16.3 ms", "1.20 s".
std::string toString(Seconds time);

} // namespace memopt
