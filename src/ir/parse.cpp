#include "ir/parse.h"

#include <stoker/errors.h>
#include <stoker/ir/builder.h>
#include <stoker/ir/text.h>

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "ir/hashed_uniform.h"
#include "ir/number.h"
#include "ir/rules.h"
#include "ir/scanner.h"
#include "ir/spelling.h"
#include "ir/symbols.h"
#include "support/check.h"

namespace stoker::ir {
namespace {

/// Text has no hints, so where the caller has none either, its rules are checked for these.
constexpr size_t kSymbolsWithoutScope = 256;
constexpr int64_t kHintWithoutScope = 16;

/// Reads one graph; the body of a group gets a parser of its own. The builder checks each node.
class Parser {
 public:
  Parser(Scanner& scanner, int depth, std::span<const OriginRef> origins = {})
      : in_(scanner), depth_(depth), origins_(origins) {}

  Graph graph() && {
    if (depth_ > kMaxDepth) {
      in_.fail("groups nest too deeply");
    }
    std::vector<Write> writes;
    for (skip_lines(); !in_.accept("return"); skip_lines()) {
      if (in_.at_end()) {
        in_.fail("the graph must end with `return`");
      }
      if (in_.accept("write")) {
        writes.push_back(write());
      } else {
        definition();
      }
      in_.expect("\n");
    }
    Graph graph = std::move(builder_).finish(values(), std::move(writes));
    skip_lines();
    return graph;
  }

 private:
  void skip_lines() {
    while (in_.accept("\n")) {
    }
  }

  template <class Enum>
  std::optional<Enum> keyword(std::span<const std::string_view> names) {
    for (size_t i = 0; i < names.size(); ++i) {
      if (in_.accept(names[i])) {
        return static_cast<Enum>(i);
      }
    }
    return std::nullopt;
  }

  template <class T>
  T required(std::optional<T> found, std::string_view fault) const {
    if (!found) {
      in_.fail(fault);
    }
    return *std::move(found);
  }

  int small_integer() {
    const int64_t number = in_.integer();
    if (!std::in_range<int>(number)) {
      in_.fail("a number is too large");
    }
    return static_cast<int>(number);
  }

  Combine combine() {
    return required(keyword<Combine>(kCombineNames), "expected add, mul, min, max or assign");
  }

  Value value() {
    in_.expect("%");
    const std::string_view name = in_.word();
    const auto found = names_.find(name);
    if (found == names_.end()) {
      in_.fail(concat("%", name, " is not defined"));
    }
    return found->second;
  }

  std::vector<Value> values() {
    std::vector<Value> values;
    for (bool more = in_.peek() == '%'; more; more = in_.accept(",")) {
      values.push_back(value());
    }
    return values;
  }

  Write write() {
    const Node& target = builder_[value()];
    if (target.op != Op::Input) {
      in_.fail("only an input can be written");
    }
    in_.expect("=");
    return {target.get<Position>().index, value()};
  }

  std::optional<bool> flag() {
    constexpr std::array<std::string_view, 2> kNames{"false", "true"};
    return keyword<bool>(kNames);
  }

  Argument argument(int depth = 0) {
    if (depth > kMaxDepth) {
      in_.fail("lists nest too deeply");
    }
    if (in_.peek() == '[') {
      return {in_.list<Argument::List>("[", "]", [&] { return argument(depth + 1); })};
    }
    if (in_.peek() == '"') {
      return {in_.quoted()};
    }
    if (in_.accept("$")) {
      return {Argument::Operand{small_integer()}};
    }
    if (in_.accept("number")) {
      in_.expect("$");
      return {Argument::Operand{.index = small_integer(), .is_number = true}};
    }
    if (in_.accept("none")) {
      return {};
    }
    if (in_.accept("cpu")) {
      return {Device::Cpu};
    }
    if (in_.accept("on")) {
      return {in_.device()};
    }
    if (in_.accept("opaque")) {
      in_.fail("an argument, such as a process group, has no portable form");
    }
    if (in_.accept("complex")) {
      const auto parts = in_.list<std::vector<double>>("(", ")", [&] { return in_.real(); });
      if (parts.size() != 2) {
        in_.fail("a complex number has two parts");
      }
      return {std::complex(parts[0], parts[1])};
    }
    if (const std::optional<bool> truth = flag()) {
      return {*truth};
    }
    if (in_.at_symbolic_size()) {
      return argument_of(in_.size());
    }
    return in_.at_integer() ? Argument{in_.integer()} : Argument{in_.real()};
  }

