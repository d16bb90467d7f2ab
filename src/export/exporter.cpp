// A program takes stretches of memory, gives storages, and leaves the driver to wire them to
// tensors. An exported graph has that wiring inside: it takes arguments and gives results.

#include "export/exporter.h"

#include <stoker/ir/builder.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "capture/roots.h"
#include "export/allowed_ops.h"
#include "export/choice.h"
#include "export/file_symbols.h"
#include "export/size_range.h"
#include "export/tensors.h"
#include "export/trim.h"
#include "ir/layout.h"
#include "ir/rewriter.h"
#include "ir/symbols.h"
#include "passes/simplify.h"
#include "runtime/aten_types.h"
#include "runtime/generator_state.h"
#include "support/check.h"
#include "support/redact.h"

namespace stoker::exporting {
namespace {

using capture::Assignment;
using capture::Root;
using ir::Type;
using ir::Value;

/// Such as "optimizer2.0.lr": an optimizer, a parameter group and a setting.
bool names_a_hyperparameter(std::string_view name) {
  const size_t group = name.find('.') + 1;
  const size_t setting = name.find('.', group) + 1;
  return name.starts_with(driver::kOptimizerPrefix) && group > 0 && setting > group + 1 &&
         name.find_first_not_of("0123456789", group) == setting - 1 &&
         name.find('.', setting) == std::string_view::npos;
}

/// Strips the folders from origins, so that the file does not reveal the user's paths.
ir::Graph without_folders(const ir::Graph& graph) {
  return ir::rewrite(graph, [&](ir::Rewriter& rewriter, Value old) {
    if (graph[old].origin) {
      ir::Node node = rewriter.translate(old);
      ir::Origin origin = *node.origin;
      origin.file = std::string(file_name(origin.file));
      node.origin = std::make_shared<const ir::Origin>(std::move(origin));
      rewriter.replace(old, rewriter.builder().add(std::move(node)));
    }
  });
}

class Exporter {
 public:
  explicit Exporter(const driver::Program& program)
      : program_(program),
        graph_(*program.compiled().graph),
        roots_(program.signature().roots()),
        memory_(program.signature().memory()),
        places_(roots_.size()),
        arguments_(roots_.size()),
        blocks_(memory_.size()) {
    for (size_t stretch = 0; stretch < memory_.size(); ++stretch) {
      for (const auto& [root, distance] : memory_[stretch].roots) {
        places_[root] = {stretch, distance};
      }
    }
    for (size_t root = 0; root < roots_.size(); ++root) {
      if (const std::optional<int> twin = roots_[root].same_as; twin && !places_[root]) {
        places_[root] = places_[*twin];
      }
    }
  }

  Package finish(std::span<const int> order, const Schedule& schedule) && {
    add_arguments(order);
    std::set<std::string> names;
    add_state(names);
    add_schedule(schedule, names);
    add_streams();
    define_numbers();
    assemble_arguments();
    const std::vector<Value> values = b_.splice(graph_, contents_);
    for (const Value output : graph_.outputs()) {
      outputs_.push_back(values[output]);
    }
    for (const auto [input, value] : graph_.writes()) {
      contents_[input] = b_.with_type(values[value], input_type(input));
    }
    std::vector<Value> results;
    if (schedule.after) {
      results = schedule.after(b_, [this](size_t index) { return result(index); }, numbers_);
    }
    for (size_t i = 0; i < program_.host_results() && !schedule.after; ++i) {
      if (program_.results()[i].region.buffer >= 0 || program_.results()[i].sparse) {
        results.push_back(result(i));
      }
    }
    std::ranges::for_each(program_.assignments(),
                          [&](const Assignment& assignment) { apply(assignment); });
    std::vector<ir::Write> all_writes = writes();
    package_.graph = std::make_shared<const ir::Graph>(
        std::move(b_).finish(std::move(results), std::move(all_writes)));
    return std::move(package_);
  }

 private:
  /// Where a root lies in the program's memory.
  struct Place {
    size_t stretch;
    int64_t distance;
  };

