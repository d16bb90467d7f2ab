#include "api/call_export.h"

#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <map>

#include "api/deferred_update.h"
#include "capture/interception.h"
#include "capture/recorder.h"
#include "deferral/runner.h"
#include "driver/program/aliases.h"
#include "driver/variants/program_cache.h"
#include "export/choice.h"
#include "export/exporter.h"
#include "optim/updater.h"
#include "runtime/aten_types.h"
#include "runtime/devices.h"
#include "runtime/generator_state.h"

namespace stoker::api {
namespace {

using driver::NamedTensor;
using Optimizers = std::span<torch::optim::Optimizer* const>;

/// A parameter of a listed optimizer.
struct Listing {
  std::string optimizer;
  size_t group;
  /// Counted through all groups.
  size_t number;
  at::Tensor parameter;
  GroupOptions options;
  StateFields fields;
  const optim::Rule* rule;
};

std::vector<Listing> list_parameters(Optimizers optimizers) {
  std::vector<Listing> all;
  for (size_t index = 0; index < optimizers.size(); ++index) {
    torch::optim::Optimizer& optimizer = *optimizers[index];
    const OptimizerKind* kind = kind_of(optimizer);
    for (size_t group = 0, number = 0; kind && group < optimizer.param_groups().size(); ++group) {
      for (const at::Tensor& parameter : optimizer.param_groups()[group].params()) {
        const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
        all.push_back(
            {optim::optimizer_name(index), group, number++, parameter,
             kind->read(optimizer.param_groups()[group].options()),
             state != optimizer.state().end() ? kind->fields(*state->second) : StateFields{},
             &kind->rule});
      }
    }
  }
  return all;
}

std::vector<NamedTensor> list_names(std::span<const ModuleRef> modules,
                                    std::span<const Listing> parameters) {
  std::vector<NamedTensor> named;
  ModuleSnapshot(modules).list_state(named);
  for (size_t i = 0, count = named.size(); i < count; ++i) {
    named.push_back({named[i].name + ".grad", named[i].tensor.unsafeGetTensorImpl()->grad()});
  }
  for (const Listing& listed : parameters) {
    for (size_t i = 0; i < listed.fields.buffers.size(); ++i) {
      if (const at::Tensor* buffer = listed.fields.buffers[i]) {
        named.push_back(
            {concat(listed.optimizer, ".state.", listed.number, ".", listed.rule->buffers[i]),
             *buffer});
      }
    }
  }
  std::erase_if(named, [](const NamedTensor& one) {
    return !one.tensor.defined() || !deferral::is_plain(*one.tensor.unsafeGetTensorImpl());
  });
  return named;
}

c10::Storage storage_of(const Source& state) {
  c10::Storage storage(state.state.lock());
  if (!storage) {
    exporting::decline("a tensor that it used no longer exists. Call it until it replays again.");
  }
  return storage;
}

void copy_storage(const c10::Storage& to, const c10::Storage& from) {
  runtime::copy_memory(to.mutable_data(), to.device(), from.data(), from.device(),
                       static_cast<int64_t>(from.nbytes()));
}

/// The recording is never replayed.
struct NoGuard final : driver::HostGuard {
  bool accepts(driver::Call& /*call*/, driver::Tensors& /*arguments*/) override { return false; }
  std::string why_not(driver::Call& /*call*/) override { return {}; }
  void deliver(driver::Call& /*call*/, std::span<at::Tensor> /*results*/) override {}
  driver::Tensors rerun(std::span<const at::Tensor> /*arguments*/, const void* /*memo*/) override {
    return {};
  }
};

class ExportedCall final : public driver::Call {
 public:
  ExportedCall(const WholeCall& call, std::span<const ModuleRef> modules, Optimizers optimizers,
               const capture::Location& where)
      : call_(call),
        where_(where),
        runner_(*call.end, call.numbers, call.symbols),
        listed_(list_parameters(optimizers)),
        named_(list_names(modules, listed_)),
        other_optimizers_(optimizers.size()) {
    for (const deferral::Step* step : runner_.path()) {
      copy_what_it_changes(*step);
    }
    for (const deferral::Step* step : runner_.path()) {
      if (const optim::Rule* rule = rule_of(*step->operation)) {
        add_feeds(*step, *rule);
      }
    }
    for (size_t i = 0; i < call.arguments.size(); ++i) {
      arguments_.push_back(call.arguments[i] ? sample(*call.arguments[i], call.argument_memory[i])
                                             : at::Tensor());
    }
    for (const auto& [slot, type] : deferral::inputs_of(runner_.path())) {
      runner_[slot] = tensor_at(call.slots[slot], deferral::evaluated(type, call.symbols));
    }
    for (const auto& [source, type] : call.results) {
      results_.push_back(source.kind != Source::Kind::Made ? tensor_at(source, type)
                                                           : at::Tensor());
    }
  }

