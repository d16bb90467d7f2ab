#pragma once

#include <torch/csrc/dynamo/compiled_autograd.h>

#include <span>
#include <vector>

#include "compiled_autograd/key.h"
#include "driver/host/host_symbols.h"
#include "engine/graph_walk.h"

namespace stoker::compiled_autograd {

/// While one lives, the nodes of a run that is being recorded have symbols for the sizes that vary,
/// and so have their tensors. See Note [Sizes that the host computed].
class ShownSizes {
 public:
  /// `pattern` is for the words of the run's details.
  ShownSizes(const driver::SizePattern& pattern, const driver::HostSymbols& symbols)
      : pattern_(pattern), symbols_(symbols) {}
  ShownSizes(const ShownSizes&) = delete;
  ShownSizes& operator=(const ShownSizes&) = delete;
  ~ShownSizes() { restore(); }

  /// These become the recording's next arguments.
  void show_arguments(const Details& details, std::span<const at::Tensor> arguments) const;
  void show_nodes(const Details& details, std::span<const engine::GraphWalk::Visit* const> visits,
                  torch::dynamo::autograd::TensorArgs& saved);
  /// Pins all symbols, and gives the nodes plain sizes again.
  void withdraw();

 private:
  void restore();
  void show_members(engine::Node& node, const Details::Entry& integers);
  void show_shape(const engine::Edge& edge, const Details::Entry& outgoing);

  const driver::SizePattern& pattern_;
  const driver::HostSymbols& symbols_;
  std::vector<engine::Node*> nodes_;
  std::vector<std::pair<engine::Edge, c10::SymDimVector>> shapes_;
};

}  // namespace stoker::compiled_autograd