  const Type& input_type(size_t input) const { return graph_.type(graph_.inputs()[input]); }
  std::string label(int root) const { return capture::label(roots_, root); }
  int64_t offset_of(int root) const {
    return places_[root]->distance / byte_size(roots_[root].region.type.dtype);
  }
  Value view_of(int root) {
    return b_.view(contents_[places_[root]->stretch], roots_[root].region.type, offset_of(root));
  }

  bool is_state(int root) const {
    return capture::origin_of(roots_, root).source == Root::Source::State;
  }

  void add_arguments(std::span<const int> order) {
    for (const int position : order) {
      if (const std::optional<int> root = program_.signature().root_of_argument(position)) {
        if (roots_[*root].facts.sparse) {
          decline(label(*root), " is sparse. Pass its indices and its values.");
        }
        const Type& type = roots_[*root].region.type;
        arguments_[*root] = b_.input(Type::dense_like(type.dtype, type));
        ++package_.arguments;
      }
    }
  }

  at::Tensor live_tensor(int root) const {
    const Root& known = roots_[root];
    const at::Tensor tensor = known.source == Root::Source::Grad ? live_tensor(known.index).grad()
                              : known.source == Root::Source::Part
                                  ? runtime::parts_of(live_tensor(known.index))[known.part]
                                  : capture::lock(known.tensor);
    if (!tensor.defined() || !known.facts.matches(*tensor.unsafeGetTensorImpl())) {
      decline(label(root),
              " is no longer as it was recorded. Call the step until it replays again.");
    }
    return tensor;
  }

  std::string name_of(int root) const {
    const Root& known = roots_[root];
    if (known.source == Root::Source::Grad) {
      return name_of(known.index) + ".grad";
    }
    if (known.source == Root::Source::Part) {
      const c10::Layout layout = roots_[known.index].facts.sparse.value().layout;
      return concat(name_of(known.index), ".", runtime::name_of_part(layout, known.part));
    }
    return known.name.empty() ? concat("captured.", root) : known.name;
  }

  void add_state(std::set<std::string>& names) {
    for (size_t stretch = 0; stretch < memory_.size(); ++stretch) {
      const auto [anchor, distance] = memory_[stretch].roots.front();
      if (memory_[stretch].pinned) {
        decline("it reads memory outside ", label(anchor), ". Give it a clone of that tensor.");
      }
      contents_.push_back(is_state(anchor) ? b_.input(input_type(stretch))
                                           : b_.empty(input_type(stretch)));
      if (is_state(anchor)) {
        blocks_[stretch] = std::ssize(package_.blocks);
        package_.blocks.push_back(
            block_of(live_tensor(anchor), distance, input_type(stretch).bytes()));
      }
    }
    for (int root = 0; root < std::ssize(roots_); ++root) {
      if (!places_[root]) {
        continue;
      }
      const std::optional<int64_t> block = blocks_[places_[root]->stretch];
      const bool is_argument = roots_[root].source == Root::Source::Argument;
      if (block ? !is_state(root) : !is_argument) {
        decline(label(root), " is partly an argument and partly state. Pass a detached clone.");
      }
      if (block) {
        add_entry(root, *block, names);
      }
    }
  }

  void add_entry(int root, int64_t block, std::set<std::string>& names) {
    const Type& type = roots_[root].region.type;
    if (live_tensor(root).const_data_ptr() !=
            package_.blocks[block].bytes.data() + places_[root]->distance ||
        live_tensor(root).storage_offset() < offset_of(root)) {
      decline(label(root),
              " has moved since it was recorded. Call the step until it replays again.");
    }
    std::string name = name_of(root);
    while (!names.insert(name).second) {
      name += '\'';
    }
    const bool is_hyperparameter =
        names_a_hyperparameter(name) && type.numel() == 1 && is_float(type.dtype);
    package_.entries.push_back({std::move(name), is_hyperparameter, block, type, offset_of(root)});
  }

  void add_schedule(const Schedule& schedule, std::set<std::string>& names) {
    for (const auto& [name, value, is_hyperparameter] : schedule.state) {
      const Type type = runtime::type_of(value);
      std::string unique = name;
      while (!names.insert(unique).second) {
        unique += '\'';
      }
      package_.entries.push_back({unique, is_hyperparameter, std::ssize(package_.blocks), type});
      package_.blocks.push_back(block_of(value, 0, type.bytes()));
      numbers_.push_back(b_.input(type));
    }
    const std::vector<Value> fed =
        schedule.before ? schedule.before(b_, numbers_) : std::vector<Value>();
    int position = program_.signature().arguments() - static_cast<int>(fed.size());
    for (const Value number : fed) {
      const int root = program_.signature().root_of_argument(position++).value();
      arguments_[root] = b_.convert(number, roots_[root].region.type.dtype);
    }
  }