  void run() override { exporting::decline("its ops cannot be recorded now."); }
  uint64_t shapes() override { return 0; }
  driver::Preparation prepare(driver::HostGuard* /*model*/) override {
    return {arguments_, state_};
  }

  driver::Observation observe() override {
    for (const at::Tensor& view : views_) {
      capture::Interception::recorder()->roots().derive(view);
    }
    std::vector<int> kept;
    for (const auto& [source, type] : call_.results) {
      if (source.kind == Source::Kind::Made) {
        kept.push_back(source.index);
      }
    }
    runner_.run(kept, {.take = [this](int number) { return feeds_.at(number); }});
    for (const auto& [count, times] : counts_) {
      count.add_(times);
    }
    for (size_t i = 0; i < results_.size(); ++i) {
      if (const auto& [source, type] = call_.results[i]; source.kind == Source::Kind::Made) {
        results_[i] = driver::alias_of(runner_[source.index], type, source.byte_offset);
      }
    }
    return {.results = results_, .state = state_, .guard = std::make_shared<NoGuard>()};
  }

  /// The file takes the state as it was before this call.
  void complete() override {
    for (const auto& [live, copy] : copies_) {
      copy_storage(copy.second, copy.first);
    }
    for (const auto& [count, times] : counts_) {
      count.sub_(times);
    }
    for (const auto& [generator, state] : generators_) {
      const std::scoped_lock lock(at::Generator(generator).mutex());
      runtime::set_state(generator, state);
    }
  }

  capture::Location locate() override { return where_; }
  void warn(const capture::Location& /*where*/, const std::string& message) override {
    exporting::decline(message);
  }

 private:
  void copy_what_it_changes(const deferral::Step& step) {
    for (const deferral::Step::Operand& operand : step.operands) {
      const Source& source = call_.slots[operand.slot];
      if (operand.is_written && source.kind == Source::Kind::State &&
          !copies_.contains(source.state._unsafe_get_target())) {
        const c10::Storage live = storage_of(source);
        const auto bytes = ir::Type::contiguous(
            ir::DType::U8, {static_cast<int64_t>(live.nbytes())}, live.device());
        copies_[live.unsafeGetStorageImpl()] = {live,
                                                runtime::copy_of(live.data(), bytes).storage()};
      }
    }
    if (step.operation->draws) {
      const auto given = std::ranges::find_if(step.arguments, &c10::IValue::isGenerator);
      const ir::Device device =
          step.made.empty() ? step.operands[0].type.device : step.made[0].type.device;
      const at::Generator generator =
          given != step.arguments.end() ? given->toGenerator() : runtime::default_generator(device);
      generators_.emplace_back(generator, runtime::get_state(generator));
    }
  }

  /// A listed optimizer gives its names and its present numbers. Any other has those of the call.
  void add_feeds(const deferral::Step& step, const optim::Rule& rule) {
    const c10::StorageImpl* first = call_.slots[step.operands[0].slot].state._unsafe_get_target();
    const auto found = std::ranges::find_if(listed_, [&](const Listing& one) {
      return one.rule == &rule && one.parameter.storage().unsafeGetStorageImpl() == first;
    });
    const Listing* listed = found != listed_.end() ? &*found : nullptr;
    const std::string name = listed ? listed->optimizer : optim::optimizer_name(other_optimizers_);
    const size_t group = listed ? listed->group : other_groups_++;
    const auto is_same_update = [&](const deferral::Step* other) {
      return rule_of(*other->operation) == &rule &&
             other->operands[0].slot == step.operands[0].slot;
    };
    const auto times = std::ranges::count_if(runner_.path(), is_same_update);
    const auto earlier =
        std::ranges::count_if(runner_.path().first(step.depth - 1), is_same_update);
    for (int index = step.first_number(); const deferral::Step::Scalar& scalar : step.scalars) {
      const double value = call_.numbers[index].scalar().toDouble();
      if (scalar.place.position == kStepsSoFar) {
        const double steps = listed && listed->fields.step
                                 ? static_cast<double>(*listed->fields.step + earlier)
                                 : value + static_cast<double>(times);
        feeds_[index] = at::scalar_tensor(steps, at::kDouble);
        state_.push_back(
            {concat(name, ".state.", listed ? listed->number : group, ".step"), feeds_[index]});
        counts_.emplace_back(feeds_[index], times);
      } else {
        const optim::Hyper hyper = rule.hypers[scalar.place.position - kFirstHyper];
        feeds_[index] = hyperparameter(concat(name, ".", group, ".", name_of(hyper)),
                                       listed ? listed->options.numbers[hyper] : value);
      }
      ++index;
    }
  }

