#pragma once

// All that differs between versions of torch's private C++ interface. No other file tests torch's
// version.

#include <c10/core/StorageImpl.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/version.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#if TORCH_VERSION_MAJOR != 2 || TORCH_VERSION_MINOR < 11 || TORCH_VERSION_MINOR > 16
#error "stoker supports torch 2.11 to 2.16"
#endif

namespace stoker {

/// Whether the default CUDA generator refuses all other draws while a graph is being captured.
constexpr bool kCaptureClaimsDefaultGenerator = TORCH_VERSION_MINOR < 13;
/// Whether a graph must be told beforehand of the generators that it draws from.
constexpr bool kCaptureRegistersGenerators = TORCH_VERSION_MINOR < 14;

// Pointers to autograd's nodes. `make_node` makes one, and `address_of` gives the address behind a
// weak one, which may be null or dangle once the node has gone.

#if TORCH_VERSION_MINOR >= 13

template <class Kind = torch::autograd::Node>
using NodePtr = c10::intrusive_ptr<Kind>;
using WeakNodePtr = c10::weak_intrusive_ptr<torch::autograd::Node>;
/// The base of a node that overrides `release_resources`.
using ReleasableNode = torch::autograd::Node;

template <class Kind, class... Arguments>
NodePtr<Kind> make_node(Arguments&&... arguments) {
  return c10::make_intrusive<Kind>(std::forward<Arguments>(arguments)...);
}

template <class Kind>
NodePtr<Kind> static_node_cast(NodePtr<> node) {
  return c10::static_intrusive_pointer_cast<Kind>(std::move(node));
}

inline torch::autograd::Node* address_of(const WeakNodePtr& node) {
  return node._unsafe_get_target();
}

/// The node of a Python `autograd.Function`, from its `THPFunction`.
template <class Context>
NodePtr<> node_of_context(const Context& context) {
  return context.cdata;
}

#else

template <class Kind = torch::autograd::Node>
using NodePtr = std::shared_ptr<Kind>;
using WeakNodePtr = std::weak_ptr<torch::autograd::Node>;

struct ReleasableNode : torch::autograd::Node {
  using Node::Node;
  /// Called when the last strong reference goes.
  virtual void release_resources() {}
};

/// Frees a chain of nodes of any length without recursion.
void delete_node(torch::autograd::Node* node);

template <class Kind, class... Arguments>
NodePtr<Kind> make_node(Arguments&&... arguments) {
  return {new Kind(std::forward<Arguments>(arguments)...), delete_node};
}

template <class Kind>
NodePtr<Kind> static_node_cast(NodePtr<> node) {
  return std::static_pointer_cast<Kind>(std::move(node));
}

inline torch::autograd::Node* address_of(const WeakNodePtr& node) { return node.lock().get(); }

template <class Context>
NodePtr<> node_of_context(const Context& context) {
  return context.cdata.lock();
}

#endif

/// The keys of named tensors, which autograd switches off while a node runs. No program takes such
/// a tensor, so whether they are on makes no difference to one.
#if TORCH_VERSION_MINOR >= 13
constexpr c10::DispatchKeySet kNamedTensorKeys;
#else
constexpr c10::DispatchKeySet kNamedTensorKeys(c10::DispatchKey::Named);
#endif

/// Whether this thread is inside `torch.autograd.graph.node_creation_hook`.
bool has_node_creation_hooks();

/// The arguments of `Engine::execute`.
struct BackwardRequest {
  torch::autograd::edge_list roots;
  torch::autograd::variable_list gradients;
  bool keep_graph = false;
  bool create_graph = false;
  /// False for `autograd.grad`, which returns the gradients that arrive at `outputs`.
  bool accumulate = true;
  /// Where the pass may stop. Empty means at every leaf.
  torch::autograd::edge_list outputs;
  /// Whether a second gradient for one input of a node is an error. Only torch's engine checks
  /// that.
  bool forbids_sums = false;

  torch::autograd::variable_list run_on(torch::autograd::Engine& engine) const;
};

/// An engine that takes backward passes, and leaves all else to another.
struct EngineProxy : torch::autograd::Engine {
  using Edges = torch::autograd::edge_list;
  using Tensors = torch::autograd::variable_list;

  virtual Engine& subject() = 0;
  virtual Tensors run(const BackwardRequest& request) = 0;

#if TORCH_VERSION_MINOR >= 16
  Tensors execute(const Edges& roots, const Tensors& gradients, bool keep_graph, bool create_graph,
                  bool accumulate, const Edges& outputs, bool forbids_sums) final {
    return run({roots, gradients, keep_graph, create_graph, accumulate, outputs, forbids_sums});
  }
#else
  Tensors execute(const Edges& roots, const Tensors& gradients, bool keep_graph, bool create_graph,
                  bool accumulate, const Edges& outputs) final {
    return run({roots, gradients, keep_graph, create_graph, accumulate, outputs});
  }
#endif

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata() final {
    return subject().make_anomaly_metadata();
  }

  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() final {
    return subject().get_default_saved_variable_hooks();
  }

#if TORCH_VERSION_MINOR >= 14
  std::vector<std::unique_ptr<torch::autograd::NodeCreationHook>> get_node_creation_hooks() final {
    return subject().get_node_creation_hooks();
  }
#endif
};

/// How the error of `autograd.grad` names an input that has not been used.
std::string unused_input_name(size_t index);

// A storage's *materializer* is called once, before torch next hands out a mutable pointer to it,
// and is then taken off. A storage has one at most, and copy-on-write counts as one. The caller
// must take it off before the `StorageImpl` is deleted.

using Materializer = void (*)(c10::StorageImpl*);

/// If false, none may be set.
bool materializers_work();
bool has_materializer(const c10::StorageImpl& storage);
void set_materializer(c10::StorageImpl& storage, Materializer materializer);
void clear_materializer(c10::StorageImpl& storage);

}  // namespace stoker