  void add_streams() {
    for (const at::Generator& generator : program_.generators()) {
      const at::Tensor state = runtime::get_state(generator);
      package_.streams.push_back({.state = block_of(state, 0, state.numel())});
      contents_.push_back(b_.input(input_type(contents_.size())));
    }
  }

  /// The integers that the program takes as sizes.
  void define_numbers() {
    const driver::Signature& signature = program_.signature();
    for (int symbol = 0; const capture::SizeSite& site : signature.symbols().sites) {
      if (site.kind == capture::SizeSite::Kind::Number) {
        const int root = signature.root_of_argument(static_cast<int>(site.owner)).value();
        define_symbol(b_, symbol, arguments_[root].value());
      }
      ++symbol;
    }
  }

  /// Lays the arguments out as they were recorded. Where their elements shared memory, as those of
  /// `tokens[:, :-1]` and `tokens[:, 1:]` do, the program reads them once, so they must be equal.
  void assemble_arguments() {
    std::vector<int> used;
    std::map<size_t, int> sharers;
    for (int root = 0; root < std::ssize(roots_); ++root) {
      if (!arguments_[root] || !places_[root]) {
        continue;
      }
      const Type& type = roots_[root].region.type;
      Value distinct = *arguments_[root];
      for (int64_t axis = 0; axis < type.rank(); ++axis) {
        distinct = type.strides[axis] == 0 ? b_.slice(distinct, axis, 0, 1) : distinct;
      }
      if (ir::may_overlap(b_.type(distinct).sizes, type.strides)) {
        decline("the elements of ", label(root), " overlap. Pass a contiguous copy.");
      }
      Value& memory = contents_[places_[root]->stretch];
      memory = b_.update(memory, distinct, {offset_of(root), type.strides});
      used.push_back(root);
      sharers[places_[root]->stretch] += distinct == *arguments_[root] ? 1 : 2;
    }
    for (const int root : used) {
      if (sharers[places_[root]->stretch] > 1) {
        b_.check(b_.pointwise(ir::Op::Eq, {bytes_of(view_of(root)), bytes_of(*arguments_[root])}),
                 concat("some elements of ", label(root),
                        " shared memory when the step was recorded, and now differ"));
      }
    }
  }

  Value bytes_of(Value value) {
    const Type type = Type::contiguous(b_.type(value).dtype, b_.type(value).sizes);
    return b_.view(b_.with_type(value, type), Type::contiguous(ir::DType::U8, {type.bytes()}));
  }

  Value result(size_t index) {
    if (program_.results()[index].sparse) {
      decline("it returns a sparse tensor. Return its indices and its values.");
    }
    const Type& type = program_.results()[index].region.type;
    const capture::Wiring::Source& source = program_.sources()[index];
    const Type dense = Type::dense_like(type.dtype, type);
    if (!source.memory && !source.output) {
      return b_.empty(dense);
    }
    const Value memory = source.memory ? contents_[*source.memory] : outputs_[*source.output];
    return b_.with_type(b_.view(memory, type, source.byte_offset / byte_size(type.dtype)), dense);
  }

  /// A tensor that replaces some state becomes that state's new contents, and no gradient is zeros.
  void apply(const Assignment& assignment) {
    if (assignment.field == Assignment::Field::ResultGrad) {
      return;
    }
    const std::optional<int> root = assignment.field == Assignment::Field::RootData
                                        ? assignment.target
                                        : roots_[assignment.target].grad;
    const auto is_its_part = [&](const Root& part) {
      return part.source == Root::Source::Part && part.index == root && part.guarded;
    };
    if (std::ranges::any_of(roots_, is_its_part)) {
      decline("it replaces the entries of ", label(*root), ", which it also reads. Clear ",
              "sparse gradients with zero_grad, and keep other state dense.");
    }
    if (!root || !places_[*root]) {
      return;
    }
    const Type& type = roots_[*root].region.type;
    const Value value =
        assignment.result ? result(*assignment.result) : b_.integer(type.dtype, type.sizes, 0);
    if (b_.type(value).dtype != type.dtype || b_.type(value).sizes != type.sizes ||
        !type.is_dense()) {
      decline("it replaces ", label(*root), " with another kind of tensor. Update it in place.");
    }
    replacements_.emplace_back(*root, value);
  }

