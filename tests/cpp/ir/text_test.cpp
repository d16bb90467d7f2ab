#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <stoker/ir/text.h>

#include <string>

#include "ir/hash.h"

namespace stoker::ir {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::string_view kEverything =
    R"ir(%0: f32[2,3] = input  @ "a \22b\22.py":7 "aten::mul" in "MulBackward0"
%1: u8[8] = input
%2: f32[2,3]{0,0} = constant 0.1
%3: f32[2,3]{1,2} = mul %0, %2  @ "":0
%4: f32[2]{2} = view %3 offset 1
%5: f32[2,3] = update %0, %4 offset 2 strides [3]
%6: f32[2,1] = reduce %5 max axes [1]
%7: f32[2,3] = scan %5 add axis 0
%8: i64[6] = iota
%9: i64[2,3] = view %8
%10: f32[2,3] = gather %7, %9 axis 1
%11: f32[2,3] = scatter %0, %9, %10 assign axis 0
%12: f32[3,2]{1,3} = view %11
%13: f32[2,2] = matmul %11, %12
%14: bool[2,3] = lt %0, %11
%15 = check %14 "two\0alines"
%16: bool[4] = unpack %1
%17: u8[2] = data "00ff"
%18: f64[] = constant nan.fff8000000000001
%19: f16[0,3] = empty
%20 = call %0, %17 my::op.out($0, [1, -2.0, none], true, "s", cpu, complex(inf, -0.0)) -> (i8[1], f32[2,3], u8[2]) mutates [0] returns (fresh, ignored, expect 3) stateful exact ordered
%21: f32[2,3] = result %20 1
%22 = group %21 {
  %0: f32[2,3] = input
  %1: f32[2,3] = exp %0
  return %1
}
%23: f32[2,3] = result %22 0
write %0 = %23
return %6, %13
)ir";

TEST(Text, PrintsWhatItParsed) { EXPECT_EQ(to_text(parse(kEverything)), kEverything); }