  Return returned() {
    const auto kind =
        required(keyword<Return::Kind>(kReturnNames), "expected fresh, ignored or expect");
    return {kind, kind == Return::Kind::Expected ? argument() : Argument{}};
  }

  CallRef call() {
    CallSpec spec;
    spec.name = in_.word(":");
    spec.overload = in_.accept(".") ? in_.word() : "";
    spec.arguments = in_.list<Argument::List>("(", ")", [&] { return argument(); });
    in_.expect("->");
    const size_t known_symbols = in_.symbols().size();
    spec.results = in_.list<std::vector<Type>>("(", ")", [&] { return in_.type(); });
    if (in_.accept("mutates")) {
      spec.mutated = in_.list<std::vector<int>>("[", "]", [&] { return small_integer(); });
    }
    const bool lists_returns = in_.accept("returns");
    if (lists_returns) {
      spec.returns = in_.list<std::vector<Return>>("(", ")", [&] { return returned(); });
    }
    if (in_.accept("defines")) {
      spec.defines = in_.list<std::vector<int>>(
          "[", "]", [&] { return required(as_symbol(in_.size()), "expected a symbol"); });
    }
    spec.randomness = keyword<Randomness>(kRandomnessNames).value_or(Randomness::None);
    spec.exact = in_.accept("exact");
    spec.effect = keyword<Effect>(kEffectNames).value_or(Effect::Check);
    const size_t other_results =
        spec.mutated.size() + (spec.randomness == Randomness::State ? 1 : 0);
    if (!lists_returns && spec.results.size() > other_results) {
      spec.returns.resize(spec.results.size() - other_results);
    }
    check_definitions(spec, std::span(in_.symbols()).first(known_symbols));
    return std::make_shared<const CallSpec>(std::move(spec));
  }

  /// `known` has the symbols that came before the call's results.
  void check_definitions(const CallSpec& spec, std::span<const int> known) const {
    const auto fresh = std::ranges::count(spec.returns, Return::Kind::Fresh, &Return::kind);
    for (const int symbol : spec.defines) {
      const Size size = Size::symbol(symbol);
      if (depth_ > 0) {
        in_.fail("a call in a group defines no symbols");
      }
      if (std::ranges::count(known, symbol) > 0 || std::ranges::count(spec.defines, symbol) > 1) {
        in_.fail(concat(size, " is used before it is defined, or is defined twice"));
      }
      const auto has_it = [&](const Type& type) {
        return std::ranges::count(type.sizes, size) > 0;
      };
      const auto is_it = [&](const Return& leaf) { return size_in(leaf.expected) == size; };
      if (std::ranges::none_of(spec.results | std::views::take(fresh), has_it) &&
          std::ranges::none_of(spec.returns, is_it)) {
        in_.fail(concat(size, " must be a size of a fresh result, or an expected return"));
      }
    }
  }

  Number number(DType dtype) {
    if (is_float(dtype)) {
      return normalized(dtype, {.real = in_.real()});
    }
    const std::optional<bool> truth = flag();
    return {.integer = truth ? static_cast<int64_t>(*truth) : in_.integer()};
  }

  Window window(Op op) {
    Window window{.offset = in_.accept("offset") ? in_.size() : Size(0)};
    if (op == Op::Update) {
      in_.expect("strides");
      window.strides = in_.sizes();
    }
    return window;
  }

  Subgraph body() {
    in_.expect("{");
    auto body = std::make_shared<const Graph>(Parser(in_, depth_ + 1).graph());
    in_.expect("}");
    return body;
  }

