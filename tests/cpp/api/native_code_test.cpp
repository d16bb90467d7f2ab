// C++ code that the recorder cannot see into: ops that use pointers, and callbacks of futures.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <stoker/stoker.h>
#include <torch/torch.h>

#include <thread>

#include "runtime/warning_log.h"

namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using torch::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr int kCalls = 10;
int clamp_calls = 0;

Tensor raw_square(const Tensor& x) {
  Tensor result = torch::zeros_like(x);
  for (int64_t i = 0; i < x.numel(); ++i) {
    result.data_ptr<float>()[i] = x.data_ptr<float>()[i] * x.data_ptr<float>()[i];
  }
  return result;
}

Tensor call(const char* name, const Tensor& x) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(name, "")
      .typed<Tensor(const Tensor&)>()
      .call(x);
}

template <bool kRawBackward>
struct Square : torch::autograd::Function<Square<kRawBackward>> {
  static Tensor forward(AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    const at::AutoDispatchBelowADInplaceOrView below;
    return call(kRawBackward ? "native::raw_backward" : "native::aten_backward", x);
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Tensor x = context->get_saved_variables()[0];
    return {kRawBackward ? raw_square((2 * x).sqrt()) * gradients[0] : 2 * x * gradients[0]};
  }
};

TORCH_LIBRARY(native, library) {
  library.def("square", raw_square);
  library.def("clamp", [](const Tensor& x) {
    ++clamp_calls;
    *x.data_ptr<float>() = std::min(*x.data_ptr<float>(), 5.0F);
    return x;
  });
  library.def("warn_if_large", [](const Tensor& x) {
    if (*x.const_data_ptr<float>() >= 5) {
      TORCH_WARN("large");
    }
    return x + 1;
  });
  library.def("raw_backward(Tensor x) -> Tensor");
  library.impl("raw_backward", torch::kCPU, raw_square);
  library.impl("raw_backward", torch::kAutograd,
               [](const Tensor& x) { return Square<true>::apply(x); });
  library.def("aten_backward(Tensor x) -> Tensor");
  library.impl("aten_backward", torch::kCPU, raw_square);
  library.impl("aten_backward", torch::kAutograd,
               [](const Tensor& x) { return Square<false>::apply(x); });
}

template <class Body>
auto compiled(Body body) {
  return stoker::compile(body, {.fullgraph = true, .backend = "reference", .pure = true});
}

template <class Function>
void expect_refusal(Function& f, const char* cause) {
  const auto calls = [&] {
    for (int i = 0; i < kCalls; ++i) {
      f(torch::ones({1}));
    }
  };
  EXPECT_THAT(calls, ThrowsMessage<stoker::Unsupported>(HasSubstr(cause)));
}

auto slope_of(const char* op) {
  return compiled([op](const Tensor& x) {
    const Tensor leaf = x.detach().requires_grad_();
    return torch::autograd::grad({call(op, leaf).sum()}, {leaf})[0];
  });
}

TEST(NativeComposite, ReadsEachCallsValues) {
  auto f = compiled([](const Tensor& x) { return call("native::square", x + 1) + 1; });
  for (int i = 0; i < kCalls; ++i) {
    const float x = i < 4 ? 0.0F : static_cast<float>(i);
    EXPECT_EQ(f(torch::full({1}, x)).item<float>(), (x + 1) * (x + 1) + 1);
  }
  EXPECT_EQ(f.stats().replays, kCalls - 2);
}

TEST(NativeComposite, WarnsAsEagerDoes) {
  auto f = compiled([](const Tensor& x) { return call("native::warn_if_large", x) + x.var(); });
  for (const int value : {0, 1, 2, 3, 5, 6, 7, 0, 8}) {
    const stoker::runtime::WarningLog log(stoker::runtime::WarningLog::kMute);
    f(torch::full({1}, static_cast<float>(value)));
    ASSERT_EQ(log.warnings().size(), value >= 5 ? 2 : 1);
    EXPECT_THAT(log.warnings().back().msg(), HasSubstr("degrees of freedom"));
  }
  EXPECT_EQ(f.stats().replays, 6);
}

TEST(NativeComposite, MayWriteToItsArgumentOnLaterCallsAlone) {
  auto f = compiled([](const Tensor& x) {
    const Tensor before = x * 10;
    call("native::clamp", x);
    return before + x;
  });
  for (int i = 0; i < kCalls; ++i) {
    const Tensor x = torch::full({1}, static_cast<float>(i));
    EXPECT_EQ(f(x).item<float>(), 10 * i + std::min(i, 5));
    EXPECT_EQ(x.item<float>(), std::min(i, 5));
    EXPECT_EQ(clamp_calls, i + 1);
  }
  EXPECT_EQ(f.stats().replays, kCalls - 4);
}

TEST(NativeComposite, IsRefusedWhereItNeedsGradients) {
  auto f = compiled(
      [](const Tensor& x) { return call("native::square", x.detach().requires_grad_()).detach(); });
  expect_refusal(f, "native::square runs C++ code above autograd");
}

TEST(NativeBackward, ReplaysIfItCallsOps) {
  auto f = slope_of("native::aten_backward");
  for (int i = 0; i < kCalls; ++i) {
    EXPECT_EQ(f(torch::full({1}, static_cast<float>(i))).item<float>(), 2 * i);
  }
  EXPECT_EQ(f.stats().replays, kCalls - 2);
}

TEST(NativeBackward, IsRefusedIfItWritesThroughAPointer) {
  auto f = slope_of("native::raw_backward");
  expect_refusal(f, "writes to a tensor without the dispatcher");
}

c10::intrusive_ptr<c10::ivalue::Future> halving_future(const Tensor& x) {
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::NoneType::get());
  future->addCallback(at::wrapPropagateTLSState([x](c10::ivalue::Future&) { x.div_(2); }));
  return future;
}

TEST(Future, WorkOnAnotherThreadIsRefused) {
  auto f = compiled([](const Tensor& x) {
    std::thread([future = halving_future(x)] { future->markCompleted(); }).join();
    return x + 0;
  });
  expect_refusal(f, "it hands work to another thread");
}

TEST(Future, AWriteByAThreadThatInheritsNothingIsRefused) {
  auto f = compiled([](const Tensor& x) {
    const Tensor copy = x.clone();
    std::thread([&] { copy.div_(2); }).join();
    return copy + 0;
  });
  expect_refusal(f, "it hands work to another thread");
}

TEST(Future, WorkThatOutlivesTheCallIsRefused) {
  std::vector<c10::intrusive_ptr<c10::ivalue::Future>> pending;
  auto f = compiled([&](const Tensor& x) {
    pending.push_back(halving_future(x));
    return x + 0;
  });
  expect_refusal(f, "it hands work to another thread");
}

TEST(Future, WorkOnTheCallingThreadReplays) {
  auto f = compiled([](const Tensor& x) {
    halving_future(x)->markCompleted();
    return x + 0;
  });
  for (int i = 0; i < kCalls; ++i) {
    EXPECT_EQ(f(torch::full({1}, 2.0F * static_cast<float>(i))).item<float>(), i);
  }
  EXPECT_EQ(f.stats().replays, kCalls - 2);
}

}  // namespace
