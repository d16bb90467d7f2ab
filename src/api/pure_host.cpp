// The driver's host for pure C++ functions. See driver/host/host.h for the protocol.

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>
#include <stoker/stoker.h>

#include <algorithm>
#include <deque>
#include <mutex>

#include "api/deferred_work.h"
#include "api/host.h"
#include "api/modules.h"
#include "api/optimizers.h"
#include "api/stock_steps.h"
#include "capture/recording.h"
#include "driver/function.h"
#include "export/choice.h"
#include "export/exporter.h"
#include "support/check.h"
#include "support/hash.h"
#include "support/redact.h"

namespace stoker::api {
namespace {

using detail::Flat;
using detail::Invocation;
using detail::Reader;
using detail::Rerun;
using detail::Word;
using Words = c10::SmallVector<Word, 8>;

struct PureHost final : Host {
  PureHost(Options options, driver::Settings settings, capture::Location where, Rerun rerun)
      : where(std::move(where)),
        modules(std::move(options.modules)),
        rerun(std::make_shared<const Rerun>(std::move(rerun))),
        compiled(std::move(settings)) {
    for (size_t i = 0; i < options.optimizers.size(); ++i) {
      optimizers.emplace_back(*options.optimizers[i], optim::optimizer_name(i));
    }
  }

  void call(Invocation& invocation) override;
  driver::Function& function() override { return compiled; }
  void export_to(const std::filesystem::path& path) override;

  const capture::Location where;
  const std::vector<ModuleRef> modules;
  const std::shared_ptr<const Rerun> rerun;
  std::deque<ListedOptimizer> optimizers;

  /// Guards the next three, which pass from one recording to the next.
  std::mutex mutex;
  std::vector<driver::NamedTensor> optimizer_state;
  /// The last number that was both read by the host and returned, and whether it has ever changed.
  std::optional<Word> last_returned_read;
  bool returned_read_varies = false;

  driver::Function compiled;
};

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

class PureCall final : public driver::Call {
 public:
  PureCall(PureHost& host, Invocation& invocation) : invocation(invocation), host_(host) {}

  void run() override {
    run_with_deferred([&] { invocation.run(); });
  }

  uint64_t shapes() override { return driver::hash_of_shapes(invocation.arguments.tensors); }
  driver::Preparation prepare(driver::HostGuard* model) override;
  driver::Observation observe() override;
  void complete() override { run_deferred(std::exchange(deferred_, {})); }

  capture::Location locate() override { return host_.where; }
  void warn(const capture::Location& where, const std::string& message) override {
    TORCH_WARN(file_name(where.file), ":", where.line, ": ", message);
  }

  Invocation& invocation;
  bool observed = false;

 private:
  void run_with_rules(std::vector<OptimizerUse>& optimizers);
  std::optional<size_t> release_returned_read(Flat& flat, size_t result_words);

  PureHost& host_;
  std::vector<Deferred> deferred_;
};

class PureGuard final : public driver::HostGuard {
 public:
  PureGuard(const PureHost& host, Words arguments)
      : modules(host.modules), arguments_(std::move(arguments)), rerun_(host.rerun) {}

  bool accepts(driver::Call& call, driver::Tensors& arguments) override {
    const Flat& given = static_cast<PureCall&>(call).invocation.arguments;
    if (given.words != arguments_ || state_difference()) {
      return false;
    }
    arguments.assign(given.tensors.begin(), given.tensors.end());
    return true;
  }

