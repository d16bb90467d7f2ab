#include "driver/variants/compiler.h"

#include <algorithm>
#include <atomic>

#include "capture/interception.h"
#include "capture/roots.h"
#include "driver/variants/audit.h"
#include "driver/variants/cached_passes.h"
#include "driver/variants/spot_check.h"
#include "ir/traits.h"
#include "passes/partition/merge.h"
#include "passes/split_at_gradients.h"
#include "support/check.h"
#include "support/environment.h"

namespace stoker::driver {
namespace {

using Saved = passes::Partition::Saved;

/// Three results make seven kinds of backward pass.
constexpr size_t kMostBackwards = 8;

/// A custom op counts as reversible, since a later attempt reuses its logged results. See
/// Note [Custom ops].
bool is_irreversible(const ir::Node& node) {
  return node.op == ir::Op::Call && node.call().effect == ir::Effect::Ordered &&
         !ir::is_custom_op(node.call().name);
}

bool may_fail(const ir::Node& node) { return ir::has_effect(node) && !is_irreversible(node); }

/// A failed check sends the whole call to eager, which would repeat what had been done by then.
void reject_checks_after_effects(const ir::Graph& graph) {
  const auto effect = std::ranges::find_if(graph.nodes(), is_irreversible);
  const auto check = std::find_if(effect, graph.nodes().end(), may_fail);
  if (check == graph.nodes().end()) {
    return;
  }
  const ir::Origin origin = check->origin ? *check->origin : ir::Origin{};
  throw capture::Inexpressible{
      {.where = {origin.file, origin.line},
       .cause = concat(origin.op, " depends on the values in a tensor, but comes after ",
                       effect->call().name, ", which cannot be undone"),
       .remedy = "Move it ahead of that call, or out of the function."}};
}

uint64_t next_variant_id() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

std::shared_ptr<Variant> make_variant(const Capture& capture,
                                      std::shared_ptr<const CompiledGraph> compiled,
                                      const ir::Guards& guards) {
  // NOLINTNEXTLINE(modernize-make-shared): it cannot take designated initialisers.
  return std::shared_ptr<Variant>(
      new Variant{.id = next_variant_id(),
                  .key = capture.key,
                  .summary = capture.summary,
                  .guard = capture.guard,
                  .modes = capture.trace.modes,
                  .ran_backward = capture.trace.ran_backward,
                  .program = {capture.trace, capture.wiring, std::move(compiled), guards},
                  .boundary = capture.boundary,
                  .captured = capture.graph,
                  .outline = capture.outline,
                  .next_spot_check = first_spot_check(*capture.outline)});
}

/// The backward is handed all of the forward's roots in case it sets their gradients. Mostly it
/// does not, and what it reads of them is saved, so they may change freely in between.
void unguard_forward_roots(capture::Trace& trace, const capture::Wiring& wiring, int gradients) {
  for (capture::Root& root : trace.roots) {
    if (root.source == capture::Root::Source::Argument && root.index >= gradients) {
      const bool accumulates = root.facts.requires_grad && !root.facts.has_grad_fn;
      root.guarded = root.version_bumps != 0 || (trace.guards_grads && accumulates);
    } else if (root.has_owner()) {
      root.guarded = root.guarded && trace.roots[root.index].guarded;
    }
  }
  for (const capture::Wiring::Memory& memory : wiring.memory) {
    for (const auto& [root, distance] : memory.roots) {
      capture::guard_root(trace.roots, root);
    }
  }
  for (const capture::Result& result : trace.results) {
    if (result.is_root) {
      capture::guard_root(trace.roots, *result.is_root);
    }
  }
}

/// The positions of `values` in `all`, which gains those that it lacks.
std::vector<int> positions_in(std::vector<Saved>& all, std::span<const Saved> values) {
  std::vector<int> positions;
  for (const Saved& value : values) {
    const auto found = std::ranges::find_if(all, [&](const Saved& other) {
      return other.from == value.from && other.index == value.index;
    });
    positions.push_back(static_cast<int>(found - all.begin()));
    if (found == all.end()) {
      all.push_back(value);
    }
  }
  return positions;
}

/// A buffer that the forward updates is left out: the next call updates it again, which is no error
/// for a custom backward that did not save it.
std::vector<int> kept_roots(const Capture& forward, const passes::Joint& joint) {
  const auto is_overwritten = [&](int root) {
    return std::ranges::count(forward.trace.overwrites, root, &capture::Overwrite::root) > 0;
  };
  std::vector<int> kept;
  for (size_t i = 0; i < forward.wiring.memory.size(); ++i) {
    const capture::Wiring::Memory& memory = forward.wiring.memory[i];
    for (const auto& [root, distance] : memory.roots) {
      if (joint.input_is_kept[i] && (!memory.written || is_overwritten(root))) {
        kept.push_back(root);
      }
    }
  }
  return kept;
}

std::vector<int> kept_outputs(const passes::Joint& joint) {
  std::vector<int> kept;
  for (int i = 0; i < joint.forward_outputs; ++i) {
    if (joint.output_is_kept[i]) {
      kept.push_back(i);
    }
  }
  return kept;
}

/// The predecessor's forward, extended to serve the partition's backward as well.
std::optional<passes::MergedForward> merge_into(const Predecessor& predecessor,
                                                const Capture& forward,
                                                const passes::Partition& partition) {
  const Variant* earlier = predecessor.variant.get();
  if (earlier == nullptr || earlier->backwards.empty() ||
      earlier->backwards.size() >= kMostBackwards) {
    return std::nullopt;
  }
  const Signature& signature = earlier->program.signature();
  ir::ShapeEnv& env = *ir::SizeScope::env();
  for (const ir::Guards* guards : {&signature.guards(), &signature.checks()}) {
    if (!signature.symbols().is_like(forward.trace.symbols) ||
        ir::first_failing(*guards, env.hints()) != nullptr) {
      return std::nullopt;
    }
    std::ranges::for_each(*guards, [&](const ir::Guard& guard) { env.assume(guard); });
  }
  return passes::merge_forwards(*earlier->program.compiled().graph, partition,
                                forward.wiring.outputs);
}

Backward with_roots(Backward backward, std::span<const std::optional<int>> renumbered) {
  for (std::optional<int>& root : backward.roots) {
    root = root ? renumbered[*root] : std::nullopt;
  }
  std::erase_if(backward.kept_roots, [&](int root) { return !renumbered[root]; });
  for (int& root : backward.kept_roots) {
    root = renumbered[root].value();
  }
  return backward;
}

}  // namespace

JointCapture::JointCapture(const Capture& forward, capture::Trace backward)
    : trace(std::move(backward)) {
  const ir::SizeScope sizes(trace.symbols.env);
  capture::Functionalizer functionalizer;
  functionalizer.add(forward.trace);
  joint.forward_inputs = std::ssize(forward.graph->inputs());
  joint.forward_outputs = std::ssize(forward.graph->outputs());
  joint.first_backward_node = functionalizer.size();
  wiring = functionalizer.add(trace);
  joint.input_is_kept = functionalizer.inputs_read_later();
  joint.output_is_kept = functionalizer.outputs_read_later();
  joint.graph = std::move(functionalizer).finish();
  key = key_of(ir::digest(joint.graph), trace, wiring);
  unguard_forward_roots(trace, wiring, static_cast<int>(forward.boundary.value().results.size()));
}

VariantCompiler::VariantCompiler(const Settings& settings, Counters& counters)
    : settings_(settings),
      audits_(env_flag("STOKER_CHECK")),
      counters_(counters),
      backend_(make_backend(settings.backend)) {}

std::shared_ptr<const CompiledGraph> VariantCompiler::compile_once(
    const ir::Graph& source, const ir::Subgraph& oracle, c10::function_ref<ir::Graph()> make,
    CompiledGraph::Splitter split) {
  const c10::impl::ExcludeDispatchKeyGuard no_interception(capture::kInterceptionKey);
  const std::scoped_lock lock(mutex_);
  std::erase_if(compiled_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<const CompiledGraph>& known =
      compiled_[{ir::digest(source), static_cast<bool>(split)}];
  ir::ShapeEnv& env = *ir::SizeScope::env();
  std::shared_ptr<const CompiledGraph> compiled = known.lock();
  if (!compiled || ir::first_failing(compiled->guards, env.hints()) != nullptr) {
    // Other variants may share it, so it gets no guards but its own.
    ir::ShapeEnv own(env.hints());
    const ir::SizeScope sizes(own);
    ir::Graph graph = make();
    reject_checks_after_effects(graph);
    auto made = std::make_shared<CompiledGraph>(backend_, std::move(graph), counters_, split);
    if (audits_) {
      audit(*made, oracle ? oracle : made->graph);
    }
    known = compiled = std::move(made);
  }
  std::ranges::for_each(compiled->guards, [&](const ir::Guard& guard) { env.assume(guard); });
  return compiled;
}

VariantRef VariantCompiler::compile(const Capture& capture) {
  ir::ShapeEnv env = capture.trace.symbols.env;
  const ir::SizeScope sizes(env);
  auto compiled = compile_once(*capture.graph, capture.graph,
                               [&] { return cached_optimize_step(*capture.graph, settings_); });
  return make_variant(capture, std::move(compiled), env.guards());
}

VariantRef VariantCompiler::compile(const Capture& forward, const JointCapture& backward,
                                    WatchedBackward watched, const Predecessor& predecessor) {
  ir::ShapeEnv env = backward.trace.symbols.env;
  const ir::SizeScope sizes(env);
  const passes::Partition partition = cached_partition(backward.joint, settings_);
  const std::optional<passes::MergedForward> merged = merge_into(predecessor, forward, partition);
  const ir::Graph& graph = merged ? merged->graph : partition.forward;
  auto compiled_forward = compile_once(graph, forward.graph, [&] { return graph; });
  // See Note [Handing over gradients].
  const auto split = [&](const ir::Graph& whole) {
    return passes::split_at_gradients(whole, std::ssize(partition.saved));
  };
  const bool is_split =
      !forward.boundary.value().reduced.empty() && backward.trace.assignments.empty();
  auto compiled_backward = compile_once(
      partition.backward, nullptr, [&] { return partition.backward; },
      is_split ? CompiledGraph::Splitter(split) : nullptr);
  // A forward is not worth replaying at sizes that its backward cannot take.
  ir::Guards forward_guards = env.guards();
  std::erase_if(forward_guards, [&](const ir::Guard& guard) {
    return std::cmp_greater_equal(ir::symbols_in(guard.size).back(), forward.trace.symbols.size());
  });
  const auto variant = make_variant(forward, std::move(compiled_forward), forward_guards);
  variant->joint = std::make_shared<const ir::Graph>(backward.joint.graph);
  if (merged) {
    variant->saved = predecessor.variant->saved;
  }
  Backward& latest = variant->backwards.emplace_back(Backward{
      .program = {backward.trace, backward.wiring, std::move(compiled_backward), env.guards()},
      .modes = backward.trace.modes,
      .watched = std::move(watched),
      .outline = std::make_shared<const Outline>(backward.trace),
      .saved = positions_in(variant->saved, merged ? merged->saved : partition.saved),
      .kept_roots = kept_roots(forward, backward.joint),
      .kept_outputs = kept_outputs(backward.joint)});
  for (int root = 0; root < std::ssize(forward.trace.roots); ++root) {
    latest.roots.emplace_back(root);
  }
  if (merged) {
    for (const Backward& earlier : predecessor.variant->backwards) {
      variant->backwards.push_back(with_roots(earlier, predecessor.roots));
    }
  }
  return variant;
}

}  // namespace stoker::driver
