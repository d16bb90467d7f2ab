// The driver's host for C++ functions. See driver/host/host.h for the protocol.

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>
#include <stoker/stoker.h>

#include <algorithm>
#include <deque>
#include <list>
#include <mutex>
#include <stdexcept>

#include "api/modules.h"
#include "api/optimizers.h"
#include "api/step_interceptor.h"
#include "capture/recording.h"
#include "driver/function.h"
#include "export/choice.h"
#include "export/exporter.h"
#include "support/check.h"
#include "support/hash.h"
#include "support/redact.h"

namespace stoker::detail {

struct CompiledBase::State {
  State(Options options, Rerun rerun, const std::source_location& where)
      : where{where.file_name(), static_cast<int>(where.line())},
        modules(std::move(options.modules)),
        rerun(std::make_shared<const Rerun>(std::move(rerun))),
        function({.name = "the compiled function",
                  .fullgraph = options.fullgraph,
                  .rng = std::move(options.rng),
                  .memory_budget = options.memory_budget,
                  .backend = std::move(options.backend),
                  .unwatched = true}) {
    for (size_t i = 0; i < modules.size(); ++i) {
      if (modules[i].pointer == nullptr) {
        throw std::invalid_argument(concat("stoker::compile: modules[", i, "] is null"));
      }
    }
    for (size_t i = 0; i < options.optimizers.size(); ++i) {
      torch::optim::Optimizer* optimizer = options.optimizers[i];
      if (optimizer == nullptr || std::ranges::count(options.optimizers, optimizer) > 1) {
        throw std::invalid_argument(concat("stoker::compile: optimizers[", i, "] is ",
                                           optimizer == nullptr ? "null" : "listed twice"));
      }
      optimizers.emplace_back(*optimizer, optim::optimizer_name(i));
    }
  }

  const capture::Location where;
  const std::vector<ModuleRef> modules;
  const std::shared_ptr<const Rerun> rerun;
  std::deque<api::ListedOptimizer> optimizers;

  /// Guards the next three, which pass from one recording to the next.
  std::mutex mutex;
  std::vector<driver::NamedTensor> optimizer_state;
  /// The last number that was both read by the host and returned, and whether it has ever changed.
  std::optional<Word> last_returned_read;
  bool returned_read_varies = false;

  driver::Function function;
};

namespace {

using State = CompiledBase::State;
using Words = c10::SmallVector<Word, 8>;

struct Deferred {
  std::function<void(Reader&)> work;
  Flat arguments;
};

/// Where `defer` puts its work; null outside compiled functions.
thread_local std::vector<Deferred>* deferred_work = nullptr;

void collect_deferred(std::vector<Deferred>& into, c10::function_ref<void()> body) {
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(deferred_work, &into)] { deferred_work = outer; });
  body();
}

void run_deferred(const std::vector<Deferred>& all) {
  for (const auto& [work, arguments] : all) {
    Reader reader{arguments.tensors.data(), arguments.words.data()};
    work(reader);
  }
}

Word word_in(const at::Tensor& number) {
  return number.is_floating_point() ? Word::of(number.item<double>())
                                    : Word::of(number.item<int64_t>());
}

std::string describe(const Word& word) {
  return word.kind == Word::Kind::floating ? concat(std::bit_cast<double>(word.bits))
                                           : concat(static_cast<int64_t>(word.bits));
}

/// How to make a call's result, and the arguments of its deferred work, from a program's results.
/// Those are in that order, followed by the released number, if any: a number that the function
/// read from a tensor and returned, whose value is not checked.
struct Delivery {
  /// Of the result, and then of the arguments of each piece of deferred work.
  Words words;
  std::vector<std::function<void(Reader&)>> deferred;
  /// The word that holds the number which the function read last.
  std::optional<size_t> released;

  uint64_t hash() const {
    Hasher hasher;
    hasher.add(deferred.size(), released);
    for (size_t i = 0; i < words.size(); ++i) {
      hasher.add(i == released ? 0 : words[i].bits);
    }
    return hasher.finish().low;
  }
};

void append_deferred(Flat& flat, const std::vector<Deferred>& all) {
  for (const Deferred& deferred : all) {
    flat.tensors.append(deferred.arguments.tensors);
    flat.words.append(deferred.arguments.words);
  }
}

class CppCall final : public driver::Call {
 public:
  CppCall(State& state, Invocation& invocation) : invocation(invocation), state_(state) {}

  void run() override {
    // Inside another compiled function, or Python's recording of one, the work is the outer call's.
    if (deferred_work != nullptr || capture::is_recording()) {
      return invocation.run();
    }
    try {
      collect_deferred(deferred_, [&] { invocation.run(); });
    } catch (...) {
      complete();
      throw;
    }
    complete();
  }