  std::vector<ir::Write> writes() {
    for (const auto& [root, value] : replacements_) {
      Value& memory = contents_[places_[root]->stretch];
      memory = b_.update(memory, value, {offset_of(root), roots_[root].region.type.strides});
    }
    // What was left as it came is dropped when the graph is simplified.
    std::vector<ir::Write> all;
    for (int root = 0; root < std::ssize(roots_); ++root) {
      if (arguments_[root] && places_[root] && memory_[places_[root]->stretch].written) {
        all.push_back({b_[*arguments_[root]].get<ir::Position>().index, view_of(root)});
      }
    }
    int64_t input = package_.arguments;
    for (size_t stretch = 0; stretch < memory_.size(); ++stretch) {
      if (blocks_[stretch]) {
        all.push_back({input++, contents_[stretch]});
      }
    }
    for (const auto others : {std::span(numbers_), std::span(contents_).subspan(memory_.size())}) {
      for (const Value value : others) {
        all.push_back({input++, value});
      }
    }
    return all;
  }

  const driver::Program& program_;
  const ir::Graph& graph_;
  std::span<const Root> roots_;
  std::span<const capture::Wiring::Memory> memory_;
  /// By root.
  std::vector<std::optional<Place>> places_;
  std::vector<std::optional<Value>> arguments_;
  /// By stretch, for those that hold state.
  std::vector<std::optional<int64_t>> blocks_;

  ir::Builder b_;
  /// What each input of the program holds: before it has been spliced in, and then after.
  std::vector<Value> contents_;
  std::vector<Value> outputs_;
  /// The state of the schedule.
  std::vector<Value> numbers_;
  std::vector<std::pair<int, Value>> replacements_;
  Package package_;
};

/// In the program's own symbols.
Package wire(const driver::Program& program, std::span<const int> order, const Schedule& schedule) {
  const driver::Signature& signature = program.signature();
  ir::ShapeEnv env(signature.symbols().env.hints());
  const ir::SizeScope scope(env);
  for (const ir::Guards* guards : {&signature.guards(), &signature.checks()}) {
    std::ranges::for_each(*guards, [&](const ir::Guard& guard) { env.assume(guard); });
  }
  Package package = Exporter(program).finish(order, schedule);
  package.hints.assign(env.hints().begin(), env.hints().end());
  package.guards = env.guards();
  return package;
}

/// Puts a package in the symbols of a file, and drops all that the file does not need.
Package polish(Package package, const driver::Signature& signature) {
  ir::ShapeEnv env(package.hints);
  const ir::SizeScope scope(env);
  const ir::Sizes symbols = symbols_in_file(signature);
  const auto restate = [&](ir::Size size) { return ir::substitute(size, symbols); };
  for (const ir::Guard& guard : package.guards) {
    env.assume({guard.kind, restate(guard.size)});
  }
  package.graph = std::make_shared<const ir::Graph>(without_folders(
      passes::remove_dead_code(passes::simplify(ir::with_sizes(*package.graph, restate)))));
  package = trim(package);
  package.guards = env.guards();
  return package;
}

}  // namespace

Package package_of(const driver::Program& program, std::optional<std::vector<int>> order,
                   const Schedule& schedule) {
  if (const std::string obstacle = obstacle_to_export(*program.compiled().graph);
      !obstacle.empty()) {
    decline(obstacle, ".");
  }
  if (!order) {
    order.emplace(program.signature().arguments());
    std::iota(order->begin(), order->end(), 0);
  }
  try {
    Package package = polish(wire(program, *order, schedule), program.signature());
    check_symbols(package);
    return package;
  } catch (const ir::NeedsConstant& error) {
    decline("a file cannot let its size ", error.size,
            " vary. Compile the step anew, and call it with one shape.");
  }
}

}  // namespace stoker::exporting
