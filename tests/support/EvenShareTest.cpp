#include "support/EvenShare.h"

#include <gtest/gtest.h>

namespace memopt {
namespace {

using enum EvenShare::Rounding;

/// Offers 100 bytes for each character, and allows all but a '-'. Returns an 'x' for each that is picked.
std::string picked(EvenShare share, std::string items) {
  for (char &item : items)
    item = share.picks({100}, item != '-') ? 'x' : '.';
  return items;
}

TEST(EvenShare, RoundsEachPrefixAsItIsTold) {
  EXPECT_EQ(picked({0.25, Down}, "oooooooo"), "...x...x");
  EXPECT_EQ(picked({0.25, Nearest}, "oooooooo"), "..x...x.");
  EXPECT_EQ(picked({0.25, Up}, "oooooooo"), "x...x...");
}

TEST(EvenShare, MakesUpForAnItemThatIsNotAllowed) { EXPECT_EQ(picked({0.5, Down}, "o-oooo"), "..xx.x"); }

TEST(EvenShare, TakesAllOrNothingBeyondTheEnds) {
  EXPECT_EQ(picked({Bytes{500}, Bytes{300}, Down}, "ooo"), "xxx");
  EXPECT_EQ(picked({Bytes{-1}, Bytes{300}, Up}, "ooo"), "...");
  EXPECT_EQ(picked({Bytes{1}, Bytes{0}, Up}, "ooo"), "...");
}

} // namespace
} // namespace memopt
