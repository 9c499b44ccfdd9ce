#include "benchmarks/optimizer/Workload.h"

#include <random>

namespace memopt::optimizer {

std::vector<uint16_t> makePattern() {
  std::mt19937 generator(0);
  std::uniform_int_distribution<uint16_t> bits(0x3A00, 0x3CFF); // 2^-11 to 2^-5.
  std::vector<uint16_t> pattern(1 << 20);
  for (uint16_t &value : pattern)
    value = bits(generator);
  return pattern;
}

void reportRates(benchmark::State &state, int64_t elements, int bytesPerElement) {
  const auto rate = [&](int64_t amount) {
    return benchmark::Counter(static_cast<double>(amount), benchmark::Counter::kIsIterationInvariantRate);
  };
  state.counters["parameters"] = rate(elements);
  state.counters["bytes"] = rate(elements * bytesPerElement);
}

} // namespace memopt::optimizer
