#include "driver/variants/capture.h"

#include <algorithm>

#include "capture/roots.h"
#include "ir/traits.h"
#include "support/check.h"

namespace stoker::driver {
namespace {

using capture::Root;
using capture::Trace;

/// Unlike a root's position, this is the same in every recording.
uint64_t identity(const Trace& trace, int index) {
  const Root& root = trace.roots[index];
  switch (root.source) {
    case Root::Source::Argument:
      return root.index;
    case Root::Source::State:
      return reinterpret_cast<uintptr_t>(root.tensor._unsafe_get_target());
    case Root::Source::Part:
      return hash_of(identity(trace, root.index), root.part);
    case Root::Source::Grad:
      break;
  }
  return ~identity(trace, root.index);
}

std::set<uint64_t> updated_state(const Trace& trace, const capture::Wiring& wiring) {
  std::set<uint64_t> updated;
  const auto add = [&](int index, bool is_its_grad) {
    if (capture::origin_of(trace.roots, index).source == Root::Source::State) {
      updated.insert(is_its_grad ? ~identity(trace, index) : identity(trace, index));
    }
  };
  for (const capture::Wiring::Memory& memory : wiring.memory) {
    if (memory.written) {
      add(memory.roots.front().first, false);
    }
  }
  for (const capture::Assignment& assignment : trace.assignments) {
    if (assignment.result && assignment.field != capture::Assignment::Field::ResultGrad) {
      add(assignment.target, assignment.field == capture::Assignment::Field::RootGrad);
    }
  }
  return updated;
}

capture::Location location_of(const ir::Node& node) {
  return node.origin ? capture::Location{node.origin->file, node.origin->line, node.origin->call}
                     : capture::Location{};
}

std::string op_of(const ir::Node& node) {
  return node.origin && !node.origin->op.empty() ? node.origin->op : "a tensor literal";
}

}  // namespace

Digest key_of(Digest graph, const Trace& trace, const capture::Wiring& wiring) {
  Hasher hasher;
  hasher.add(graph);
  for (const capture::Wiring::Memory& memory : wiring.memory) {
    hasher.add(identity(trace, memory.roots.front().first));
  }
  for (const at::Generator& generator : wiring.generators) {
    hasher.add(generator.unsafeGetGeneratorImpl());
  }
  for (size_t i = 0; i < trace.results.size(); ++i) {
    const capture::Result& result = trace.results[i];
    const capture::Wiring::Source& source = wiring.sources[i];
    hasher.add(result.is_root ? identity(trace, *result.is_root) + 1 : 0, result.is_result,
               result.region.type, result.history, source.output, source.memory,
               source.byte_offset);
    if (const std::optional<runtime::SparseForm>& form = result.sparse) {
      hasher.add(form->layout, form->is_coalesced, result.parts);
    }
  }
  // Clearing a gradient leaves no mark on a call that had none, so it is left out.
  for (const capture::Assignment& assignment : trace.assignments) {
    if (assignment.result && assignment.field != capture::Assignment::Field::ResultGrad) {
      hasher.add(assignment.field, identity(trace, assignment.target));
    }
  }
  return hasher.finish();
}

Capture::Capture(Trace recorded, std::shared_ptr<HostGuard> host_guard, uint64_t result_shape)
    : trace(std::move(recorded)), guard(std::move(host_guard)) {
  const ir::SizeScope sizes(trace.symbols.env);
  capture::Functionalizer functionalizer;
  wiring = functionalizer.add(trace);
  graph = std::make_shared<const ir::Graph>(std::move(functionalizer).finish());
  key = key_of(ir::digest(*graph), trace, wiring);
  key.high ^= result_shape;

  // Sizes that took another branch are as good as other arguments.
  Hasher hasher;
  hasher.add(trace.symbols.replacements, trace.symbols.env.guards());
  for (const Root& root : trace.roots) {
    if (root.source == Root::Source::Argument) {
      hasher.add(root.region.type, root.facts.requires_grad);
    }
  }
  summary = {key, hasher.finish().low, trace.modes,
             std::make_shared<const std::set<uint64_t>>(updated_state(trace, wiring))};
}

capture::Refusal disagreement(const ir::Graph& earlier, const ir::Graph& later) {
  const auto [before, after] =
      std::ranges::mismatch(earlier.nodes(), later.nodes(), ir::equivalent);
  if (after == later.nodes().end() && before == earlier.nodes().end()) {
    return {.cause = "it captures other tensors, or returns other Python values, on each call",
            .remedy = "Pass tensors that change as arguments, and return tensors."};
  }
  // Inputs and views have no line of their own: blame the first op that differs.
  const auto is_op = [](const ir::Node& node) {
    return node.origin != nullptr && node.op != ir::Op::View;
  };
  const auto ops = [&](const ir::Graph& graph) {
    std::vector<const ir::Node*> nodes;
    for (const ir::Node& node : graph.nodes()) {
      if (is_op(node)) {
        nodes.push_back(&node);
      }
    }
    return nodes;
  };
  const auto old_ops = ops(earlier);
  const auto new_ops = ops(later);
  const auto [old_op, new_op] =
      std::ranges::mismatch(old_ops, new_ops, [](const ir::Node* a, const ir::Node* b) {
        return a->op == b->op &&
               (a->op == ir::Op::Call ? a->call() == b->call() : a->attribute == b->attribute);
      });
  if (old_op == old_ops.end() || new_op == new_ops.end() || op_of(**old_op) != op_of(**new_op) ||
      (*old_op)->op != (*new_op)->op) {
    const ir::Node& node = new_op != new_ops.end()        ? **new_op
                           : after != later.nodes().end() ? *after
                                                          : *before;
    // Whoever chose to run that op is to blame, and not the call that ran it.
    capture::Location where = location_of(node);
    where.call = -1;
    return {.where = std::move(where),
            .cause = "it runs other ops, or takes other slices, on each call",
            .remedy = "Move the code that varies out of the function."};
  }
  const ir::Node& node = **new_op;
  const auto is_read = [](const ir::Return& r) { return r.kind == ir::Return::Kind::Expected; };
  if (ir::has_trait(op_of(node), ir::Trait::ComparesContents) ||
      (node.op == ir::Op::Call && std::ranges::any_of(node.call().returns, is_read))) {
    return {.where = location_of(node),
            .cause = "it reads a value from a tensor that is different on each call",
            .remedy = "Keep the value in a tensor, return it, or hand it to stoker.defer."};
  }
  if (node.op == ir::Op::Call && node.call().results != (*old_op)->call().results) {
    return {.where = location_of(node),
            .cause = concat("the result of ", op_of(node), " has another shape on each call"),
            .remedy = "Mask or pad to a fixed shape, for instance with torch.where."};
  }
  return {.where = location_of(node),
          .cause = concat("it gives ", op_of(node), " a different number on each call"),
          .remedy = "Pass that number as a 0-dim tensor."};
}

}  // namespace stoker::driver
