#include "passes/partition/min_cut.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "support/check.h"

namespace stoker::passes {

FlowNetwork::FlowNetwork(Vertex vertices) : first_edge_(vertices, kNone), distance_(vertices) {}

void FlowNetwork::connect(Vertex from, Vertex to, double capacity) {
  edges_.push_back({to, std::exchange(first_edge_[from], edges_.size()), capacity});
  edges_.push_back({from, std::exchange(first_edge_[to], edges_.size()), 0});
}

void FlowNetwork::measure_distances(Vertex source) {
  std::ranges::fill(distance_, kNone);
  distance_[source] = 0;
  std::vector<Vertex> queue{source};
  for (size_t i = 0; i < queue.size(); ++i) {
    for (uint32_t e = first_edge_[queue[i]]; e != kNone; e = edges_[e].next) {
      if (edges_[e].residual > 0 && distance_[edges_[e].to] == kNone) {
        distance_[edges_[e].to] = distance_[queue[i]] + 1;
        queue.push_back(edges_[e].to);
      }
    }
  }
}

// The search keeps its own stack, since a path may be as long as the graph.
void FlowNetwork::saturate_shortest_paths(Vertex source, Vertex sink) {
  std::vector<uint32_t> untried = first_edge_;
  std::vector<uint32_t> path;
  while (untried[source] != kNone) {
    const Vertex here = path.empty() ? source : edges_[path.back()].to;
    uint32_t& e = untried[here];
    if (here == sink) {
      const auto narrowest =
          std::ranges::min_element(path, {}, [&](uint32_t i) { return edges_[i].residual; });
      const double flow = edges_[*narrowest].residual;
      STOKER_ASSERT(std::isfinite(flow), "every cut is unbounded");
      for (const uint32_t step : path) {
        edges_[step].residual -= flow;
        edges_[step ^ 1].residual += flow;
      }
      path.erase(narrowest, path.end());
    } else if (e == kNone) {
      distance_[here] = kNone;
      path.pop_back();
    } else if (edges_[e].residual > 0 && distance_[edges_[e].to] == distance_[here] + 1) {
      path.push_back(e);
    } else {
      e = edges_[e].next;
    }
  }
}

std::vector<bool> FlowNetwork::cut(Vertex source, Vertex sink) && {
  for (measure_distances(source); distance_[sink] != kNone; measure_distances(source)) {
    saturate_shortest_paths(source, sink);
  }
  std::vector<bool> reached(distance_.size());
  for (size_t vertex = 0; vertex < reached.size(); ++vertex) {
    reached[vertex] = distance_[vertex] != kNone;
  }
  return reached;
}

}  // namespace stoker::passes
