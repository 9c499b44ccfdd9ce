#include "support/Units.h"

#include <llvm/Support/FormatVariadic.h>

#include <array>

namespace memopt {
namespace {

std::string threeDigits(double value, const char *unit) {
  if (value >= 100)
    return llvm::formatv("{0:f0} {1}", value, unit);
  return llvm::formatv(value >= 10 ? "{0:f1} {1}" : "{0:f2} {1}", value, unit);
}

} // namespace

std::string toString(Bytes size) {
  if (size.count < 1024)
    return std::to_string(size.count) + " B";
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(size.count) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit)
    value /= 1024;
  return threeDigits(value, kUnits[unit]);
}

std::string toString(Seconds time) {
  if (time.count() >= 1)
    return threeDigits(time.count(), "s");
  return time.count() >= 1e-3 ? threeDigits(time.count() * 1e3, "ms") : threeDigits(time.count() * 1e6, "us");
}

} // namespace memopt