  uint64_t shapes() override { return driver::hash_of_shapes(invocation.arguments.tensors); }
  driver::Preparation prepare(driver::HostGuard* model) override;
  driver::Observation observe() override;
  void complete() override { run_deferred(std::exchange(deferred_, {})); }

  capture::Location locate() override { return state_.where; }
  void warn(const capture::Location& where, const std::string& message) override {
    TORCH_WARN(file_name(where.file), ":", where.line, ": ", message);
  }

  Invocation& invocation;
  bool observed = false;

 private:
  void run_with_rules(std::vector<api::OptimizerUse>& optimizers);
  std::optional<size_t> release_returned_read(Flat& flat, size_t result_words);

  State& state_;
  std::vector<Deferred> deferred_;
};

class CppGuard final : public driver::HostGuard {
 public:
  CppGuard(const State& state, Words arguments)
      : modules(state.modules), arguments_(std::move(arguments)), rerun_(state.rerun) {}

  bool accepts(driver::Call& call, driver::Tensors& arguments) override {
    const Flat& given = static_cast<CppCall&>(call).invocation.arguments;
    if (given.words != arguments_ || state_difference()) {
      return false;
    }
    arguments.assign(given.tensors.begin(), given.tensors.end());
    return true;
  }

  std::string why_not(driver::Call& call) override {
    const Words& given = static_cast<CppCall&>(call).invocation.arguments.words;
    const auto [now, before] = std::ranges::mismatch(given, arguments_);
    if (now == given.end() || before == arguments_.end()) {
      return state_difference().value_or("");
    }
    return concat(now->kind == Word::Kind::structure ? "the length or presence of an argument"
                                                     : "a number among the arguments",
                  " was ", describe(*before), " and is now ", describe(*now));
  }

  std::optional<std::string> changed_state() override { return state_difference(); }

  void deliver(driver::Call& call, std::span<at::Tensor> results) override {
    // A recording that ends here has counted its own steps.
    if (!static_cast<CppCall&>(call).observed) {
      for (const api::OptimizerUse& optimizer : optimizers) {
        optimizer.count_steps();
      }
    }
    Words patched;
    if (delivery.released) {
      patched = delivery.words;
      patched[*delivery.released] = word_in(results.back());
    }
    Reader reader{results.data(), (delivery.released ? patched : delivery.words).data()};
    static_cast<CppCall&>(call).invocation.read_result(reader);
    for (const auto& work : delivery.deferred) {
      work(reader);
    }
  }

  driver::Tensors rerun(std::span<const at::Tensor> arguments, const void* /*memo*/) override {
    const auto put_back = c10::make_scope_exit(
        [present = modules.restore_training_flags()] { present.restore_training_flags(); });
    if (const auto difference = modules.difference()) {
      throw std::runtime_error("This backward has to run the compiled forward again, but " +
                               *difference + ". Call backward() before changing the module.");
    }
    Flat flat;
    std::vector<Deferred> dropped;
    collect_deferred(dropped, [&] { (*rerun_)({arguments.data(), arguments_.data()}, flat); });
    append_deferred(flat, dropped);
    if (delivery.released) {
      // A number has no gradient, so only its place matters.
      flat.tensors.push_back(at::scalar_tensor(0));
    }
    return std::move(flat.tensors);
  }

  const api::ModuleSnapshot modules;
  std::vector<api::OptimizerUse> optimizers;
  Delivery delivery;

 private:
  std::optional<std::string> state_difference() const {
    for (const api::OptimizerUse& optimizer : optimizers) {
      if (auto difference = optimizer.refresh()) {
        return difference;
      }
    }
    return modules.difference();
  }

  Words arguments_;
  std::shared_ptr<const Rerun> rerun_;
};

driver::Preparation CppCall::prepare(driver::HostGuard* /*model*/) {
  driver::Preparation preparation{.arguments = invocation.arguments.tensors};
  api::ModuleSnapshot(state_.modules).list_state(preparation.state);
  for (api::ListedOptimizer& listed : state_.optimizers) {
    api::OptimizerUse(listed).list_state(preparation.state);
  }
  const std::lock_guard lock(state_.mutex);
  std::ranges::copy(state_.optimizer_state, std::back_inserter(preparation.state));
  return preparation;
}

