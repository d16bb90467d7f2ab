#pragma once

// What a recording assumed of one torch.optim optimizer. Everything here needs the GIL.
//
// A replay checks these assumptions before the call, but the optimizer reads its groups in the
// middle of it. So a setting that the function itself has set by then is not assumed: the guards on
// the function's code already decide its value. Hyperparameters that are numbers go by way of the
// tape.

#include <pybind11/pybind11.h>

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include <array>
#include "driver/host/host.h"
#include "optim/updater.h"
#include "python/optim/optimizers.h"
#include "python/optim/stock_step.h"

namespace stoker::python {

/// What a `GradScaler` sets on a fused optimizer.
constexpr std::array kScalerAttributes = {"grad_scale", "found_inf"};

class OptimizerAssumptions {
 public:
  /// Assumes which parameters the optimizer holds. Empty unless it keeps its groups and state in
  /// plain containers, as `Optimizer` does.
  static std::optional<OptimizerAssumptions> of(pybind11::handle optimizer, std::string name);

  pybind11::handle optimizer() const { return optimizer_; }

  /// Updates `parameters`, which are those of `group` that have gradients, and whose state the
  /// stock code has made. If the rule cannot, nothing is updated and the result names the obstacle.
  std::optional<std::string> update(Reader& reader, const StockStep& step,
                                    const pybind11::dict& group, const pybind11::list& parameters);
  /// Ends the recording, and refuses it if the function changed the optimizer in a way that a
  /// replay would miss.
  void finish(Snapshot& snapshot) const;

  /// The first assumption that fails.
  std::optional<std::string> first_change() const;
  /// The first assumption about groups, options or state that fails.
  std::optional<std::string> changed_container() const;

  void list_state(std::vector<driver::NamedTensor>& state) const;
  int traverse(visitproc visit, void* argument) const;

 private:
  /// `dict[key] is value`. The position saves hashing, which for a tensor runs Python code.
  struct Entry {
    pybind11::object dict, key, value;
    Py_ssize_t position;
    std::string name;

    bool holds() const;
  };
  /// The list has exactly these items, by identity.
  struct Contents {
    pybind11::object list;
    std::vector<pybind11::object> items;
    std::string name;

    bool holds() const;
  };
  OptimizerAssumptions(pybind11::handle optimizer, std::string name);

  pybind11::object assume_entry(pybind11::handle dict, pybind11::handle key, std::string name,
                                Py_ssize_t from = 0);
  void assume_contents(pybind11::handle list, std::string name);
  std::optional<std::string> change_in_call(const Snapshot& snapshot) const;

  optim::Flags read_flags(Reader& reader, const StockStep& step, const pybind11::dict& group,
                          const std::string& name);
  std::optional<std::string> read_hypers(Reader& reader, const optim::Rule& rule,
                                         const pybind11::dict& group, size_t index,
                                         optim::GroupSettings& settings);
  std::optional<std::string> read_scaler(optim::GroupSettings& settings) const;
  std::optional<at::Tensor> read_tensor_hyper(Reader& reader, const pybind11::dict& group,
                                              optim::Hyper hyper, const std::string& name);
  void make_momentum(const pybind11::dict& group, const pybind11::list& keys,
                     std::span<optim::Parameter> parameters);
  std::optional<std::string> read_state(const Snapshot& snapshot, const optim::Rule& rule,
                                        const optim::Flags& flags, pybind11::handle key,
                                        optim::Parameter& parameter);

  pybind11::object optimizer_;
  std::string name_;
  std::vector<Entry> entries_;
  std::vector<Contents> contents_;
  /// Borrowed from the above. Holding a tensor itself would keep `swap_tensors` from taking it.
  std::vector<std::pair<std::string, pybind11::handle>> state_;
  /// Each parameter's number in `state_dict`.
  std::unordered_map<PyObject*, size_t> numbers_;
  /// Where the search of `optimizer.state` for the next parameter starts.
  Py_ssize_t state_position_ = 0;
  optim::Updater updater_;
};

}  // namespace stoker::python
