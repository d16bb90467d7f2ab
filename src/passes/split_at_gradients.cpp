// A cut follows the gradient that fills a piece. It may slide on as far as the next large gradient,
// to where the fewest bytes are live, so that it parts nothing that a backend would keep in cache.

#include "passes/split_at_gradients.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "ir/rules.h"
#include "ir/symbols.h"
#include "ir/traits.h"

namespace stoker::passes {
namespace {

using ir::Op;
using ir::Value;

/// The smallest of DDP's default buckets, which is its first.
constexpr int64_t kLeastPieceBytes = int64_t{1} << 20;
/// A bucket waits for the end of a piece, and each cut sends some activations through memory.
constexpr int64_t kMostPieces = 32;
/// A cut may slide past gradients that come to less than a piece over this, such as biases.
constexpr int64_t kSlideDivisor = 8;

bool only_gives_outputs(const ir::Graph& graph) {
  const auto is_opaque = [](const ir::Node& node) {
    return (node.op == Op::Group && ir::has_effect(node)) ||
           (node.op == Op::Call &&
            (node.call().effect == ir::Effect::Ordered || ir::is_custom_op(node.call().name)));
  };
  return graph.writes().empty() && !ir::defines_symbols(graph) &&
         std::ranges::none_of(graph.nodes(), is_opaque);
}

class GradientSplitter final : Segmenter {
 public:
  GradientSplitter(const ir::Graph& graph, int64_t saved)
      : Segmenter(graph), saved_(saved), places_(graph.size()) {}

  Segments run() && {
    find_places();
    const std::vector<Value> cuts = choose_cuts();
    if (cuts.empty()) {
      return {};
    }
    number_turns(cuts);
    place_nodes();
    return finish();
  }

 private:
  int64_t bytes_of(Value value) const { return graph().type(value).bytes().hint(); }

  bool is_computed(Value value) const {
    const ir::Node& node = graph()[value];
    return node.op != Op::Input && node.op != Op::View && !is_source(node);
  }

  /// The copies that give outputs their layouts stand at the graph's end, and need not wait there.
  void find_places() {
    std::vector<bool> is_output(graph().size());
    std::ranges::for_each(graph().outputs(), [&](Value output) { is_output[output] = true; });
    for (Value value = 0; value < graph().size(); ++value) {
      const ir::Node& node = graph()[value];
      const bool follows = node.op == Op::View || node.op == Op::Result ||
                           (node.op == Op::Convert && is_output[value]);
      places_[value] = follows ? places_[node.operands[0]] : value;
    }
  }

  /// By place: the bytes that a cut after it would pass on.
  std::vector<int64_t> live_bytes() const {
    std::vector<Value> last_uses = places_;
    for (Value value = 0; value < graph().size(); ++value) {
      for (const Value operand : graph()[value].operands) {
        const ir::Node& node = graph()[operand];
        Value& last = last_uses[node.op == Op::View ? node.operands[0] : operand];
        last = std::max(last, places_[value]);
      }
    }
    std::vector<int64_t> live(graph().size());
    for (Value value = 0; value < graph().size(); ++value) {
      if (is_computed(value) && ir::has_value(graph()[value].op)) {
        live[places_[value]] += bytes_of(value);
        live[last_uses[value]] -= bytes_of(value);
      }
    }
    std::partial_sum(live.begin(), live.end(), live.begin());
    return live;
  }

  /// The last test that has to wait for a gradient. The others can move to the front.
  Value last_fixed_test() const {
    std::vector<bool> waits(graph().size());
    std::ranges::for_each(graph().inputs().subspan(saved_), [&](Value x) { waits[x] = true; });
    Value last = 0;
    for (Value value = 0; value < graph().size(); ++value) {
      const ir::Node& node = graph()[value];
      waits[value] =
          waits[value] || std::ranges::any_of(node.operands, [&](Value x) { return waits[x]; });
      last = waits[value] && tests_values(node) ? value : last;
    }
    return last;
  }

  /// The last place of each piece but the final one.
  std::vector<Value> choose_cuts() const {
    // By place: the bytes of the outputs that are complete after it.
    std::vector<int64_t> done(graph().size());
    for (const Value output : graph().outputs()) {
      done[places_[output]] += bytes_of(output);
    }
    std::partial_sum(done.begin(), done.end(), done.begin());
    const auto place_of = [&](int64_t bytes) {
      return static_cast<Value>(std::ranges::lower_bound(done, bytes) - done.begin());
    };
    const int64_t piece = std::max(kLeastPieceBytes, done.back() / kMostPieces);
    const std::vector<int64_t> live = live_bytes();
    std::vector<Value> cuts;
    for (Value first = std::max(place_of(piece), last_fixed_test());
         first < graph().size() && done[first] < done.back();
         first = place_of(done[cuts.back()] + piece)) {
      const Value end = place_of(std::min(done[first] + (piece / kSlideDivisor), done.back()));
      Value& cut = cuts.emplace_back(first);
      for (Value place = first; place < end; ++place) {
        cut = live[place] <= live[cut] ? place : cut;
      }
    }
    return cuts;
  }

  void number_turns(std::span<const Value> cuts) {
    std::vector<bool> is_tested(graph().size());
    for (Value value = graph().size(); value-- > 0;) {
      if (is_tested[value] || tests_values(graph()[value])) {
        is_tested[value] = true;
        std::ranges::for_each(graph()[value].operands, [&](Value x) { is_tested[x] = true; });
      }
    }
    for (Value value = 0; value < graph().size(); ++value) {
      if (places_[value] != value) {
        turn_of(value) = turn_of(graph()[value].operands[0]);
      } else if (!is_tested[value]) {
        turn_of(value) = static_cast<int>(std::ranges::lower_bound(cuts, value) - cuts.begin());
      }
    }
  }

  void place_nodes() {
    std::vector<std::vector<int>> slots(graph().size());
    for (auto slot = static_cast<int>(graph().inputs().size());
         const Value output : graph().outputs()) {
      slots[output].push_back(slot++);
    }
    for (Value value = 0; value < graph().size(); ++value) {
      if (is_computed(value)) {
        copy(value, turn_of(value));
      }
      for (const int slot : slots[value]) {
        deliver(value, turn_of(value), slot);
      }
    }
  }

  /// Bits are an eighth of what they unpack to.
  bool is_recomputed(Value value, int /*turn*/) const override {
    return is_source(graph()[value]) || graph()[value].op == Op::Unpack;
  }

  int64_t saved_;
  /// By value: the position in the graph at which it is there to be had.
  std::vector<Value> places_;
};

}  // namespace

Segments split_at_gradients(const ir::Graph& graph, int64_t saved) {
  return !graph.outputs().empty() && only_gives_outputs(graph)
             ? GradientSplitter(graph, saved).run()
             : Segments();
}

}  // namespace stoker::passes
