// Files whose checksums are right and whose contents are not.

#include "export/package.h"

#include <gmock/gmock.h>

#include <sstream>

#include "export/size_range.h"
#include "reseal.h"

namespace stoker::test {
namespace {

constexpr std::string_view kBody = R"(arguments 1
blocks 1
generator bytes 4 consumes 1
tensor "w" f32[2] block 0 offset 0
hyperparameter "optimizer.0.lr" f32[] block 0 offset 2
%0: f32[] = input
%1: f32[3] = input
%2: i64[1] = input
return %0
twelve bytesfour)";

constexpr std::string_view kSymbolicBody = R"(symbol s0 hint 9
symbol s1 hint 4
guard s0 >= 5
arguments 1
blocks 1
%0: f32[s0] = input
%1: f32[3] = input
%2 = call %0 aten::nonzero($0) -> (i64[s1,1]) defines [s1] checked
%3: f32[s1] = view %0 offset 2
return %3
twelve bytes)";

exporting::Package read_with(std::string_view from, std::string_view to,
                             std::string_view original = kBody) {
  std::string body(original);
  body.replace(body.find(from), from.size(), to);
  std::string header = original == kBody ? "STOKER\r\n\1" : "STOKER\r\n\2";
  header.resize(64);
  std::istringstream file(resealed(header + body));
  return exporting::read_package(file);
}

TEST(Package, ReadsASoundFileAndEscapesItsNames) {
  EXPECT_THAT(describe(read_with("\"w\"", "\"\x1b[2J\"")), testing::HasSubstr("\\1b[2J: f32[2]"));
}

TEST(Package, RefusesForgeries) {
  const std::array<std::string_view, 3> cases[] = {
      {"%1: f32[3]", "%1: f32[1000000000000]", "state is larger than its data"},
      {"bytes 4", "bytes 9223372036854775807", "state is larger than its data"},
      {"bytes 4", "bytes 3", "more data"},
      {"blocks 1", "blocks 9223372036854775807", "more inputs"},
      {"arguments 1", "arguments -1", "more inputs"},
      {"consumes 1", "consumes 2", "generator does not fit"},
      {"i64[1]", "i64[1000000000000]", "generator does not fit"},
      {"offset 0", "offset 2", "\"w\" does not lie within"},
      {"offset 0", "offset -1", "does not lie within"},
      {"offset 0", "offset 4611686018427387904", "does not lie within"},
      {"f32[2] block 0", "f32[2] block 1", "does not lie within"},
      {"f32[2] block", "f32[2]{-1} block", "does not lie within"},
      {"f32[] block", "i32[] block", "not one float"},
      {"\"w\"", "\"optimizer.0.lr\"", "given twice"},
      {"%1: f32[3]", "%1: f32[3] on cuda:0", "only steps on the CPU"},
      {"f32[2] block", "f32[2] on cuda:0 block", "is not on the CPU"},
      {"return %0", "%3: f32[] on cuda:0 = transfer %0\nreturn", "only steps on the CPU"},
      {"return %0", "%3 = call aten::zeros([1], none, none, on cuda:0, none) -> ()\nreturn",
       "another device"},
      {"return %0", "%3: f32[9] = view %1\nreturn %3", "leaves the memory"},
      {"return %0", "%3 = call aten::from_file(\"notes\") -> ()\nreturn", "other files"},
      {"return %0", "%3 = call aten::new_op(\"notes\") -> ()\nreturn", "not among the ops"},
      {"return %0", "%3 = call _c10d_functional::wait_tensor() -> ()\nreturn", "not among the ops"},
      {"return %0", "%3 = call inductor::resize_storage_bytes_() -> ()\nreturn", "not among"},
  };
  for (const auto& edit : cases) {
    EXPECT_THAT([&] { read_with(edit[0], edit[1]); },
                testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(edit[2])))
        << edit[1];
  }
}

TEST(Package, AdmitsOnlySizesThatKeepTheRules) {
  const exporting::Package package = read_with("", "", kSymbolicBody);
  EXPECT_THAT(describe(package),
              testing::HasSubstr("s0: size 0 of argument 0\n  s1: from aten::nonzero\n"
                                 "  needs s0 >= 5\n  needs s0 >= s1+2\n"));
}

TEST(Package, LimitsSymbolsSoThatNoGuardOverflows) {
  const exporting::Package package = read_with("s0 >= 5", "s0*s0*s1 <= 1000", kSymbolicBody);
  const ir::Guards limits =
      exporting::overflow_limits(*package.graph, package.guards, package.hints);
  const std::array<int64_t, 2> wrapping{int64_t{1} << 32, 4};
  EXPECT_EQ(first_failing(package.guards, wrapping), nullptr);
  EXPECT_NE(first_failing(limits, wrapping), nullptr);
  EXPECT_EQ(first_failing(limits, std::array<int64_t, 2>{100000, 100000}), nullptr);
}

TEST(Package, RefusesForgedSymbols) {
  const std::array<std::string_view, 3> cases[] = {
      {"hint 9", "hint 1", "hint is out of range"},
      {"hint 9", "hint 9223372036854775807", "hint is out of range"},
      {"symbol s1", "symbol s2", "expected `s1`"},
      {"s0 >= 5", "s0 >= 10", "hints break the guard s0 >= 10"},
      {"s0 >= 5", "s2 >= 5", "no symbol s2"},
      {"hint 4", "hint 8", "leaves the memory"},
      {"f32[s0] =", "f32[2*s0] =", "no argument or earlier call gives s0"},
      {" defines [s1]", "", "no argument or earlier call gives s1"},
      {"%1: f32[3]", "%1: f32[s0]", "only an argument may have symbolic sizes"},
      {"blocks 1\n", "blocks 1\ntensor \"w\" f32[s1] block 0 offset 0\n", "does not lie within"},
  };
  for (const auto& edit : cases) {
    EXPECT_THAT([&] { read_with(edit[0], edit[1], kSymbolicBody); },
                testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(edit[2])))
        << edit[1];
  }
}

}  // namespace
}  // namespace stoker::test
