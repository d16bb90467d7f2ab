#include "python/descent/descent.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <utility>

#include "capture/interception.h"
#include "capture/work_meter.h"
#include "driver/forward/compiled_backward.h"
#include "python/cpython/tracing.h"
#include "python/descent/descending_call.h"
#include "python/descent/orphans.h"
#include "python/descent/site.h"
#include "python/guards/arguments.h"

namespace stoker::python {
namespace {

using capture::WorkMeter;
using driver::CallPolicy;
using driver::Cost;
using driver::Work;

/// About 1 MB. A training program has a few thousand nodes that it comes back to.
constexpr size_t kFirstMostNodes = 4'096;
/// Looking for orphans takes milliseconds, and a new model brings many new sites at once.
constexpr int64_t kCallsServedBetweenSearches = 16;
/// Beyond this many in a row the interval doubles, as some code makes a new module at every step.
constexpr int kFruitlessSearchesAllowed = 8;

struct DescendingThread {
  bool is_at_entrance = false;
  /// Whether the latest backward pass began inside a scope of autocast.
  bool autocast_spans_backward = false;
  /// How many of the running calls are being measured.
  int measurements = 0;
};
thread_local DescendingThread descending;

bool is_in_autocast_scope() {
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting() > 0;
}

/// Whether a replay here would do what eager does, for all who may be looking.
bool may_serve_here() {
  // A debugger has to stop in the code that a replay would skip.
  const bool is_traced = TraceFunction::current().function != nullptr ||
                         is_inside_trace_function() || has_monitoring_debugger();
  // A scope that spans steps goes on using its first casts of the weights, and no program does.
  const bool may_use_old_casts = descending.autocast_spans_backward && is_in_autocast_scope();
  // A checkpoint's hooks must see the same tensors when it recomputes, from another caller.
  return !is_traced && !may_use_old_casts && !capture::has_saved_tensor_hooks() &&
         !driver::is_rerunning() && torch::autograd::get_current_graph_task_id() == -1;
}

/// A worker lives for one epoch, and shares the cores with the training.
bool is_data_loader_worker() {
  return imported_already("torch.utils.data._utils.worker", "_worker_info") != Py_None;
}

enum class CodeKind : uint8_t {
  kFunction,
  /// It cannot be called again, but the calls inside it can.
  kBlock,
  kBackward,
  /// What `torch.compile` has wrapped is that compiler's, and a subclass's handler runs one op.
  kOpaque,
};

CodeKind kind_of_code(PyCodeObject* code) {
  static PyObject* const backward =
      PyFunction_GET_CODE(imported_already("torch.autograd.graph", "_engine_run_backward"));
  if (reinterpret_cast<PyObject*>(code) == backward) {
    return CodeKind::kBackward;
  }
  if (const std::string_view name = text_of(code->co_name);
      name == "compile_wrapper" || name == "__torch_function__" || name == "__torch_dispatch__") {
    return CodeKind::kOpaque;
  }
  return is_ordinary_function(code) ? CodeKind::kFunction : CodeKind::kBlock;
}

}  // namespace

/// The calls with one key.
struct Descent::Node {
  CallKey key;
  /// Null until it has run. It keeps another code object from getting the address, and so `kind`
  /// true.
  py::object code;
  /// A weak reference to the key's receiver, once there is a site.
  py::object receiver;
  CodeKind kind = CodeKind::kBlock;
  int running = 0;
  CallPolicy policy;
  /// A `BackwardSite` or a `FunctionSite`, by `kind`. A running call has its own reference.
  std::shared_ptr<Site> site;

  // For the accounts.
  Accounts::Obstacle obstacle = Accounts::kNoObstacle;
  /// The eager work just before a call, and at its end.
  Cost before = 0;
  Cost tail = 0;
  Accounts::Baseline baseline;

  FunctionSite* function_site() const {
    return kind == CodeKind::kFunction ? static_cast<FunctionSite*>(site.get()) : nullptr;
  }
};

/// One call of a site. It stands for a frame that the interpreter has already made.
class Descent::SiteCall final : public DescendingCall {
 public:
  SiteCall(const std::shared_ptr<Descent>& descent, Node& node, NewFrame& frame,
           const Arguments& arguments)
      : DescendingCall(node.function_site()->compiled(), descent, arguments),
        node_(node),
        frame_(frame) {}

  bool has_descended() const { return has_descended_; }

  void descend() override {
    has_descended_ = true;
    const Watched watched(descent());
    run();
  }

