#include <gtest/gtest.h>

#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include "support/environment.h"
#include "support/hash.h"

namespace stoker {
namespace {

TEST(Hash, TellsStructuresApartThatHaveTheSameNumbers) {
  using Numbers = std::vector<int>;
  EXPECT_EQ(digest_of(Numbers{1, 2}, "a"), digest_of(Numbers{1, 2}, std::string("a")));
  EXPECT_NE(digest_of(Numbers{1, 2}, Numbers{}), digest_of(Numbers{1}, Numbers{2}));
  EXPECT_NE(digest_of(std::optional<int>()), digest_of(std::optional(0)));
  EXPECT_NE(digest_of(1, "a", 2), digest_of(2, "a", 1));
  EXPECT_NE(digest_of(0.0), digest_of(-0.0));
}

TEST(Environment, ASwitchIsOffHoweverThatIsSpelt) {
  constexpr const char* kName = "STOKER_TEST_SWITCH";
  for (const char* off : {"", "0", "false", "False", "NO", "off"}) {
    setenv(kName, off, 1);
    EXPECT_FALSE(env_flag(kName)) << off;
  }
  for (const char* on : {"1", "true", "YES"}) {
    setenv(kName, on, 1);
    EXPECT_TRUE(env_flag(kName)) << on;
  }
  unsetenv(kName);
  EXPECT_FALSE(env_flag(kName));
}

}  // namespace
}  // namespace stoker
