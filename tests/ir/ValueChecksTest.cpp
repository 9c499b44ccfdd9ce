#include "ir/ValueChecks.h"

#include "ir/text/Text.h"

#include <gtest/gtest.h>

namespace memopt::ir {
namespace {

/// `calls` make `%made` from `%ids` and `%more`.
Graph graphOf(const std::string &calls) {
  const std::string buffers = R"(mir 1
graph {
  %ids = input 32
  %more = input 32
  %x = input 16
  %table = parameter 64
  %mask = activation 4
  %made = activation 32
  %y = output 16
)";
  return llvm::cantFail(parse(buffers + calls + "\n}\n", "step.mir"));
}

bool mayLookUpBeyond(const std::string &calls) {
  return checksMoreThanRanges(
      graphOf(calls + "\naten.embedding(%table f32[16,1], %made i64[4], define %y f32[4,1]) args($0, $1)"));
}

const std::string kMask = "aten.eq.Scalar(%ids i64[4], define %mask bool[4]) args($0, 7)\n";

TEST(ValueChecks, RangesBoundAnIndexThatFollowsFromOneElement) {
  EXPECT_FALSE(mayLookUpBeyond("aten.add.Scalar(%ids i64[4], define %made i64[4]) args($0, 2)"));
  EXPECT_FALSE(mayLookUpBeyond(
      kMask +
      "aten.where.self(%mask bool[4], %ids i64[4], %more i64[4], define %made i64[4]) args($0, $1, $2)"));
}

TEST(ValueChecks, RangesDoNotBoundASum) {
  EXPECT_TRUE(mayLookUpBeyond(kMask + "aten.cumsum(%mask bool[4], define %made i64[4]) args($0, 0)"));
  EXPECT_TRUE(
      mayLookUpBeyond("aten.add.Tensor(%ids i64[4], %more i64[4], define %made i64[4]) args($0, $1)"));
}

TEST(ValueChecks, ASumThatIsNoIndexDoesNoHarm) {
  EXPECT_FALSE(checksMoreThanRanges(graphOf(R"(
    aten.cumsum(%ids i64[4], define %made i64[4]) args($0, 0)
    aten.eq.Scalar(%made i64[4], define %mask bool[4]) args($0, 1)
    aten.masked_fill.Scalar(%x f32[4], %mask bool[4], define %y f32[4]) args($0, $1, 0))")));
}

TEST(ValueChecks, RangesDoNotBoundHowManyElementsAMaskSelects) {
  EXPECT_TRUE(checksMoreThanRanges(graphOf(
      kMask +
      "aten.masked_scatter(%x f32[4], %mask bool[4], %table f32[2], define %y f32[4]) args($0, $1, $2)")));
}

} // namespace
} // namespace memopt::ir
