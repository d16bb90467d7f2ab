// What a `ScalarScope` takes and declines, and how a scalar fares among torch's modes and hooks.

#include <ATen/autocast_mode.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <stoker/stoker.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/torch.h>

#include "capture/runtime_scalars.h"
#include "temporary_folder.h"

namespace {

using stoker::capture::RuntimeScalar;
using stoker::capture::ScalarScope;
using testing::HasSubstr;
using testing::Not;
using torch::Tensor;

/// A number of the host's, and the argument that carries it into a program.
struct Varying {
  double number = 0;
  Tensor tensor;
  int takes = 0;

  RuntimeScalar at(int position, std::string keyword = "") {
    return {.position = position, .keyword = std::move(keyword), .number = number, .take = [this] {
              ++takes;
              return tensor;
            }};
  }
};

using Body = std::function<Tensor(const Tensor& x, Varying& c)>;

class Scope : public testing::Test {
 protected:
  auto compile(const Body& body) {
    return stoker::compile(
        [this, body](const Tensor& x, const Tensor& scalar) {
          varying_.tensor = scalar;
          return body(x, varying_);
        },
        {.pure = true});
  }

  Tensor scalar(double number) {
    varying_.number = number;
    return at::scalar_tensor(number, at::kDouble);
  }

  /// Compares a compiled `body` with eager for each number, and returns the compiled function.
  auto compare(const Body& body, const std::vector<double>& numbers = {0.1, 0.2, 0.3, 0.4, 0.6}) {
    const auto compiled = compile(body);
    for (const double number : numbers) {
      const Tensor x = at::linspace(-1, 1, 16).view({4, 4});
      const Tensor actual = compiled(x, scalar(number));
      const Tensor expected = body(x, varying_);
      EXPECT_EQ(actual.dtype(), expected.dtype());
      EXPECT_TRUE(actual.allclose(expected, 1e-5, 1e-6)) << "at " << number;
    }
    return compiled;
  }

  bool takes(const Body& body) {
    varying_.takes = 0;
    compile(body)(at::ones({4, 4}), scalar(0.3));
    return varying_.takes > 0;
  }

