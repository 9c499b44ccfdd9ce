#include "ir/ops/OpInfo.h"

#include <gtest/gtest.h>

namespace memopt::ir {
namespace {

TEST(OpInfo, OneRowServesEverySpellingOfAnOperator) {
  for (const char *name : {"aten.mul.Tensor", "aten.mul_.Scalar", "aten::mul", "aten::mul_"})
    EXPECT_EQ(&opInfo(name), &opInfo("aten.mul")) << name;
  EXPECT_EQ(opInfo("aten.mul").family, Family::Pointwise);
}

TEST(OpInfo, ANameThatOnlyContainsAnotherIsNotThatOperator) {
  EXPECT_TRUE(opInfo("aten.mm").has(kMatrixUnits));
  EXPECT_FALSE(opInfo("aten.digamma").has(kMatrixUnits));
  EXPECT_FALSE(opInfo("aten.cummax").has(kMatrixUnits));
}

TEST(OpInfo, NothingIsKnownOfAnotherLibrarysOperator) {
  EXPECT_EQ(opInfo("mylib.mul").family, Family::None);
  EXPECT_EQ(opInfo("mylib::mm").traits, 0U);
}

TEST(OpInfo, AListedOperatorOfAnotherLibraryGoesByItsWholeName) {
  EXPECT_TRUE(opInfo("bitsandbytes.gemm_4bit").has(kMatrixUnits));
  EXPECT_EQ(opInfo("bitsandbytes.gemm_4bit").trial, TrialValues::Codes);
  EXPECT_EQ(opInfo("mylib.gemm_4bit").traits, 0U);
}

} // namespace
} // namespace memopt::ir
