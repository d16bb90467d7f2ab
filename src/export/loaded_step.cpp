#include <ATen/core/dispatch/Dispatcher.h>
#include <stoker/backend.h>
#include <stoker/export.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <stdexcept>

#include "capture/recording.h"
#include "capture/schema.h"
#include "driver/program/program.h"
#include "export/argument_check.h"
#include "export/loaded_generator.h"
#include "export/package.h"
#include "export/tensors.h"
#include "export/weights.h"
#include "ir/layout.h"
#include "ir/symbols.h"
#include "passes/pipeline.h"
#include "runtime/aten_types.h"
#include "runtime/plain_dispatch.h"
#include "support/check.h"

namespace stoker {
namespace {

using exporting::Block;
using exporting::StateEntry;
using exporting::tensor_in;

/// Of ATen's ops, a file may call the native functions that a recording can hold. Those that only
/// move a tensor to other memory leave no event there.
void check_aten_calls(const ir::Graph& graph) {
  for (const ir::Node& node : graph.nodes()) {
    const auto op =
        node.op == ir::Op::Call
            ? c10::Dispatcher::singleton().findSchema({node.call().name, node.call().overload})
            : std::nullopt;
    if (op && capture::has_trait(*op, ir::Trait::Aten) &&
        (!op->hasTag(at::Tag::pt2_compliant_tag) || capture::has_trait(*op, ir::Trait::View))) {
      throw std::invalid_argument(
          concat(node.call().name, " is not among the ops that a file may call"));
    }
  }
}

/// Its guards are all that a run has to test, with the limits first that keep the rest exact.
std::shared_ptr<const driver::CompiledGraph> compile(const exporting::Package& package,
                                                     std::unique_ptr<Backend> backend,
                                                     driver::Counters& counters) {
  ir::ShapeEnv env(package.hints);
  const ir::SizeScope scope(env);
  std::ranges::for_each(package.guards, [&](const ir::Guard& guard) { env.assume(guard); });
  const auto compiled = std::make_shared<driver::CompiledGraph>(
      std::move(backend), passes::optimize(*package.graph), counters);
  const ir::Guards limits =
      exporting::overflow_limits(*compiled->graph, compiled->guards, package.hints);
  compiled->guards.insert(compiled->guards.begin(), limits.begin(), limits.end());
  return compiled;
}

}  // namespace

class LoadedStep::Impl {
 public:
  Impl(exporting::Package loaded, std::unique_ptr<Backend> backend)
      : package_(std::move(loaded)), is_written_(package_.graph->inputs().size()) {
    check_aten_calls(*package_.graph);
    for (const ir::Write& write : package_.graph->writes()) {
      is_written_[write.input] = true;
    }
    for (size_t i = 0; i < package_.streams.size(); ++i) {
      generators_.emplace_back(package_, i);
    }
    program_.emplace(compile(package_, std::move(backend), counters_));
    argument_check_.emplace(package_, program_->compiled().guards);
  }

  std::vector<at::Tensor> run(const std::vector<at::Tensor>& arguments) {
    driver::BoundTensors bound{.symbols = argument_check_->bind(arguments)};
    bound.leading = stage(arguments, bound.symbols);
    for (const Block& block : package_.blocks) {
      bound.memory.push_back(block.bytes.data());
    }
    for (exporting::LoadedGenerator& generator : generators_) {
      bound.memory.push_back(generator.input());
    }
    if (const Outcome outcome = program_->replay(bound, &counters_); outcome.failure) {
      throw std::runtime_error("the exported step stopped, and has changed nothing: " +
                               *outcome.failure);
    }
    std::ranges::for_each(generators_, &exporting::LoadedGenerator::commit);
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (is_written_[i]) {
        exporting::note_change(arguments[i].copy_(bound.leading[i]));
      }
    }
    return {bound.outputs.begin(), bound.outputs.end()};
  }

  void save(const std::filesystem::path& path) const { exporting::write_package(package_, path); }

  void set_hyperparameters(const std::string& what, double value,
                           c10::function_ref<bool(const std::string&)> matches) const {
    if (!std::isfinite(value)) {
      throw std::invalid_argument(concat(what, " must be a finite number, not ", value));
    }
    bool found = false;
    std::string known;
    for (const StateEntry& entry : package_.entries) {
      if (entry.is_hyperparameter && matches(entry.name)) {
        tensor_of(entry).fill_(value);
        found = true;
      } else if (entry.is_hyperparameter) {
        known += concat(known.empty() ? "" : ", ", entry.name);
      }
    }
    if (!found) {
      throw std::invalid_argument(concat(what,
                                         " is not among the exported step's hyperparameters: ",
                                         known.empty() ? "it has none" : known));
    }
  }