  Attribute attribute(const Node& node) {
    switch (node.op) {
      case Op::Constant:
        return number(node.type.dtype);
      case Op::Extent:
        return in_.size();
      case Op::Data:
        return Bytes{std::make_shared<const std::vector<std::byte>>(in_.hexadecimal())};
      case Op::View:
      case Op::Update:
        return window(node.op);
      case Op::Reduce: {
        const Combine how = combine();
        in_.expect("axes");
        return Reduction{how, in_.dims()};
      }
      case Op::Scan:
      case Op::Scatter:
      case Op::Gather: {
        const Combine how = node.op == Op::Gather ? Combine::Assign : combine();
        return Along{in_.labelled("axis"), how};
      }
      case Op::Check:
        return Message{in_.quoted()};
      case Op::Call:
        return call();
      case Op::Group:
        return body();
      case Op::Result:
        return Position{in_.integer()};
      default:
        return {};
    }
  }

  OriginRef origin() {
    Origin origin;
    origin.file = in_.quoted();
    in_.expect(":");
    origin.line = small_integer();
    origin.op = in_.peek() == '"' ? in_.quoted() : "";
    origin.autograd_node = in_.accept("in") ? in_.quoted() : "";
    if (!last_origin_ || *last_origin_ != origin) {
      last_origin_ = std::make_shared<const Origin>(std::move(origin));
    }
    return last_origin_;
  }

  void definition() {
    in_.expect("%");
    const std::string_view name = in_.word();
    const bool typed = in_.accept(":");
    Node node{.type = typed ? in_.type() : Type{}};
    in_.expect("=");
    const Value defined =
        in_.accept("random") ? random(node.type) : operation(std::move(node), typed);
    if (!names_.emplace(name, defined).second) {
      in_.fail(concat("%", name, " is defined twice"));
    }
  }

  /// Only exported files have these.
  Value random(const Type& type) {
    const Value seed = value();
    if (builder_.type(seed) != Type::contiguous(DType::I64, {}) ||
        type != Type::contiguous(DType::F32, {type.numel()})) {
      in_.fail("random takes i64[] and gives f32[n]");
    }
    builder_.set_origin(in_.accept("@") ? origin() : nullptr);
    const Value numbers = hashed_uniform(builder_, seed, type.numel());
    builder_.set_origin(nullptr);
    return numbers;
  }

  Value operation(Node node, bool typed) {
    const std::string_view op_name = in_.word();
    const std::optional<Op> op = op_named(op_name);
    if (!op) {
      in_.fail(concat("unknown op `", op_name, "`"));
    }
    node.op = *op;
    const std::vector<Value> operands = values();
    node.operands.assign(operands.begin(), operands.end());
    node.attribute = attribute(node);
    if (in_.accept("@")) {
      node.origin = origin();
    } else if (names_.size() < origins_.size()) {
      node.origin = origins_[names_.size()];
    }
    if (!typed && has_value(node.op)) {
      node.type = required(inferred_type(node, builder_.nodes()),
                           "the type must be given: it does not follow from these operands");
    }
    return builder_.add(std::move(node));
  }

  Scanner& in_;
  int depth_;
  std::span<const OriginRef> origins_;
  Builder builder_;
  std::unordered_map<std::string_view, Value> names_;
  OriginRef last_origin_;
};

}  // namespace

Graph parse(std::string_view text) {
  if (!SizeScope::values().empty()) {
    return parse(text, {});
  }
  ShapeEnv env(std::vector(kSymbolsWithoutScope, kHintWithoutScope));
  const SizeScope scope(env);
  return parse(text, {});
}

Graph parse(std::string_view text, std::span<const OriginRef> origins) {
  Scanner scanner(text);
  try {
    Graph graph = Parser(scanner, 0, origins).graph();
    if (!scanner.at_end()) {
      scanner.fail("nothing may follow `return`");
    }
    return graph;
  } catch (const InternalError& broken_rule) {
    scanner.fail(broken_rule.what());
  }
}

}  // namespace stoker::ir
