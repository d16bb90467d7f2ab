#pragma once

// What a run of a program has shown to its user, as numbers that can be compared with another's.

#include <torch/torch.h>

#include <string>
#include <vector>

namespace stoker::fuzz {

struct Observation {
  int call;
  /// Must match exactly, so it also holds layouts and messages.
  std::string what;
  std::vector<double> values;
};

class Observations {
 public:
  void start_call(int call) { call_ = call; }

  void add_numbers(std::string what, std::vector<double> values = {});
  void add_tensor(const std::string& what, const torch::Tensor& tensor);
  void add_generator(const std::string& what, const at::Generator& generator);
  void add_optimizer_state(const std::string& owner,
                           const torch::optim::OptimizerParamState* state);

  const std::vector<Observation>& all() const { return all_; }

 private:
  int call_ = 0;
  std::vector<Observation> all_;
};

}  // namespace stoker::fuzz