  at::Tensor hyperparameter(const std::string& name, double value) {
    const auto known = std::ranges::find(state_, name, &NamedTensor::name);
    return known != state_.end()
               ? known->tensor
               : state_.emplace_back(name, at::scalar_tensor(value, at::kDouble)).tensor;
  }

  /// Zeros are valid indices, and stand in for an argument that has been freed.
  static at::Tensor sample(const ir::Type& type, const Source& memory) {
    const c10::Storage storage(memory.state.lock());
    if (storage && memory.byte_offset + type.bytes() <= static_cast<int64_t>(storage.nbytes()) &&
        storage.resizable()) {
      return runtime::copy_of(static_cast<const std::byte*>(storage.data()) + memory.byte_offset,
                              type);
    }
    return runtime::allocate_tensor(type).zero_();
  }

  at::Tensor tensor_at(const Source& source, const ir::Type& type) {
    if (source.kind == Source::Kind::Argument) {
      return views_.emplace_back(
          driver::alias_of(arguments_[source.index], type, source.byte_offset));
    }
    if (source.kind == Source::Kind::Literal) {
      return state_.emplace_back("", runtime::copy_of(source.literal.data(), type)).tensor;
    }
    const c10::Storage live = storage_of(source);
    const auto copy = copies_.find(live.unsafeGetStorageImpl());
    const c10::Storage& storage = copy != copies_.end() ? copy->second.second : live;
    const at::Tensor tensor = driver::tensor_on(storage, type, source.byte_offset);
    for (NamedTensor& named : named_) {
      const int64_t offset = runtime::byte_offset(named.tensor);
      const ir::Type whole = runtime::type_of(named.tensor);
      if (named.tensor.storage().is_alias_of(live) && offset <= source.byte_offset &&
          source.byte_offset + type.bytes() <= offset + whole.bytes()) {
        if (std::ranges::count(state_, named.name, &NamedTensor::name) == 0) {
          state_.push_back({named.name, driver::tensor_on(storage, whole, offset)});
        }
        return views_.emplace_back(tensor);
      }
    }
    return state_.emplace_back("", tensor).tensor;
  }

  const WholeCall& call_;
  const capture::Location& where_;
  deferral::Runner runner_;
  const std::vector<Listing> listed_;
  std::vector<NamedTensor> named_;
  /// The optimizers that are not listed count as one more, with a group for each update.
  const size_t other_optimizers_;
  size_t other_groups_ = 0;

  driver::Tensors arguments_;
  std::vector<NamedTensor> state_;
  /// Of those two.
  std::vector<at::Tensor> views_;
  driver::Tensors results_;
  /// By number.
  std::map<int, at::Tensor> feeds_;
  /// The step counts, and by how much a call advances each.
  std::vector<std::pair<at::Tensor, int64_t>> counts_;
  /// The live storages that the call writes, each with its copy.
  std::map<const c10::StorageImpl*, std::pair<c10::Storage, c10::Storage>> copies_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
};

}  // namespace

void export_call(const WholeCall& call, std::span<const ModuleRef> modules, Optimizers optimizers,
                 driver::Settings settings, const capture::Location& where,
                 const std::filesystem::path& path) {
  const c10::InferenceMode no_inference(false);
  const runtime::PlainDispatch plain;
  const capture::HiddenAutocast no_autocast;
  const capture::Isolation no_hooks;
  settings.fullgraph = true;
  driver::Function function(std::move(settings));
  ExportedCall exported(call, modules, optimizers, where);
  try {
    function(exported);
  } catch (const Unsupported& error) {
    exporting::decline(error.what());
  }
  const auto variants = function.programs().variants();
  STOKER_ASSERT(variants->size() == 1, function.explain());
  exporting::write_package(exporting::package_of(variants->front()->program), path);
}

}  // namespace stoker::api