  Varying varying_;
};

TEST_F(Scope, KnowsTheOpsWithRules) {
  using stoker::capture::takes_runtime_scalars;
  EXPECT_TRUE(takes_runtime_scalars("aten::add"));
  EXPECT_TRUE(takes_runtime_scalars("aten::_foreach_lerp_"));
  EXPECT_FALSE(takes_runtime_scalars("aten::topk"));
  EXPECT_FALSE(takes_runtime_scalars("other::add"));
}

TEST_F(Scope, ServesOnlyTheFirstCallOfItsOp) {
  const auto compiled = compare([](const Tensor& x, Varying& c) {
    const ScalarScope scope("aten::mul", {c.at(1)});
    return x.add(0.2).mul(c.number).mul(0.2);
  });
  EXPECT_EQ(compiled.stats().recordings, 2);
  EXPECT_THAT(compiled.graph("captured"), HasSubstr("number $1"));
}

TEST_F(Scope, TakesSeveralScalarsOfOneCall) {
  const auto compiled = compare([](const Tensor& x, Varying& c) {
    const Tensor leaf = x.detach().requires_grad_();
    Varying low{-c.number, -c.tensor};
    const ScalarScope scope("aten::clamp", {low.at(1), c.at(-1, "max")});
    return torch::autograd::grad({leaf.clamp(low.number, c.number).exp().sum()}, {leaf})[0];
  });
  EXPECT_EQ(compiled.stats().replays, 3);
  EXPECT_THAT(compiled.graph("optimized"), Not(HasSubstr("call")));
}

TEST_F(Scope, DeclinesArgumentsThatAreNotWhereTheHostSays) {
  // As Python's deprecated `torch.add(x, alpha, y)`.
  EXPECT_FALSE(takes([](const Tensor& x, Varying& c) {
    const ScalarScope scope("aten::add", {c.at(1)});
    return x.add(x, c.number);
  }));
  EXPECT_FALSE(takes([](const Tensor& x, Varying& c) {
    const ScalarScope scope("aten::add", {c.at(2)});
    return x.add(x, c.number);
  }));
  EXPECT_FALSE(takes([](const Tensor& x, Varying& c) {
    const ScalarScope scope("aten::clamp", {c.at(1), c.at(2)});
    return x.clamp(c.number, 2.0);
  }));
}

TEST_F(Scope, DeclinesWhatItCannotFollow) {
  EXPECT_FALSE(takes([](const Tensor& x, Varying& c) {
    const Tensor leaf = x.detach().requires_grad_();
    const ScalarScope scope("aten::_foreach_mul", {c.at(1)});
    return at::_foreach_mul({leaf}, c.number)[0].detach();
  }));
  EXPECT_FALSE(takes([](const Tensor& x, Varying& c) {
    const Tensor y = x.clone();
    const ScalarScope scope("aten::_foreach_mul_", {c.at(1)});
    at::_foreach_mul_({y, y[0]}, c.number);
    return y;
  }));
  EXPECT_FALSE(takes([](const Tensor& x, Varying& c) {
    const uint64_t level = torch::autograd::ForwardADLevel::get_next_idx();
    const Tensor dual = at::_make_dual(x, x.clone(), static_cast<int64_t>(level));
    const ScalarScope scope("aten::pow", {c.at(1)});
    const Tensor tangent = std::get<1>(at::_unpack_dual(dual.pow(c.number), 0));
    torch::autograd::ForwardADLevel::release_idx(level);
    return tangent;
  }));
}

TEST_F(Scope, DoesNotMistakeAHooksNumberForItsOwn) {
  compare(
      [](const Tensor& x, Varying& c) {
        const Tensor leaf = x.detach().requires_grad_();
        const ScalarScope scope("aten::mul", {c.at(1)});
        const Tensor y = leaf.mul(c.number);
        y.register_hook([](const Tensor& grad) { return grad.mul(0.5); });
        return torch::autograd::grad({y.sum()}, {leaf})[0];
      },
      {0.5, 0.5, 0.5, 0.25});
}

TEST_F(Scope, WorksUnderAutocastAndInferenceMode) {
  const Body body = [](const Tensor& x, Varying& c) {
    const ScalarScope norm("aten::layer_norm", {c.at(4)});
    const Tensor y = at::layer_norm(x, {4}, {}, {}, c.number);
    const ScalarScope loss("aten::huber_loss", {c.at(3)});
    return at::huber_loss(y.to(at::kBFloat16), x.to(at::kBFloat16), at::Reduction::None, c.number);
  };
  at::autocast::set_autocast_enabled(at::kCPU, true);
  EXPECT_EQ(compare(body).stats().replays, 3);
  const c10::InferenceMode inference;
  EXPECT_EQ(compare(body).stats().replays, 3);
  at::autocast::set_autocast_enabled(at::kCPU, false);
}

TEST_F(Scope, ABackwardPassHasTheScalarOfItsOwnForward) {
  const auto compiled = compile([](const Tensor& x, Varying& c) {
    const ScalarScope scope("aten::pow", {c.at(1)});
    return x.pow(c.number);
  });
  const Tensor x = at::ones({3}).requires_grad_();
  for (int step = 2; step < 8; ++step) {
    const Tensor first = compiled(x, scalar(step));
    const Tensor second = compiled(x, scalar(step + 0.5));
    EXPECT_EQ(torch::autograd::grad({first.sum()}, {x})[0][0].item<double>(), step);
    EXPECT_EQ(torch::autograd::grad({second.sum()}, {x})[0][0].item<double>(), step + 0.5);
  }
  EXPECT_GE(compiled.stats().replays, 12) << compiled.explain();
}

TEST_F(Scope, AnUpdateThatRaisesLeavesNoTrace) {
  const auto compiled = compile([](const Tensor& x, Varying& c) {
    const ScalarScope scope("aten::add_", {c.at(-1, "alpha")});
    return x.add_(at::ones_like(x), c.number);
  });
  const Tensor x = at::zeros({3});
  for (const double number : {1, 2, 3, 4}) {
    compiled(x, scalar(number));
  }
  EXPECT_THAT([&] { compiled(x, scalar(1e39)); },
              testing::ThrowsMessage<std::exception>(HasSubstr("overflow")));
  EXPECT_EQ(compiled.stats().replays, 2);
  EXPECT_EQ(x[0].item<double>(), 10);
}

TEST_F(Scope, AnExportedCallReadsItsScalar) {
  const Body body = [](const Tensor& x, Varying& c) {
    const ScalarScope scope("aten::lt", {c.at(1)});
    return (x * 4).to(at::kInt).lt(c.number);
  };
  const stoker::test::TemporaryFolder folder;
  const auto compiled = compare(body);
  EXPECT_THAT(compiled.graph("optimized"), HasSubstr("number $1"));
  compiled.export_to(folder.path() / "step");
  const Tensor x = at::linspace(-1, 1, 16).view({4, 4});
  const Tensor actual = stoker::load(folder.path() / "step")({x, scalar(2.5)})[0];
  EXPECT_TRUE(actual.equal(body(x, varying_)));
}

}  // namespace
