#include "capture/work_meter.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <atomic>
#include <mutex>

#include "capture/sizes.h"

namespace stoker::capture {

/// The process's callback for ops, which is registered while a meter counts or an alarm is set. A
/// thread's own callback would be put back by whoever restores that thread's state, as autograd
/// does.
class OpListener {
 public:
  static void add_users(int more) {
    static std::mutex mutex;
    static int users = 0;
    static at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;
    const std::scoped_lock lock(mutex);
    users += more;
    if (users == 0) {
      at::removeCallback(handle);
    } else if (users == more) {
      handle = at::addGlobalCallback(at::RecordFunctionCallback(before_op, after_op)
                                         .needsOutputs(true)
                                         .scopes({at::RecordScope::FUNCTION}));
    }
  }

  static inline std::atomic<bool (*)()> alarm = nullptr;

 private:
  /// `linear` calls a product and up to three views. An op that calls more, such as `lstm_cell`, is
  /// a small program in itself, and counts as its parts.
  static constexpr int64_t kMostPartsOfOneOp = 4;

  static std::unique_ptr<at::ObserverContext> before_op(const at::RecordFunction& /*op*/) {
    WorkMeter& meter = WorkMeter::of_this_thread();
    if (++meter.depth_ <= 2) {
      meter.parts_ = meter.depth_ == 1 ? 0 : meter.parts_ + 1;
    }
    if (const auto ring = alarm.load(); ring != nullptr && ring()) {
      WorkMeter::set_alarm(nullptr);
    }
    return nullptr;
  }

  static void after_op(const at::RecordFunction& op, at::ObserverContext* /*context*/) {
    WorkMeter& meter = WorkMeter::of_this_thread();
    if (--meter.depth_ > 0 || !meter.is_counting_) {
      return;
    }
    meter.total_.ops += meter.parts_ > kMostPartsOfOneOp ? meter.parts_ : 1;
    for (const c10::IValue& output : op.outputs()) {
      meter.total_.bytes += output.isTensor() ? bytes_made(output.toTensor()) : 0;
    }
    meter.count_until(meter.limit_);
  }

  /// Asking a subclass for its size could run Python code.
  static int64_t bytes_made(const at::Tensor& tensor) {
    const PlainSizes plain;
    const bool is_plain = tensor.defined() && !tensor.key_set().has_any(c10::python_ks) &&
                          !tensor.is_nested() && tensor.layout() == c10::kStrided &&
                          !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
    return is_plain && !tensor.is_view() ? tensor.numel() * tensor.element_size() : 0;
  }
};

WorkMeter& WorkMeter::of_this_thread() {
  thread_local WorkMeter meter;
  return meter;
}

Work WorkMeter::total() const {
  Work total = total_;
  total.nodes = static_cast<int64_t>(at::sequence_number::peek());
  return total;
}

Work WorkMeter::lap() {
  const Work since = total_ - std::exchange(at_last_lap_, total_);
  return {.ops = since.ops, .bytes = since.bytes};
}

void WorkMeter::count_until(int64_t limit) {
  limit_ = limit;
  if (const bool counts = total_.ops < limit; counts != std::exchange(is_counting_, counts)) {
    at_last_lap_ = total_;
    OpListener::add_users(counts ? 1 : -1);
  }
}

void WorkMeter::set_alarm(bool (*alarm)()) {
  if (const bool was_set = OpListener::alarm.exchange(alarm) != nullptr;
      was_set != (alarm != nullptr)) {
    OpListener::add_users(was_set ? -1 : 1);
  }
}

}  // namespace stoker::capture