TEST(Text, PrintsTheSizesThatItParsed) {
  constexpr std::string_view kSymbolic = R"ir(%0: f32[s0,2*s1+1] = input
%1: f32[(s0//2)]{4*s1+2} = view %0 offset s1-1
%2: f32[s0,2*s1+1] = update %0, %1 offset 1 strides [2*s1+1]
%3: i64[] = extent s0*s1-(((s1+2)//3)//s0)
%4 = call %0 my::op($0, [-s0+3, 2], -1) -> (i64[s2,2]{1,s2}) returns (fresh, expect s3) defines [s2,s3] checked
%5: i64[s3] = iota
return %2, %5
)ir";
  const Graph graph = parse(kSymbolic);
  EXPECT_EQ(digest(parse(to_text(graph))), digest(graph));
  EXPECT_EQ(to_text(graph.type(1)), "f32[(s0//2)]{4*s1+2}");
  EXPECT_EQ(to_text(parse("%x: f32[(s0 + 1) * 2, (4*s1 // 2)] = input\nreturn").type(0)),
            "f32[2*s0+2,2*s1]");
}

TEST(Text, ARuntimeScalarIsOneWideNumberThatIsOnlyRead) {
  const auto text = [](const std::string& type, const std::string& ending) {
    return "%0: " + type + " = input\n%1 = call %0 my::op([number $0]) -> " + ending +
           "\nreturn %0\n";
  };
  const std::string valid = text("f64[]", "(f32[2]) checked");
  EXPECT_EQ(to_text(parse(valid)), valid);
  EXPECT_NE(digest(parse(valid)), digest(parse(std::string(valid).erase(valid.find("number"), 7))));
  for (const std::string& invalid : {text("f32[]", "(f32[2])"), text("f64[0]", "(f32[2])"),
                                     text("i64[]", "(i64[]) mutates [0] returns (ignored)")}) {
    EXPECT_THAT([&] { parse(invalid); },
                testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr("a number must")));
  }
}

TEST(Text, InfersTypesAndTakesAnyNames) {
  const Graph graph = parse(R"(
    %x: f32[2,3]{1,2} = input  # column-major
    %y = exp %x
    %sum = reduce %y add axes [0]
    return %sum)");
  EXPECT_EQ(to_text(graph.type(1)), "f32[2,3]{1,2}");
  EXPECT_EQ(graph.type(2).sizes, (Dims{1, 3}));
}

TEST(Text, KeepsFloatsWhoseShortSpellingRoundsTwice) {
  const Graph graph = parse("%0: f32[] = constant 7.038530691851209e-26\nreturn %0");
  EXPECT_EQ(digest(parse(to_text(graph))), digest(graph));
}

TEST(Digest, IgnoresOriginsAndNothingElse) {
  const Graph graph = parse(kEverything);
  EXPECT_EQ(digest(parse(to_text(graph, Origins::Hide))), digest(graph));
  for (const auto& [from, to] : {std::pair{"0.1", "0.2"},
                                 {"-0.0", "0.0"},
                                 {"00ff", "00fe"},
                                 {"exp %", "sin %"},
                                 {"ordered", "pure"},
                                 {"offset 1", "offset 0"},
                                 {"%6, %13", "%13, %6"}}) {
    std::string text(kEverything);
    text.replace(text.find(from), std::string_view(from).size(), to);
    EXPECT_NE(digest(parse(text)), digest(graph)) << from;
  }
}

TEST(Text, NamesTheLineAndTheFault) {
  const std::pair<std::string, std::string> cases[] = {
      {"%y = frobnicate %x", "unknown op"},
      {"%y = exp %z", "%z is not defined"},
      {"%x = exp %x", "defined twice"},
      {"%y: f64[4] = exp %x", "wrong dtype"},
      {"%y: f32[4]{2} = exp %x", "must be dense"},
      {"%y: f32[4] = add %x", "number of operands"},
      {"%y = not %x", "does not take this dtype"},
      {"%y: f32[4] = view %x offset 1", "leaves the memory"},
      {"%y: f64[3] = view %x", "leaves the memory"},
      {"%y: f32[1] = view %x offset -1", "leaves the memory"},
      {"%y: f32[1] = view %x offset 9223372036854775807", "too large"},
      {"%y: f32[4294967296,4294967296] = empty", "too large"},
      {"%y: f32[3]{4611686018427387904} = view %x", "too large"},
      {"%y: f32[-1] = empty", "negative"},
      {"%y = update %x, %x strides [0]", "overlaps itself"},
      {"%y = reduce %x add axes [1]", "within the rank"},
      {"%y = gather %x, %x axis 0", "index be i64"},
      {"%y = matmul %x, %x", "[batch..., m, k]"},
      {"%y: u8[] = constant 256", "cannot hold"},
      {"%y: u8[2] = data \"00\"", "do not fill"},
      {"%y: f32[4] = result %x 0", "call or a group"},
      {"%y = call %x a::b($1) -> ()", "names no operand"},
      {"%y = call %x a::b($0) -> (f32[5]) mutates [0]", "its dtype and sizes"},
      {"%y = call a::b(" + std::string(100000, '['), "nest too deeply"},
      {"%y: f32[n] = empty", "expected a size"},
      {"%y: f32[s0+] = empty", "expected a name or a number"},
      {"%y: f32[s999] = empty", "there is no symbol s999"},
      {"%y: f32[(s0//0)] = empty", "divided by zero"},
      {"%y: f32[4611686018427387904*s0*4] = empty", "too large"},
      {"%y: f32[" + std::string(100000, '('), "nests too deeply"},
      {"%y: f32[s0] = view %x", "leaves the memory"},
      {"%y = call a::b() -> (f32[s0]) defines [2*s0]", "expected a symbol"},
      {"%y = call a::b(s0) -> (f32[s0]) defines [s0]", "used before it is defined"},
      {"%y = call a::b() -> (f32[2*s0]) defines [s0]", "must be a size of a fresh result"},
      {"%y = check %x \"open", "not closed"},
      {"write %x = %x, %x", "expected the end of the line"},
  };
  for (const auto& [line, fault] : cases) {
    const std::string text = "%x: f32[4] = input\n" + line + "\nreturn";
    EXPECT_THAT([&] { parse(text); },
                ThrowsMessage<std::invalid_argument>(AllOf(HasSubstr("line 2"), HasSubstr(fault))));
  }
}

TEST(Text, BoundsTheNestingOfGroups) {
  std::string text;
  for (int depth = 0; depth < 100000; ++depth) {
    text += "%g = group {\n";
  }
  EXPECT_THAT([&] { parse(text); }, ThrowsMessage<std::invalid_argument>(HasSubstr("too deeply")));
}

}  // namespace
}  // namespace stoker::ir
