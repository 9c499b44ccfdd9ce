#include "runtime/optimizer/Isa.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace memopt::optimizer {
namespace {

Isa detectIsa() {
#ifdef __x86_64__
  // Older Clang does not know F16C by name.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  __builtin_cpu_init();
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? Isa::Avx512 : Isa::Avx2;
#endif
  return Isa::Portable;
}

Isa requestedIsa() {
  const char *text = std::getenv("MEMOPT_CPU_ISA");
  if (!text || !*text)
    return Isa::Avx512;
  for (Isa isa : {Isa::Portable, Isa::Avx2, Isa::Avx512})
    if (std::string_view(text) == nameOf(isa))
      return isa;
  std::fprintf(stderr, "warning: ignoring MEMOPT_CPU_ISA=%s; set it to avx512, avx2 or portable\n", text);
  return Isa::Avx512;
}

} // namespace

const char *nameOf(Isa isa) { return isa == Isa::Avx512 ? "avx512" : isa == Isa::Avx2 ? "avx2" : "portable"; }

Isa supportedIsa() {
  static const Isa isa = detectIsa();
  return isa;
}

Isa defaultIsa() {
  static const Isa isa = std::min(supportedIsa(), requestedIsa());
  return isa;
}

} // namespace memopt::optimizer
