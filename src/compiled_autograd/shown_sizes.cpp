// Changes the private members and input metadata of PyTorch's nodes.

#include "compiled_autograd/shown_sizes.h"

#include <algorithm>
#include <ranges>

#include "capture/host_work.h"
#include "capture/sizes.h"
#include "compiled_autograd/saved_sizes.h"

namespace stoker::compiled_autograd {
namespace {

c10::SymDimVector& shape_wanted_by(const engine::Edge& edge) {
  return edge.function->mutable_input_metadata(edge.input_nr).mutable_shape_as_dim_vector();
}

}  // namespace

void ShownSizes::withdraw() {
  for (const size_t source : pattern_.sources) {
    symbols_.pin(pattern_[source]);
  }
  restore();
}

void ShownSizes::restore() {
  const capture::PlainSizes plain;
  for (engine::Node* node : std::exchange(nodes_, {})) {
    visit_sizes(*node, [](c10::SymInt& size) { size = size.guard_int(__FILE__, __LINE__); });
  }
  // Where several nodes share an edge, the first saw it as it was.
  while (!shapes_.empty()) {
    shape_wanted_by(shapes_.back().first) = std::move(shapes_.back().second);
    shapes_.pop_back();
  }
}

void ShownSizes::show_arguments(const Details& details,
                                std::span<const at::Tensor> arguments) const {
  auto argument = arguments.begin();
  for (const Details::Entry& entry : details.entries()) {
    if (entry.is_argument()) {
      const size_t rank = entry.count / 2;
      if (rank > 0) {
        symbols_.show(*argument, pattern_.slice(entry.first + 1, rank),
                      pattern_.slice(entry.first + 1 + rank, rank));
      }
      capture::add_argument(*argument++);
    }
  }
}

void ShownSizes::show_nodes(const Details& details,
                            std::span<const engine::GraphWalk::Visit* const> visits,
                            torch::dynamo::autograd::TensorArgs& saved) {
  visit_saved_data(saved, [&](const at::Tensor& unpacked, const at::Tensor& data) {
    symbols_.show_as(data, unpacked);
  });
  engine::edge_list::const_iterator edge;
  for (const Details::Entry& entry : details.entries()) {
    if (entry.field == Details::Field::Node) {
      edge = visits[entry.node]->node->next_edges().begin();
    } else if (entry.field == Details::Field::Outgoing) {
      edge = std::ranges::find_if(edge, std::unreachable_sentinel, &engine::Edge::is_valid);
      show_shape(*edge++, entry);
    } else if (entry.field == Details::Field::Integers) {
      show_members(*visits[entry.node]->node, entry);
    }
  }
}

void ShownSizes::show_shape(const engine::Edge& edge, const Details::Entry& outgoing) {
  const ir::Sizes sizes = pattern_.slice(outgoing.first + 1, outgoing.count - 1);
  if (!sizes.is_constant()) {
    c10::SymDimVector shown;
    for (const ir::Size size : sizes) {
      shown.push_back(symbols_.to_sym_int(size));
    }
    shapes_.emplace_back(edge, std::exchange(shape_wanted_by(edge), std::move(shown)));
  }
}

void ShownSizes::show_members(engine::Node& node, const Details::Entry& integers) {
  const ir::Sizes sizes = pattern_.slice(integers.first, integers.count);
  if (sizes.is_constant()) {
    return;
  }
  std::vector<int64_t> found;
  visit_sizes(node,
              [&](c10::SymInt& size) { found.push_back(size.guard_int(__FILE__, __LINE__)); });
  // Another torch may keep its sizes in members of other kinds.
  if (!std::ranges::equal(found,
                          std::span(pattern_.integers).subspan(integers.first, integers.count))) {
    std::ranges::for_each(sizes, [&](ir::Size size) { symbols_.pin(size); });
    return;
  }
  nodes_.push_back(&node);
  const auto* next = sizes.begin();
  visit_sizes(node, [&](c10::SymInt& size) {
    if (const ir::Size shown = *next++; !shown.is_constant()) {
      size = symbols_.to_sym_int(shown);
    }
  });
}

}  // namespace stoker::compiled_autograd