void CppCall::run_with_rules(std::vector<api::OptimizerUse>& optimizers) {
  for (api::ListedOptimizer& listed : state_.optimizers) {
    optimizers.emplace_back(listed);
  }
  std::list<api::StepInterceptor> interceptors;
  for (size_t i = 0; i < optimizers.size(); ++i) {
    if (state_.optimizers[i].kind != nullptr) {
      interceptors.emplace_back(state_.optimizers[i].optimizer, [&use = optimizers[i]] {
        return capture::is_recording() && use.update();
      });
    }
  }
  collect_deferred(deferred_, [&] { invocation.run(); });
  interceptors.clear();
  for (api::OptimizerUse& optimizer : optimizers) {
    optimizer.finish();
  }
}

/// Serves `return loss.item<double>()`. C++ does not show where a number went, so the number that
/// was read last is taken to be the one that is returned if the two are equal. That may be chance
/// while it stays the same, and then a check serves as well, so it is released only once it varies.
/// The first recording cannot know and assumes that it will.
std::optional<size_t> CppCall::release_returned_read(Flat& flat, size_t result_words) {
  const std::span returned(flat.words.data(), result_words);
  const auto is_number = [](const Word& word) { return word.kind != Word::Kind::structure; };
  const std::optional<at::Tensor> number =
      std::ranges::any_of(returned, is_number) ? capture::release_last_read() : std::nullopt;
  if (!number) {
    return std::nullopt;
  }
  if (number->scalar_type() != at::kBool && !number->is_complex()) {
    const Word word = [&] {
      const capture::Pause pause;
      return word_in(*number);
    }();
    const std::lock_guard lock(state_.mutex);
    if (std::ranges::count(returned, word) == 1) {
      const std::optional<Word> previous = std::exchange(state_.last_returned_read, word);
      state_.returned_read_varies |= previous && previous != word;
      if (state_.returned_read_varies || !previous) {
        flat.tensors.push_back(*number);
        return std::ranges::find(returned, word) - returned.begin();
      }
    }
  }
  capture::check_contents(*number);
  return std::nullopt;
}

driver::Observation CppCall::observe() {
  const auto guard = std::make_shared<CppGuard>(state_, invocation.arguments.words);
  run_with_rules(guard->optimizers);
  observed = true;

  Flat flat;
  invocation.write_result(flat);
  const size_t result_words = flat.words.size();
  append_deferred(flat, deferred_);
  Delivery& delivery = guard->delivery;
  delivery.released = release_returned_read(flat, result_words);
  delivery.words = flat.words;
  for (const Deferred& deferred : deferred_) {
    delivery.deferred.push_back(deferred.work);
  }

  driver::Observation observation{
      .results = std::move(flat.tensors), .guard = guard, .result_shape = delivery.hash()};
  if (const auto difference = guard->modules.difference()) {
    observation.replayability = {
        capture::Refusal{state_.where, "it changes a listed module: " + *difference,
                         "Change the module outside the function."},
        /*provisional=*/true};
  }
  std::vector<driver::NamedTensor> optimizer_state;
  for (const api::OptimizerUse& optimizer : guard->optimizers) {
    optimizer.list_state(optimizer_state);
  }
  guard->modules.list_state(observation.state);
  std::ranges::copy(optimizer_state, std::back_inserter(observation.state));
  const std::lock_guard lock(state_.mutex);
  state_.optimizer_state = std::move(optimizer_state);
  return observation;
}

}  // namespace

void defer(std::function<void(Reader&)> work, Flat arguments) {
  Deferred deferred{std::move(work), std::move(arguments)};
  if (deferred_work != nullptr) {
    deferred_work->push_back(std::move(deferred));
    return;
  }
  capture::refuse({.cause = "it reaches stoker::defer from a function that C++ did not compile",
                   .remedy = "Use stoker.defer from Python."});
  run_deferred({deferred});
}

CompiledBase::CompiledBase(Options options, Rerun rerun, const std::source_location& where)
    : state_(std::make_shared<State>(std::move(options), std::move(rerun), where)) {}

void CompiledBase::call(Invocation& invocation) const {
  CppCall call(*state_, invocation);
  state_->function(call);
}

std::string CompiledBase::explain(bool kernels) const {
  return state_->function.explain({.kernels = kernels});
}
std::string CompiledBase::graph(std::string_view stage) const {
  return state_->function.graph(stage);
}
void CompiledBase::report(const std::string& path) const { state_->function.report(path); }
Stats CompiledBase::stats() const { return state_->function.stats(); }

void CompiledBase::export_to(const std::filesystem::path& path) const {
  const driver::VariantRef variant = exporting::choose_variant(state_->function);
  if (!dynamic_cast<const CppGuard&>(*variant->guard).delivery.deferred.empty()) {
    exporting::decline(
        "the work that it defers stays behind, and may change what later calls do, as a scheduler "
        "does. Return the tensors that it needs, and do that work outside the function.");
  }
  exporting::write_package(exporting::package_of(variant->program), path);
}

}  // namespace stoker::detail
