#include "driver/program/custom_calls.h"

#include <algorithm>
#include <ranges>
#include <stdexcept>
#include <unordered_set>

#include "capture/memory_watch.h"
#include "capture/roots.h"
#include "capture/schema.h"
#include "ir/symbols.h"
#include "runtime/aten_types.h"
#include "runtime/devices.h"
#include "runtime/plain_dispatch.h"

namespace stoker::driver {
namespace {

using capture::TensorCopy;
using runtime::WarningLog;

/// Limits the NumPy-shared tensors that are copied for each call of an op, at about 100 us a MB.
constexpr int64_t kMostSharedBytes = int64_t{4} << 20;

at::Tensor bytes_of(const c10::Storage& storage) {
  const runtime::PlainDispatch plain;
  return runtime::allocate_tensor(ir::Type::contiguous(ir::DType::U8, {0}, storage.device()))
      .set_(storage);
}

}  // namespace

/// One call that runs for real.
class CustomCalls::Call {
 public:
  Call(CustomCalls& calls, const c10::OperatorHandle& op, torch::jit::Stack& stack,
       std::span<const int> mutated)
      : calls_(calls),
        op_(op),
        stack_(stack),
        operands_(capture::operands_among(capture::arguments_of(op, stack))),
        mutated_(mutated),
        log_{.op = op.operator_name()} {}

  capture::LoggedCall run(c10::function_ref<void()> kernel) && {
    // A schema that was inferred from a C++ signature does not say what the op writes.
    if (op_.schema().aliasAnalysis() == c10::AliasAnalysisKind::CONSERVATIVE) {
      for (size_t i = 0; i < operands_.size(); ++i) {
        protect_operand(i);
      }
    }
    protect_shared_roots();
    const ir::Device own = capture::device_of(capture::arguments_of(op_, stack_));
    for (const ir::Device device : calls_.signature_.devices()) {
      watch_generator(device);
    }
    watch_generator(ir::Device::Cpu);
    log_error_of([&] { run_under_host_guard(kernel); });
    for (auto& draw : log_.draws) {
      draw.after = runtime::state_of(draw.generator);
    }
    std::erase_if(log_.draws, [](const auto& draw) { return draw.after == draw.before; });
    log_error_of([&] { check_draws(own); });
    log_writes();
    return std::move(log_);
  }

 private:
  void watch_generator(ir::Device device) {
    const at::Generator generator = runtime::default_generator(device);
    const runtime::GeneratorState state = runtime::state_of(generator);
    log_.draws.push_back({generator, state, state});
  }

  /// The op is handed the state of its own device's generator. Others hold unrelated ones.
  void check_draws(ir::Device own) const {
    for (const auto& draw : log_.draws) {
      const at::Device device = draw.generator.device();
      TORCH_CHECK(
          own == device || std::ranges::count(calls_.generators_, draw.generator) == 0,
          "stoker: ", log_.op.name, " has drawn from the generator of ", device,
          ", which it left alone when it was recorded, and which the compiled function uses. "
          "Draw on the device of its arguments, or call the op outside the function.");
    }
  }

  void log_error_of(c10::function_ref<void()> action) {
    try {
      action();
    } catch (...) {
      log_.error = std::current_exception();
    }
  }

  void run_under_host_guard(c10::function_ref<void()> kernel) {
    const BoundTensors& bound = calls_.bound_;
    if (bound.guard != nullptr) {
      log_.redo_host_write = bound.guard->watch_custom_op(*bound.call, [&] { run_kernel(kernel); });
      return;
    }
    run_kernel(kernel);
    TORCH_CHECK(bound.watched == nullptr || bound.watched->holds(), "stoker: ", log_.op.name,
                " has changed Python state that a hook or a custom backward of the same compiled "
                "forward reads, which it left alone when it was recorded. Have the op return the "
                "new value, or make the change after the backward pass.");
  }

  void run_kernel(c10::function_ref<void()> kernel) {
    const WarningLog warnings(WarningLog::kMute);
    log_error_of([&] {
      const capture::FootprintWatch watch(
          log_.footprint, [this](const c10::Storage& s, bool writes) { admit(s, writes); });
      kernel();
      log_.set_returns(torch::jit::last(stack_, op_.schema().returns().size()), operands_);
    });
    log_.warnings = warnings.warnings();
  }

  bool is_mutated(size_t operand) const {
    return std::ranges::count(mutated_, static_cast<int>(operand)) > 0;
  }

  void protect_operand(size_t operand) {
    if (!is_mutated(operand) && TensorCopy::can_take(operands_[operand]) &&
        !protected_operands_.contains(operand)) {
      protected_operands_.emplace(operand, operands_[operand]);
    }
  }

  /// The op may hold an array on their memory, and write to that.
  void protect_shared_roots() {
    int64_t bytes = 0;
    for (const capture::Wiring::Memory& memory : calls_.signature_.memory()) {
      for (const auto& [index, distance] : memory.roots) {
        const at::Tensor& root = calls_.bound_.roots[index];
        if (capture::is_shared_with_host(root.storage()) && TensorCopy::can_take(root) &&
            bytes + memory.bytes <= kMostSharedBytes) {
          bytes += memory.bytes;
          protected_tensors_.emplace_back(root, root);
        }
      }
    }
  }