 private:
  py::object call_user() override {
    return checked(has_descended_ ? descent()->run(node_, frame_) : frame_.evaluate());
  }

  Node& node_;
  NewFrame& frame_;
  bool has_descended_ = false;
};

Descent::Entrance::Entrance() { descending.is_at_entrance = true; }
Descent::Entrance::~Entrance() { descending.is_at_entrance = false; }

Descent::Descent(driver::Settings settings, const std::shared_ptr<driver::Budget>& budget,
                 Start start)
    : settings_(std::move(settings)),
      start_(start),
      most_nodes_(kFirstMostNodes),
      accounts_(budget) {
  settings_.descends = true;
  settings_.chosen_under = budget;
}

Descent::~Descent() = default;

Descent::Node& Descent::node_for(const NewFrame& frame) {
  if (nodes_.size() >= most_nodes_) {
    forget_idle_nodes();
  }
  const CallKey key =
      CallKey::of(frame.code(), frame.caller(), frame.function(), frame.variables());
  Node& node = nodes_[key];
  if (!node.code) {
    node.key = key;
    node.code = borrow(reinterpret_cast<PyObject*>(frame.code()));
    node.kind = kind_of_code(frame.code());
  }
  return node;
}

/// Imports and set-up code make many calls that never come again.
void Descent::forget_idle_nodes() {
  const Unwatched unwatched;
  // Freeing a code object may run a callback, so that comes last.
  std::vector<py::object> codes;
  std::erase_if(nodes_, [&](const auto& item) {
    const Node& node = item.second;
    const bool is_idle = node.running == 0 && !node.site && node.policy.calls() <= 1 &&
                         node.obstacle == Accounts::kNoObstacle;
    const bool is_small = node.running == 0 && !node.policy.has_work() && node.code;
    codes.push_back(node.code);
    return is_idle || is_small;
  });
  most_nodes_ = std::max(most_nodes_ + (kFirstMostNodes / 8), 2 * nodes_.size());
}

void Descent::block(std::span<const CallKey> calls, const capture::Refusal& obstacle) {
  for (const CallKey& key : calls) {
    Node& node = nodes_[key];
    if (node.obstacle == Accounts::kNoObstacle) {
      node.obstacle = accounts_.number_of(obstacle);
    }
    // One that has been recorded has a policy of its own, and may have programs.
    if (node.function_site() == nullptr || !node.function_site()->has_been_recorded()) {
      node.policy.block_for_good();
    }
  }
}

PyObject* Descent::evaluate(NewFrame& frame) {
  const auto end_frame = c10::make_scope_exit([&frame] { frame.discard(); });
  try {
    return capture::Interception::has_recorder() ? frame.evaluate() : dispatch(frame);
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    return nullptr;
  }
}

PyObject* Descent::dispatch(NewFrame& frame) {
  Node* found = &node_for(frame);
  if (found->site && found->key.receiver != nullptr && has_new_receiver(*found)) {
    drop_orphans_if_due();
    found = &node_for(frame);  // Finalizers may have let another thread forget it.
  }
  Node& node = *found;
  ++node.running;
  const auto leave = c10::make_scope_exit([&node] { --node.running; });
  accounts_.charge(node.before);
  WorkMeter& meter = WorkMeter::of_this_thread();
  meter.add_calls(1);
  if (node.policy.has_work() || node.before > 0) {
    note_busy();
  }

  const bool is_entrance = std::exchange(descending.is_at_entrance, false);
  const bool should_serve =
      node.policy.should_serve(step_, descending.measurements > 0 && meter.is_counting());
  if (node.kind == CodeKind::kBackward) {
    return run_backward(node, frame);
  }
  if (node.kind != CodeKind::kFunction || !node.policy.is_candidate() || is_entrance ||
      !may_serve_here()) {
    return run(node, frame);
  }
  if (!node.site) {
    make_site(node, frame);
    return run(node, frame);
  }
  const bool can_wait = !node.function_site()->has_been_recorded() && node.policy.is_a_repeat() &&
                        c10::GradMode::is_enabled();
  if (!should_serve || can_wait) {
    return run(node, frame);
  }
  return node.baseline.seconds && !node.policy.is_a_sample() ? serve(node, frame)
                                                             : time(node, frame);
}

PyObject* Descent::run(Node& node, NewFrame& frame) {
  const CallPolicy::Action action = node.policy.action();
  if (action == CallPolicy::Action::Skip) {
    return skip(node, frame);
  }
  const Accounts::Blame blame(accounts_, node.obstacle);
  std::optional<Unwatched> unwatched;
  if (node.kind == CodeKind::kOpaque) {
    unwatched.emplace(frame.is_on_only_thread());
  }
  if (action == CallPolicy::Action::Measure) {
    return measure(node, frame);
  }
  PyObject* result = frame.evaluate();
  accounts_.charge(node.tail);
  return result;
}

PyObject* Descent::skip(Node& node, NewFrame& frame) {
  WorkMeter& meter = WorkMeter::of_this_thread();
  const int64_t nodes_before = meter.total().nodes;
  const Unwatched unwatched(frame.is_on_only_thread());
  PyObject* result = frame.evaluate();
  node.policy.note_nodes(meter.total().nodes - nodes_before);
  meter.add_calls(node.policy.work().calls);
  Cost inside = driver::tensor_cost(node.policy.work());
  accounts_.charge(inside);
  return result;
}

PyObject* Descent::measure(Node& node, NewFrame& frame) {
  WorkMeter& meter = WorkMeter::of_this_thread();
  const int64_t outer_limit = meter.limit();
  const int64_t limit = meter.ops() + CallPolicy::most_ops_measured();
  meter.count_until(limit);
  const Work before = meter.total();
  const int64_t step = step_;
  ++descending.measurements;
  PyObject* result = frame.evaluate();
  --descending.measurements;
  accounts_.charge(node.tail);

  const Work work = meter.total() - before;
  const bool is_whole = meter.ops() < limit && work.replayed_ops < CallPolicy::most_ops_measured();
  node.policy.note_work(is_whole ? std::optional(work) : std::nullopt, step_ - step);
  // The call may have been the one that ended all watching.
  meter.count_until(meter.limit() == 0 ? 0 : outer_limit);
  if (work.ops > 0) {
    note_busy();
  }
  return result;
}

/// One call as it would be without stoker, against which the time won is reckoned. The first calls
/// will not do, since they were being measured.
PyObject* Descent::time(Node& node, NewFrame& frame) {
  const Work work = node.policy.work();
  std::optional<Unwatched> unwatched;
  if (work.replayed_ops == 0 || node.baseline.seconds) {
    unwatched.emplace(frame.is_on_only_thread());
    step_ += node.policy.backward_passes();
  }
  const Accounts::Sample sample(accounts_, node.baseline);
  PyObject* result = frame.evaluate();
  Cost eager = unwatched ? driver::tensor_cost(work) : node.tail;
  accounts_.charge(eager);
  return result;
}

void Descent::make_site(Node& node, const NewFrame& frame) {
  const Unwatched unwatched;
  if (is_data_loader_worker() || has_long_container(frame.call().arguments())) {
    node.policy.block_for_good();
    return;
  }
  drop_orphans_if_due();
  if (start_ == Start::kAtTop && !collections_) {
    collections_.emplace([weak = weak_from_this()] {
      if (const std::shared_ptr<Descent> self = weak.lock()) {
        self->drop_orphans();
      }
    });
  }
  node.site =
      std::make_shared<FunctionSite>(frame, node.key, settings_, start_ == Start::kInFunction);
}

PyObject* Descent::serve(Node& node, NewFrame& frame) {
  const std::shared_ptr<Site> held = node.site;
  FunctionSite& site = *node.function_site();
  site.expect(node.policy.work());
  ++calls_served_since_search_;

  const std::shared_ptr<Descent> self = shared_from_this();
  const NewFrame::Call made = frame.call();
  SiteCall call(self, node, frame, made.arguments());
  WorkMeter& meter = WorkMeter::of_this_thread();
  const int64_t nodes_before = meter.total().nodes;
  const Accounts::Visit visit(accounts_);
  PyObject* result = call.serve(frame.is_on_only_thread());
  if (!call.has_descended()) {
    visit.compare_with(node.baseline);
    step_ += node.policy.backward_passes();
    has_served_a_forward_ |= meter.total().nodes > nodes_before;
    // The driver has accounted for what it ran.
    meter.lap();
  }
  if (call.was_observed) {
    site.note_recording(call.wrappers());
  } else if (!call.has_descended() && visit.replayed() > 0) {
    site.note_replay();
    return result;
  }

  if (const std::optional<FunctionSite::Setback> setback = site.take_setback()) {
    node.obstacle = accounts_.number_of(setback->refusal);
    if (setback->calls_to_skip > 0) {
      node.policy.block(setback->calls_to_skip);
      // The refusal may have come since the last recording, as from its backward pass.
      if (setback->refusal.where.call < 0) {
        block(site.wrappers(), setback->refusal);
      }
    }
  }
  return result;
}

PyObject* Descent::run_backward(Node& node, NewFrame& frame) {
  ++step_;
  descending.autocast_spans_backward = is_in_autocast_scope();
  const Accounts::Blame blame(accounts_, Accounts::kEagerBackward);
  const Unwatched unwatched(frame.is_on_only_thread());
  const bool is_all_eager = !std::exchange(has_served_a_forward_, false);
  if (node.policy.action() == CallPolicy::Action::Measure) {
    std::optional<Accounts::Sample> sample;
    if (is_all_eager) {
      sample.emplace(accounts_, node.baseline);
    }
    return measure(node, frame);
  }

  const Work work = node.policy.work();
  const bool is_worth_it = driver::BackwardPolicy::is_worth_a_scope(work, node.policy.calls()) &&
                           may_serve_here() && !compiled_autograd::Scope::current();
  if (is_worth_it && !node.site) {
    node.site = std::make_shared<BackwardSite>(settings_);
  }
  const auto site = std::static_pointer_cast<BackwardSite>(node.site);
  const Accounts::Visit visit(accounts_);
  PyObject* result = is_worth_it ? site->evaluate(frame, node.policy.calls()) : frame.evaluate();
  // That includes the backward programs of the forwards that are served.
  if (visit.replayed() > 0) {
    visit.compare_with(node.baseline);
  }
  Cost eager = driver::tensor_cost(work) - visit.replayed();
  accounts_.charge(eager);
  return result;
}

bool Descent::drop_sites_if(c10::function_ref<bool(const Node&)> should_go) {
  const Unwatched unwatched;
  // Freeing a site may run any code, so that comes last.
  std::vector<std::shared_ptr<Site>> dropped;
  for (auto& [key, node] : nodes_) {
    if (node.site && should_go(node)) {
      accounts_.retire(node.site->describe(/*with_kernels=*/false));
      dropped.push_back(std::move(node.site));
      node.policy = {};
      node.obstacle = Accounts::kNoObstacle;
      node.baseline = {};
      fruitless_searches_ = 0;
    }
  }
  return !dropped.empty();
}

/// A model may lie at the address of one that has gone, and so come to its nodes.
bool Descent::has_new_receiver(Node& node) {
  if (node.receiver &&
      Accessor{.kind = Accessor::Kind::kReferent}.read(node.receiver.ptr()) != nullptr) {
    return false;
  }
  const CollectorPause pause;
  return bool(std::exchange(node.receiver, checked(PyWeakref_NewRef(node.key.receiver, nullptr))));
}

void Descent::drop_orphans_if_due() {
  const int doublings = std::max(fruitless_searches_ - kFruitlessSearchesAllowed, 0);
  if (calls_served_since_search_ >= kCallsServedBetweenSearches << doublings) {
    const Unwatched unwatched;
    ++fruitless_searches_;
    drop_orphans();
  }
}

void Descent::drop_orphans() {
  calls_served_since_search_ = 0;
  std::unordered_set<PyObject*> orphans;
  // Dropping an optimizer's site lets go of its parameters, which may show a model to be an orphan.
  do {
    std::vector<PyObject*> references;
    traverse(
        [](PyObject* object, void* list) {
          static_cast<std::vector<PyObject*>*>(list)->push_back(object);
          return 0;
        },
        &references);
    orphans = held_only_by(references);
  } while (drop_sites_if(
      [&](const Node& node) { return node.running == 0 && node.site->serves_any_of(orphans); }));
}

void Descent::clear() {
  collections_.reset();
  drop_sites_if([](const Node& /*node*/) { return true; });
}

driver::Findings Descent::findings(bool with_kernels) const {
  std::vector<driver::Findings::Part> parts;
  for (const auto& [key, node] : nodes_) {
    if (node.site) {
      parts.push_back(node.site->describe(with_kernels));
    }
  }
  return accounts_.findings(std::move(parts), start_ == Start::kInFunction);
}

int Descent::traverse(visitproc visit, void* argument) const {
  for (const auto& [key, node] : nodes_) {
    // One that is running is alive whatever becomes of this descent.
    if (const int status = node.site.use_count() == 1 ? node.site->traverse(visit, argument) : 0) {
      return status;
    }
  }
  return 0;
}

}  // namespace stoker::python
