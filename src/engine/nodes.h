#pragma once

// Questions about one of autograd's nodes. These use their protected members, and the names of
// their classes.

#include <torch/csrc/autograd/function.h>

#include <mutex>
#include <typeinfo>

namespace stoker::engine {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;
using torch::autograd::variable_list;

/// Null unless the node's type is exactly `Kind`. Compares `type_info` addresses, since `==` falls
/// back to comparing names.
template <class Kind>
Kind* exactly(Node& node) {
  return &typeid(node) == &typeid(Kind) ? static_cast<Kind*>(&node) : nullptr;
}

/// The node that does the work: for an op that changed a view in place, that op's own.
Node& innermost(Node& node);
/// Whether it is one of PyTorch's derivative formulas. Its outputs then depend on its inputs and on
/// what `compiled_args` collects, alone.
bool is_built_in(Node& node);

std::mutex& mutex_of(Node& node);
/// Null unless the node was made in anomaly mode.
torch::autograd::AnomalyMetadata* stack_of(Node& node);

}  // namespace stoker::engine
