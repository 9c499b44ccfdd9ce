#include "tests/runtime/optimizer/Harness.h"

namespace memopt::optimizer::test {
namespace {

/// They need different numbers of blocks, and every second one is not aligned.
constexpr std::array<int64_t, kMostInKernel> kCounts{1,    70001, 16384, 203,  8193, 0,   4096, 33,
                                                     9000, 7,     257,   2049, 512,  129, 3,    20000};
constexpr int64_t kRoom = 200000;

class TogetherTest : public KernelTest {
protected:
  template <class Work> static void expectSameAsOneByOne(const std::vector<Work> &works, Memory &memory) {
    const auto contents = [&] { return std::vector(memory.data(), memory.data() + memory.size()); };
    const std::vector<std::byte> before = contents();
    for (const Work &work : works)
      run(work, memory);
    const std::vector<std::byte> expected = contents();
    std::ranges::copy(before, memory.data());

    run(works, memory);

    EXPECT_TRUE(expected != before);
    EXPECT_TRUE(contents() == expected);
  }

  static std::byte *filled(Memory &memory, Type type, size_t index, double low = -1) {
    const Array array = memory.array(type, kCounts[index], static_cast<int>(index % 2));
    array.fill(low, 1, memory.size());
    return array.data;
  }
};

TEST_P(TogetherTest, CollectsGiveTheBitsOfSeparateOnes) {
  for (const bool accumulate : {false, true}) {
    Memory memory(kRoom);
    const Controls *controls = memory.place(Controls{.firstBatch = false});
    std::vector<Collect> works(kMostInKernel);
    for (size_t index = 0; index < works.size(); ++index)
      works[index] = {WeightFormat::SplitBF16,
                      accumulate,
                      kCounts[index],
                      filled(memory, Type::BF16, index),
                      filled(memory, gradientType(WeightFormat::SplitBF16, accumulate), index),
                      reinterpret_cast<double *>(memory.array(Type::F64, partialCount(kCounts[index])).data),
                      controls};
    expectSameAsOneByOne(works, memory);
  }
}

TEST_P(TogetherTest, UpdatesKeepTheirOwnSettings) {
  for (const bool encodes : {false, true}) {
    Memory memory(kRoom);
    const auto slot = [&](size_t index) {
      std::byte *plain = filled(memory, Type::F32, index, 0.01);
      if (!encodes)
        return plain;
      const int64_t size = slotBytes(WeightFormat::F32, true, kCounts[index]);
      std::byte *blocks = memory.array(Type::F32, size / 4).data;
      std::fill_n(blocks, size, std::byte{});
      encodeSlot(WeightFormat::F32, blocks, 0, kCounts[index], plain);
      return blocks;
    };
    std::vector<Update> works(kMostInKernel);
    for (size_t index = 0; index < works.size(); ++index) {
      UpdateSettings rule{.learningRate = 0.01 * static_cast<double>(index + 1),
                          .beta1 = 0.9,
                          .beta2 = 0.99,
                          .epsilon = 1e-3,
                          .biasCorrection1 = 0.271,
                          .biasCorrection2 = 0.029701};
      rule.kind = index % 3 == 0 ? Optimizer::Sgd : Optimizer::AdamW;
      works[index] = {WeightFormat::F32,
                      false,
                      kCounts[index],
                      filled(memory, Type::F32, index),
                      filled(memory, Type::F32, index),
                      {slot(index), slot(index)},
                      nullptr,
                      memory.place(rule),
                      nullptr,
                      encodes};
    }
    expectSameAsOneByOne(works, memory);
  }
}

// The host has no launches to save.
INSTANTIATE_TEST_SUITE_P(, TogetherTest, testing::Values(Backend{}), testing::PrintToStringParamName());

} // namespace
} // namespace memopt::optimizer::test
