#include "support/Cards.h"
#include "support/Failure.h"

#include <gmock/gmock.h>

#include <unistd.h>

#include <filesystem>
#include <fstream>

namespace memopt {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

class MachineFile : public testing::Test {
protected:
  ~MachineFile() override { std::filesystem::remove(path); }

  MachineDescription read(const std::string &text) const {
    std::ofstream(path) << text;
    return findMachine(path);
  }

  const std::string path = testing::TempDir() + "machine-" + std::to_string(::getpid()) + ".json";
};

TEST(Cards, AreFoundInAnyCaseAndSpacing) {
  for (const char *name : {"rtx-4090", "RTX 4090", "rtx_4090", "4090", "NVIDIA GeForce RTX 4090"})
    EXPECT_EQ(findMachine(name).machine.name, "rtx-4090") << name;
  EXPECT_EQ(findMachine("Tesla T4").machine.name, "t4");
  EXPECT_EQ(findMachine("A100 80GB").machine.name, "a100");
  EXPECT_EQ(findMachine("A100 40GB").machine.name, "a100-40gb");
}

TEST(Cards, AreListedForANameThatIsNone) {
  EXPECT_THAT([] { findMachine("rtx-409"); },
              ThrowsMessage<Failure>(AllOf(HasSubstr("rtx-4090, rtx-5090"), HasSubstr("hint: "))));
  EXPECT_THAT([] { findMachine("rtx-4090.json"); }, ThrowsMessage<Failure>(HasSubstr("does not exist")));
}

TEST_F(MachineFile, KeepsAllThatACardSays) {
  for (const std::string &name : cardNames()) {
    const std::string text = toJsonText(findMachine(name));
    const MachineDescription again = read(text);

    EXPECT_EQ(toJsonText(again), text);
    EXPECT_EQ(again.gpu.value_or(GpuSpec{}).hasBf16(), name != "t4");
  }
}

TEST_F(MachineFile, NeedNotDescribeAGpu) { EXPECT_FALSE(read(toJsonText({})).gpu); }

TEST_F(MachineFile, RefusesARateInTheWrongUnit) {
  const GpuSpec gpu{
      .memory = {24'000'000'000}, .bandwidth = {1e12}, .fp64 = {1e12}, .fp32 = {1e12}, .fp16 = {165}};

  EXPECT_THAT([&] { read(toJsonText({{}, gpu})); }, ThrowsMessage<Failure>(HasSubstr("the GPU's fp16")));
}

} // namespace
} // namespace memopt
