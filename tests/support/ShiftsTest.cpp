#include "support/Shifts.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace memopt {
namespace {

Bytes blocks(int64_t count) { return kAlignment * count; }

/// Makes the copies in an arena whose blocks hold their buffer's number, and returns how many buffers left
/// it.
int replay(std::vector<Shift> shifts, Bytes spare, Bytes end) {
  std::vector<int64_t> arena(end.count / kAlignment.count, -1);
  const auto rangeOf = [&](Bytes start, Bytes size) {
    return llvm::MutableArrayRef<int64_t>(arena).slice(start.count / kAlignment.count,
                                                       size.count / kAlignment.count);
  };
  for (size_t index = 0; index < shifts.size(); ++index)
    std::ranges::fill(rangeOf(shifts[index].from, shifts[index].size), index);
  int left = 0;
  for (const ShiftStep &step : orderShifts(shifts, spare, end)) {
    Shift &shift = shifts[step.index];
    if (step.to) {
      EXPECT_LE(*step.to + shift.size, end);
      EXPECT_TRUE(
          std::ranges::all_of(rangeOf(*step.to, shift.size), [](int64_t owner) { return owner < 0; }));
      std::ranges::fill(rangeOf(*step.to, shift.size), step.index);
    }
    std::ranges::fill(rangeOf(shift.from, shift.size), -1);
    shift.from = step.to.value_or(shift.to);
    left += step.to ? 0 : 1;
  }
  for (const Shift &shift : shifts)
    EXPECT_EQ(shift.from, shift.to);
  return left;
}

TEST(Shifts, ARowMovesUpWithRoomForOneBuffer) {
  std::vector<Shift> row;
  for (int64_t start = 0; start < 40; start += 4)
    row.push_back({blocks(start), blocks(start + 1), blocks(4)});
  EXPECT_EQ(replay(row, blocks(41), blocks(45)), 0);
}

TEST(Shifts, OneOfTwoThatChangePlacesLeavesAFullArena) {
  const std::vector<Shift> pair{{blocks(0), blocks(2), blocks(2)}, {blocks(2), blocks(0), blocks(2)}};
  EXPECT_EQ(replay(pair, blocks(4), blocks(4)), 1);
  EXPECT_EQ(replay(pair, blocks(4), blocks(6)), 0);
}

TEST(Shifts, AnyNewOrderIsReachedWithoutOverwriting) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 dice(seed);
    std::vector<Shift> shifts(1 + dice() % 30);
    Bytes old = blocks(static_cast<int64_t>(dice() % 8)), spare;
    for (Shift &shift : shifts) {
      shift.size = blocks(static_cast<int64_t>(dice() % 9));
      shift.from = std::exchange(old, old + shift.size);
    }
    std::ranges::shuffle(shifts, dice);
    for (Shift &shift : shifts)
      shift.to = std::exchange(spare, spare + shift.size);
    replay(shifts, spare, old + blocks(static_cast<int64_t>(dice() % 20)));
    EXPECT_EQ(replay(shifts, spare, old * 3), 0);
  }
}

} // namespace
} // namespace memopt
