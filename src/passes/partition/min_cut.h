#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace stoker::passes {

/// A directed graph with capacities, cut by Dinic's algorithm.
class FlowNetwork {
 public:
  using Vertex = uint32_t;
  /// The capacity of an edge that must not be cut. Some cut must do without such edges.
  static constexpr double kUnbounded = std::numeric_limits<double>::infinity();

  explicit FlowNetwork(Vertex vertices);

  void connect(Vertex from, Vertex to, double capacity);

  /// Says for each vertex whether it is on the side of `source`, which is the smallest side that
  /// any minimum cut has.
  std::vector<bool> cut(Vertex source, Vertex sink) &&;

 private:
  static constexpr uint32_t kNone = ~uint32_t{0};

  /// Edges come in pairs, so the reverse of edge i is i ^ 1.
  struct Edge {
    Vertex to;
    uint32_t next;
    double residual;
  };

  void measure_distances(Vertex source);
  void saturate_shortest_paths(Vertex source, Vertex sink);

  std::vector<Edge> edges_;
  std::vector<uint32_t> first_edge_;
  std::vector<uint32_t> distance_;
};

}  // namespace stoker::passes
