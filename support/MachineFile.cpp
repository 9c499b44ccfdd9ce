#include "support/MachineFile.h"

#include "support/Cards.h"
#include "support/Failure.h"
#include "support/TextFile.h"

#include <llvm/ADT/StringExtras.h>
#include <nlohmann/json.hpp>

#include <filesystem>

namespace memopt {
namespace {

constexpr int kFormatVersion = 1;
constexpr std::array<std::pair<const char *, Bandwidth Machine::*>, 9> kRates{{
    {"to_device", &Machine::toDevice},
    {"to_host", &Machine::toHost},
    {"to_device_duplex", &Machine::toDeviceDuplex},
    {"to_host_duplex", &Machine::toHostDuplex},
    {"to_device_busy", &Machine::toDeviceBusy},
    {"to_host_busy", &Machine::toHostBusy},
    {"host_update", &Machine::hostUpdate},
    {"host_update_busy", &Machine::hostUpdateBusy},
    {"device_update", &Machine::deviceUpdate},
}};

struct FlopKey {
  const char *key;
  FlopRate GpuSpec::*member;
  bool isRequired;
};

constexpr std::array<FlopKey, 5> kFlopRates{{{"fp64", &GpuSpec::fp64, true},
                                             {"fp32", &GpuSpec::fp32, true},
                                             {"tf32", &GpuSpec::tf32, false},
                                             {"fp16", &GpuSpec::fp16, true},
                                             {"bf16", &GpuSpec::bf16, false}}};

constexpr const char *kHint = "`mem-opt machine [CARD] -o FILE` writes one to start from";

GpuSpec readGpu(const nlohmann::json &json, const std::string &path) {
  const auto number = [&](const nlohmann::json &object, const char *key) {
    const auto value = object.at(key).get<double>();
    if (value < 1e6 || value > 1e18)
      throw Failure("the GPU's " + std::string(key) + " in " + path + " is not between 1e6 and 1e18",
                    "give it in bytes or operations, such as 24e9");
    return value;
  };
  GpuSpec gpu{.memory = {std::llround(number(json, "memory_bytes"))},
              .bandwidth = {number(json, "memory_bytes_per_second")}};
  const nlohmann::json &flops = json.at("flops_per_second");
  for (const auto &[key, member, isRequired] : kFlopRates)
    if (isRequired || flops.contains(key))
      gpu.*member = {number(flops, key)};
  return gpu;
}

} // namespace

std::string toJsonText(const MachineDescription &description) {
  const auto &[machine, gpu] = description;
  nlohmann::ordered_json json{{"version", kFormatVersion}, {"name", machine.name}};
  for (const auto &[key, member] : kRates)
    json["bytes_per_second"][key] = std::round((machine.*member).bytesPerSecond);
  json["host_update_share_with_8bit_state"] = machine.encodedShare;
  json["copy_latency_seconds"] = machine.copyLatency.count();
  json["kernel_latency_seconds"] = machine.kernelLatency.count();
  json["interconnect"] = {{"bytes_per_second", machine.interconnect.bytesPerSecond},
                          {"hop_latency_seconds", machine.hopLatency.count()}};
  if (gpu) {
    json["gpu"] = {{"memory_bytes", gpu->memory.count},
                   {"memory_bytes_per_second", gpu->bandwidth.bytesPerSecond}};
    for (const FlopKey &rate : kFlopRates)
      if (const double value = (*gpu.*rate.member).perSecond; value > 0)
        json["gpu"]["flops_per_second"][rate.key] = std::round(value);
  }
  return json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

MachineDescription readMachineFile(const std::string &path) {
  const std::string text = readTextFile(path, "a machine description", /*mostMiB=*/1);
  try {
    const nlohmann::json json = nlohmann::json::parse(text);
    if (json.at("version") != kFormatVersion)
      throw Failure(path + " is a machine description of another version", kHint);
    Machine machine{.name = json.at("name")};
    for (const auto &[key, member] : kRates) {
      machine.*member = {json.at("bytes_per_second").at(key).get<double>()};
      if (!((machine.*member).bytesPerSecond >= 1))
        throw Failure("the rate " + std::string(key) + " in " + path + " is not positive", kHint);
    }
    if (const auto link = json.find("interconnect"); link != json.end()) {
      machine.interconnect = {link->at("bytes_per_second").get<double>()};
      machine.hopLatency = Seconds(std::max(link->at("hop_latency_seconds").get<double>(), 0.0));
      if (!(machine.interconnect.bytesPerSecond > 0))
        throw Failure("the interconnect's rate in " + path + " is not positive", kHint);
    }
    machine.encodedShare =
        std::clamp(json.value("host_update_share_with_8bit_state", machine.encodedShare), 0.01, 1.0);
    machine.copyLatency = Seconds(std::max(json.at("copy_latency_seconds").get<double>(), 0.0));
    machine.kernelLatency = Seconds(std::max(json.at("kernel_latency_seconds").get<double>(), 0.0));
    return {machine, json.contains("gpu") ? std::optional(readGpu(json["gpu"], path)) : std::nullopt};
  } catch (const nlohmann::json::exception &error) {
    const llvm::StringRef cause = llvm::StringRef(error.what()).rsplit("] ").second;
    throw Failure(path + " is not a machine description: " + cause.take_front(120).str(), kHint);
  }
}

MachineDescription findMachine(const std::string &fileOrCard) {
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::status(fileOrCard, error);
  const bool isFile = std::filesystem::exists(status) && !std::filesystem::is_directory(status);
  if (isFile || fileOrCard == "-" || llvm::StringRef(fileOrCard).contains('/') ||
      fileOrCard.ends_with(".json"))
    return readMachineFile(fileOrCard);
  if (std::optional<MachineDescription> card = findCard(fileOrCard))
    return std::move(*card);
  throw Failure("'" + fileOrCard + "' is neither a machine file nor a known card\nnote: the cards are " +
                    llvm::join(cardNames(), ", "),
                "for another card, edit the file that `mem-opt machine CARD -o FILE` writes");
}

} // namespace memopt
