#include "support/Cards.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <cmath>

namespace memopt {
namespace {

/// What a host's memory allows, in GB/s.
struct Host {
  double update, updateBusy; ///< As in `Machine`.
  double copyDuplex, copyBusy;
};

/// Two channels of memory, and sixteen cores of a server with eight channels.
constexpr Host kDesktop{40, 22, 20, 11}, kServer{90, 70, 27, 21};

/// GB/s in each direction, over 16 lanes.
constexpr double kPcie3 = 15.75, kPcie4 = 31.5, kPcie5 = 63;

/// The shares of a link's rate that copies reach, alone and in both directions at once.
constexpr double kLinkShare = 0.75, kDuplexShare = 0.65;

/// The share of the memory's bandwidth that the optimizer's kernel reaches.
constexpr double kUpdateShare = 0.8;

/// What a kernel takes beyond its work: to be launched, to fill the GPU and to drain it.
constexpr Seconds kKernelOverhead{4e-6};

struct Card {
  const char *name, *alias;
  int64_t memoryMiB;
  double gigabytesPerSecond;
  double fp64, fp32, tf32, fp16, bf16; ///< TFLOP/s. A GeForce card has half its fp16 rate if it sums in fp32.
  double link;
  Host host;
};

// clang-format off
constexpr Card kCards[] = {
    {"t4",        "t4-16gb",        15360,  320, 0.25,   8.1,     0,    65,     0, kPcie3, kDesktop},
    {"rtx-3060",  "rtx-3060-12gb",  12288,  360, 0.2,   12.7,  12.7,  25.5,  25.5, kPcie4, kDesktop},
    {"rtx-3090",  "rtx-3090-24gb",  24576,  936, 0.56,  35.6,  35.6,    71,    71, kPcie4, kDesktop},
    {"rtx-4090",  "rtx-4090-24gb",  24564, 1008, 1.3,   82.6,  82.6, 165.2, 165.2, kPcie4, kDesktop},
    {"rtx-5090",  "rtx-5090-32gb",  32607, 1792, 1.6,  104.8, 104.8, 209.5, 209.5, kPcie5, kDesktop},
    {"a100-40gb", "a100-sxm4-40gb", 40960, 1555, 19.5,  19.5,   156,   312,   312, kPcie4, kServer},
    {"a100",      "a100-80gb",      81920, 2039, 19.5,  19.5,   156,   312,   312, kPcie4, kServer},
    {"h100",      "h100-80gb",      81559, 3350, 67,      67,   495,   989,   989, kPcie5, kServer},
    {"h200",      "h200-141gb",    143771, 4800, 67,      67,   495,   989,   989, kPcie5, kServer},
};
// clang-format on

std::string essenceOf(llvm::StringRef name) {
  std::string letters = name.lower();
  std::erase_if(letters, [](char letter) { return !llvm::isAlnum(letter); });
  llvm::StringRef rest = letters;
  for (const char *brand : {"nvidia", "geforce", "tesla", "rtx"})
    rest.consume_front(brand);
  return rest.str();
}

MachineDescription describeCard(const Card &card) {
  const auto rate = [](double gigabytes) { return Bandwidth{std::round(gigabytes * 1e9)}; };
  const auto flops = [](double teraflops) { return FlopRate{std::round(teraflops * 1e12)}; };
  const double duplex = std::min(card.link * kDuplexShare, card.host.copyDuplex);
  Machine machine{.name = card.name,
                  .hostUpdate = rate(card.host.update),
                  .hostUpdateBusy = rate(card.host.updateBusy),
                  .deviceUpdate = rate(card.gigabytesPerSecond * kUpdateShare),
                  .kernelLatency = kKernelOverhead};
  machine.toDevice = machine.toHost = rate(card.link * kLinkShare);
  machine.toDeviceDuplex = machine.toHostDuplex = rate(duplex);
  machine.toDeviceBusy = machine.toHostBusy = rate(std::min(duplex, card.host.copyBusy));
  return {machine, GpuSpec{.memory = {card.memoryMiB << 20},
                           .bandwidth = rate(card.gigabytesPerSecond),
                           .fp64 = flops(card.fp64),
                           .fp32 = flops(card.fp32),
                           .fp16 = flops(card.fp16),
                           .tf32 = flops(card.tf32),
                           .bf16 = flops(card.bf16)}};
}

} // namespace

std::vector<std::string> cardNames() {
  std::vector<std::string> names;
  for (const Card &card : kCards)
    names.emplace_back(card.name);
  return names;
}

std::optional<MachineDescription> findCard(llvm::StringRef name) {
  const std::string wanted = essenceOf(name);
  for (const Card &card : kCards)
    if (wanted == essenceOf(card.name) || wanted == essenceOf(card.alias))
      return describeCard(card);
  return std::nullopt;
}

} // namespace memopt