  void admit(const c10::Storage& storage, bool writes) {
    bool is_operand = false;
    for (size_t i = 0; i < operands_.size(); ++i) {
      if (operands_[i].storage().is_alias_of(storage)) {
        is_operand = true;
        if (writes) {
          protect_operand(i);
        }
      }
    }
    const std::optional<int> root = is_operand ? std::nullopt : calls_.root_in(storage);
    if (!root) {
      return;
    }
    const auto roots = calls_.signature_.roots();
    TORCH_CHECK(!calls_.conflicts_.is_stale(roots[*root].region.buffer,
                                            static_cast<int>(calls_.bound_.calls.size())),
                "stoker: ", op_.operator_name().name, " reaches ", capture::label(roots, *root),
                " by a way that it did not take when it was recorded, and the compiled function "
                "has yet to store its update of that tensor. Pass the tensor as an argument and "
                "use that, or call the op outside the function.");
    if (writes && protected_storages_.insert(storage.unsafeGetStorageImpl()).second) {
      const at::Tensor bytes = bytes_of(storage);
      protected_tensors_.emplace_back(bytes, bytes);
    }
  }

  /// All are logged before any is undone, as they may overlap.
  void log_writes() {
    for (size_t i = 0; i < operands_.size(); ++i) {
      const auto before = protected_operands_.find(i);
      if (before != protected_operands_.end()
              ? !before->second.matches(operands_[i])
              : is_mutated(i) && TensorCopy::can_take(operands_[i])) {
        log_.written_operands.emplace_back(i, operands_[i]);
      }
      log_.footprint.storages.erase(operands_[i].storage().unsafeGetStorageImpl());
    }
    for (const auto& [tensor, before] : protected_tensors_) {
      if (!before.matches(tensor)) {
        log_.undone_writes.emplace_back(tensor, tensor);
      }
    }
    if (log_.writes_beyond(mutated_)) {
      undo_writes();
    }
  }

  void undo_writes() const {
    for (const auto& [operand, before] : protected_operands_) {
      if (!before.matches(operands_[operand])) {
        before.restore(operands_[operand]);
      }
    }
    for (const auto& [tensor, before] : std::views::reverse(protected_tensors_)) {
      if (!before.matches(tensor)) {
        before.restore(tensor);
      }
    }
  }

  CustomCalls& calls_;
  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  std::vector<at::Tensor> operands_;
  std::span<const int> mutated_;
  std::unordered_map<size_t, TensorCopy> protected_operands_;
  std::vector<std::pair<at::Tensor, TensorCopy>> protected_tensors_;
  std::unordered_set<const c10::StorageImpl*> protected_storages_;
  capture::LoggedCall log_;
};

at::Tensor CustomCalls::original(const void* data, const ir::Type& type, bool requires_grad) const {
  for (size_t i = 0; i < signature_.memory().size(); ++i) {
    for (const auto& [index, distance] : signature_.memory()[i].roots) {
      const capture::Root& root = signature_.roots()[index];
      if (static_cast<const std::byte*>(bound_.memory[i]) + distance == data &&
          ir::evaluated(root.region.type) == ir::evaluated(type) &&
          root.facts.requires_grad == requires_grad) {
        return bound_.roots[index];
      }
    }
  }
  return {};
}

std::optional<int> CustomCalls::root_in(const c10::Storage& storage) {
  if (roots_.empty()) {
    for (int i = 0; i < std::ssize(bound_.roots); ++i) {
      if (bound_.roots[i].has_storage() &&
          conflicts_.is_used(signature_.roots()[i].region.buffer)) {
        roots_.emplace_back(bound_.roots[i].storage().unsafeGetStorageImpl(), i);
      }
    }
    std::ranges::sort(roots_);
  }
  const auto found = std::ranges::equal_range(roots_, storage.unsafeGetStorageImpl(), {},
                                              &decltype(roots_)::value_type::first);
  return found.empty() ? std::nullopt : std::optional(found.front().second);
}

void CustomCalls::call(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                       std::span<const int> mutated, c10::function_ref<void()> run) {
  std::shared_ptr<const capture::LoggedCall> log = capture::RetryScope::take(op);
  const bool is_logged = log != nullptr;
  if (!is_logged) {
    log = std::make_shared<const capture::LoggedCall>(Call(*this, op, stack, mutated).run(run));
  }
  bound_.calls.push_back(log);
  if (log->writes_beyond(mutated)) {
    throw std::runtime_error("it wrote to state that it left alone when it was recorded");
  }
  if (!conflicts_.expects(log->warnings, static_cast<int>(bound_.calls.size()) - 1)) {
    throw std::runtime_error("it gave other warnings than when it was recorded");
  }
  if (is_logged) {
    const WarningLog given_by_the_replay(WarningLog::kMute);
    log->repeat(op, stack);
  } else if (log->error) {
    std::rethrow_exception(log->error);
  }
}

}  // namespace stoker::driver
