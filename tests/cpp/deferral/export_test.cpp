// Exports of functions that made no promise.

#include <stoker/export.h>

#include "temporary_folder.h"
#include "twins.h"

namespace stoker::test {
namespace {

class DeferredExport : public testing::Test {
 protected:
  void warm(const Twin::Body& body, Options options = {}) {
    const auto step = twin.compile(body, std::move(options));
    for (twin.call = 0; twin.call < kCalls; ++twin.call) {
      step(random({4, 3}));
    }
  }

  LoadedStep exported() {
    twin.compiled->export_to(folder_.path() / "step");
    return load(folder_.path() / "step");
  }

  void expect_goes_on_alike(const Twin::Body& body) {
    const LoadedStep loaded = exported();
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const Tensor state = generator.get_state();
    const std::vector batches{random({4, 3}), random({4, 3}), random({4, 3})};
    generator.set_state(state);
    for (const Tensor& x : batches) {
      EXPECT_TRUE(loaded({x})[0].allclose(body(x), 1e-9));
    }
  }

  void expect_refusal(const Twin::Body& body, const char* cause) {
    warm(body);
    EXPECT_THAT([&] { exported(); },
                testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(cause)));
  }

  Twin twin{/*is_compiled=*/true};

 private:
  TemporaryFolder folder_;
};

TEST_F(DeferredExport, NeedsNothingListed) {
  const auto body = [&](const Tensor& x) {
    const Tensor weights = torch::tensor({1.0, 2.0, 3.0}, torch::kFloat64);
    return twin.update(twin.loss(torch::dropout(x.slice(0, 1) * weights, 0.5, true)));
  };
  warm(body);
  expect_goes_on_alike(body);
}

TEST_F(DeferredExport, TakesTheNamesAndThePresentRateOfWhatIsListed) {
  const auto body = [&](const Tensor& x) { return twin.update(twin.loss(x)); };
  warm(body, {.modules = {twin.net}, .optimizers = {&*twin.adam}});
  twin.adam->param_groups()[0].options().set_lr(0.25);
  EXPECT_THAT(exported().copy_to(*twin.net), testing::IsEmpty());
  expect_goes_on_alike(body);
}

TEST_F(DeferredExport, RefusesNumbersThatTheHostComputes) {
  expect_refusal([&](const Tensor& x) { return x * twin.call; }, "numbers that change");
}

TEST_F(DeferredExport, RefusesATensorThatIsReplaced) {
  Tensor sum = random({4, 3});
  expect_refusal([&](const Tensor& x) { return sum = sum + x; },
                 "neither an argument nor the same");
}

TEST_F(DeferredExport, RefusesARead) {
  expect_refusal([](const Tensor& x) { return x.sum().item<double>() > 99 ? x : -x; }, ".pure");
}

TEST_F(DeferredExport, RefusesHalfOfAStep) {
  expect_refusal(
      [&](const Tensor& x) {
        twin.adam->zero_grad();
        twin.loss(x).backward();
        return x + 1;
      },
      "leaves the update");
}

TEST_F(DeferredExport, RefusesAccumulation) {
  for (const int period : {4, 5}) {
    expect_refusal(
        [&](const Tensor& x) {
          const Tensor loss = twin.loss(x);
          loss.backward();
          if (twin.call % period == 0) {
            twin.adam->step();
            twin.adam->zero_grad(/*set_to_none=*/false);
          }
          return loss.detach();
        },
        period == 4 ? "alternate" : "other ops than the one before");
  }
}

TEST_F(DeferredExport, RefusesAForward) {
  expect_refusal([&](const Tensor& x) { return twin.loss(x); }, "need gradients");
}

}  // namespace
}  // namespace stoker::test