  std::string why_not(driver::Call& call) override {
    const Words& given = static_cast<PureCall&>(call).invocation.arguments.words;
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
    if (!static_cast<PureCall&>(call).observed) {
      for (const OptimizerUse& optimizer : optimizers) {
        optimizer.count_steps();
      }
    }
    Words patched;
    if (delivery.released) {
      patched = delivery.words;
      patched[*delivery.released] = word_in(results.back());
    }
    Reader reader{results.data(), (delivery.released ? patched : delivery.words).data()};
    static_cast<PureCall&>(call).invocation.read_result(reader);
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

  const ModuleSnapshot modules;
  std::vector<OptimizerUse> optimizers;
  Delivery delivery;

 private:
  std::optional<std::string> state_difference() const {
    for (const OptimizerUse& optimizer : optimizers) {
      if (auto difference = optimizer.refresh()) {
        return difference;
      }
    }
    return modules.difference();
  }

  Words arguments_;
  std::shared_ptr<const Rerun> rerun_;
};

driver::Preparation PureCall::prepare(driver::HostGuard* /*model*/) {
  driver::Preparation preparation{.arguments = invocation.arguments.tensors};
  ModuleSnapshot(host_.modules).list_state(preparation.state);
  for (ListedOptimizer& listed : host_.optimizers) {
    OptimizerUse(listed).list_state(preparation.state);
  }
  const std::lock_guard lock(host_.mutex);
  std::ranges::copy(host_.optimizer_state, std::back_inserter(preparation.state));
  return preparation;
}

void PureCall::run_with_rules(std::vector<OptimizerUse>& optimizers) {
  for (ListedOptimizer& listed : host_.optimizers) {
    optimizers.emplace_back(listed);
  }
  const auto update = [&](torch::optim::Optimizer& stepping) {
    const auto listed = std::ranges::find_if(
        host_.optimizers, [&](const ListedOptimizer& one) { return &one.optimizer == &stepping; });
    return listed != host_.optimizers.end() && capture::is_recording() &&
           optimizers[listed - host_.optimizers.begin()].update();
  };
  intercept_steps(update, [&] { collect_deferred(deferred_, [&] { invocation.run(); }); });
  for (OptimizerUse& optimizer : optimizers) {
    optimizer.finish();
  }
}

/// Serves `return loss.item<double>()`. C++ does not show where a number went, so the number that
/// was read last is taken to be the one that is returned if the two are equal. That may be chance
/// while it stays the same, and then a check serves as well, so it is released only once it varies.
/// The first recording cannot know and assumes that it will.
std::optional<size_t> PureCall::release_returned_read(Flat& flat, size_t result_words) {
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
    const std::lock_guard lock(host_.mutex);
    if (std::ranges::count(returned, word) == 1) {
      const std::optional<Word> previous = std::exchange(host_.last_returned_read, word);
      host_.returned_read_varies |= previous && previous != word;
      if (host_.returned_read_varies || !previous) {
        flat.tensors.push_back(*number);
        return std::ranges::find(returned, word) - returned.begin();
      }
    }
  }
  capture::check_contents(*number);
  return std::nullopt;
}

driver::Observation PureCall::observe() {
  const auto guard = std::make_shared<PureGuard>(host_, invocation.arguments.words);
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
        capture::Refusal{host_.where, "it changes a listed module: " + *difference,
                         "Change the module outside the function."},
        /*provisional=*/true};
  }
  std::vector<driver::NamedTensor> optimizer_state;
  for (const OptimizerUse& optimizer : guard->optimizers) {
    optimizer.list_state(optimizer_state);
  }
  guard->modules.list_state(observation.state);
  std::ranges::copy(optimizer_state, std::back_inserter(observation.state));
  const std::lock_guard lock(host_.mutex);
  host_.optimizer_state = std::move(optimizer_state);
  return observation;
}

void PureHost::call(Invocation& invocation) {
  PureCall call(*this, invocation);
  compiled(call);
}

void PureHost::export_to(const std::filesystem::path& path) {
  const driver::VariantRef variant = exporting::choose_variant(compiled);
  if (!dynamic_cast<const PureGuard&>(*variant->guard).delivery.deferred.empty()) {
    decline_deferred();
  }
  exporting::write_package(exporting::package_of(variant->program), path);
}

}  // namespace

std::shared_ptr<Host> make_pure_host(Options options, driver::Settings settings,
                                     capture::Location where, Rerun rerun) {
  settings.unwatched = true;
  return std::make_shared<PureHost>(std::move(options), std::move(settings), std::move(where),
                                    std::move(rerun));
}

}  // namespace stoker::api
