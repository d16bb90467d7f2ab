#pragma once

// Runs the steps of a path through ATen, whether or not a recorder is watching.

#include <exception>
#include <span>
#include <vector>

#include "deferral/op_tree.h"
#include "driver/host/host_symbols.h"

namespace stoker::deferral {

/// An input slot, with the layout in which it is first used.
struct Input {
  int slot;
  ir::Type type;
};

std::vector<Input> inputs_of(std::span<const Step* const> path);

/// A 0-dim float64 or int64 tensor, whose making no recording sees.
at::Tensor tensor_of(Number number);
/// On plain numbers, or on the tensors that a recording has put in their place.
void call_routine(const Operation& operation, Stack& stack);

/// Replaces the step's arguments that are symbolic sizes.
void put_integers(Stack& stack, const Step& step,
                  c10::function_ref<c10::SymInt(ir::Size)> integer_for);

class Runner {
 public:
  /// The numbers that a recording should take as run-time scalars, where it can.
  struct Scalars {
    std::span<const int> offered;
    /// Gives a tensor that the recorder knows. It is asked for all that routines are fed, too.
    std::function<at::Tensor(int number)> take;
  };

  Runner(const Step& end, std::span<const Number> numbers, ir::SymbolValues symbols);

  ir::SymbolValues symbols() const { return symbols_; }
  /// Has the ops see symbols, which must last, in place of their values. The inputs become the
  /// recording's next arguments.
  void record_with(const driver::HostSymbols& recorded);
  std::span<const Step* const> path() const { return path_; }
  /// Where the inputs are put, and the results are found.
  at::Tensor& operator[](int slot) { return slots_[slot]; }
  std::vector<at::Tensor> tensors_in(std::span<const int> slots) const;

  /// Leaves a tensor in each of the slots `kept`. If an op fails, it writes no input after that,
  /// leaves out the results that depend on the op, and throws its error.
  void run(std::span<const int> kept, const Scalars& scalars = {});
  /// For one step of the path, whose operands are there.
  void run(const Step& step, const Scalars& scalars);
  /// The depth of the step that failed, if one did.
  std::optional<int> failed_at() const { return failed_at_; }

 private:
  at::Tensor operand_for(const Step::Operand& operand) const;
  void show_view(const at::Tensor& view, const Step::Operand& operand) const;
  void take_results(const Step& step, const Stack& results);
  void salvage(const Step& step, int first_new_slot);

  std::vector<const Step*> path_;
  std::span<const Number> numbers_;
  ir::SymbolValues symbols_;
  const driver::HostSymbols* recorded_ = nullptr;
  std::vector<at::Tensor> slots_;
  /// By slot, in a recording.
  std::vector<ir::Type> types_;
  std::vector<bool> is_made_;
  std::optional<int> failed_at_;
};

}  // namespace stoker::deferral