  /// Runs `work` alone, and out of the caller's modes.
  template <class Work>
  auto run_locked(const Work& work) {
    capture::refuse({.cause = "it uses a step from stoker.load, which is compiled already",
                     .remedy = "Use that outside the compiled function."});
    const std::scoped_lock lock(mutex_);
    const runtime::PlainDispatch plain;
    return work();
  }

  std::string explain() const {
    return concat(exporting::describe(package_), program_->compiled().executable->describe());
  }

  NamedTensors state() const {
    NamedTensors tensors;
    for (const StateEntry& entry : package_.entries) {
      if (!entry.is_hyperparameter) {
        tensors.emplace(entry.name, tensor_of(entry));
      }
    }
    return tensors;
  }

  std::map<std::string, double> hyperparameters() const {
    std::map<std::string, double> values;
    for (const StateEntry& entry : package_.entries) {
      if (entry.is_hyperparameter) {
        values.emplace(entry.name, exporting::hyperparameter_value(package_, entry));
      }
    }
    return values;
  }

 private:
  at::Tensor tensor_of(const StateEntry& entry) const {
    return tensor_in(package_.blocks[entry.block], entry.type, entry.offset);
  }

  bool lies_in_state(const at::Tensor& tensor) const {
    const auto* const start = static_cast<const std::byte*>(tensor.const_data_ptr());
    return std::ranges::any_of(package_.blocks, [&](const Block& block) {
      return !std::less{}(start, block.bytes.data()) &&
             std::less{}(start, block.bytes.data() + block.bytes.size());
    });
  }

  /// The arguments as the graph takes them: in its layouts, and apart from all that it writes.
  driver::Tensors stage(const std::vector<at::Tensor>& arguments, ir::SymbolValues symbols) const {
    driver::Tensors staged;
    for (size_t i = 0; i < arguments.size(); ++i) {
      const at::Tensor& given = arguments[i];
      const ir::Type type = ir::specialized(package_.input_type(static_cast<int64_t>(i)), symbols);
      if (is_written_[i] && ir::may_overlap(type.sizes, ir::Dims(given.strides()))) {
        throw std::invalid_argument(
            concat("the exported step writes to argument ", i, ", whose elements share memory"));
      }
      const bool fits =
          ir::same_layout(runtime::type_of(given), type) && !given.is_conj() && !given.is_neg();
      staged.push_back(fits && !is_written_[i] && !lies_in_state(given)
                           ? given
                           : runtime::allocate_tensor(type).copy_(given));
    }
    return staged;
  }

  const exporting::Package package_;
  std::optional<driver::Program> program_;
  std::optional<exporting::ArgumentCheck> argument_check_;
  std::vector<bool> is_written_;
  std::vector<exporting::LoadedGenerator> generators_;
  driver::Counters counters_;
  std::mutex mutex_;
};

std::vector<at::Tensor> LoadedStep::operator()(const std::vector<at::Tensor>& arguments) const {
  return impl_->run_locked([&] { return impl_->run(arguments); });
}

NamedTensors LoadedStep::state() const {
  return impl_->run_locked([&] { return impl_->state(); });
}

std::map<std::string, double> LoadedStep::hyperparameters() const {
  return impl_->run_locked([&] { return impl_->hyperparameters(); });
}

void LoadedStep::set_hyperparameter(const std::string& name, double value) {
  impl_->run_locked([&] {
    impl_->set_hyperparameters(concat("'", name, "'"), value,
                               [&](const std::string& each) { return each == name; });
  });
}

void LoadedStep::set_learning_rate(double value) {
  impl_->run_locked([&] {
    impl_->set_hyperparameters("the learning rate", value,
                               [](const std::string& each) { return each.ends_with(".lr"); });
  });
}

std::vector<std::string> LoadedStep::copy_to(const NamedTensors& targets,
                                             const std::optional<std::string>& prefix) const {
  return impl_->run_locked(
      [&] { return exporting::copy_weights(impl_->state(), targets, prefix); });
}

void LoadedStep::save(const std::filesystem::path& path) const {
  impl_->run_locked([&] { impl_->save(path); });
}

std::string LoadedStep::explain() const {
  return impl_->run_locked([&] { return impl_->explain(); });
}

LoadedStep load(const std::filesystem::path& path, const std::string& backend) {
  std::unique_ptr<Backend> compiler = make_backend(backend);
  exporting::Package package = exporting::read_package(path);
  const runtime::PlainDispatch plain;
  try {
    return LoadedStep(std::make_shared<LoadedStep::Impl>(std::move(package), std::move(compiler)));
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(concat("cannot load ", path, ": ", error.what()));
  }
}

}  // namespace stoker
