#pragma once

// Note [Recording sizes]
// Composites and derivative formulas run above the recorder. They turn sizes into arguments, as for
// `view` or the divisor of a mean, and they branch on them. Most do so with `c10::SymInt`. So a
// tensor whose sizes vary is made to report symbols there (symbolic_tensor.h), and every branch on
// one leaves a guard (sym_nodes.h). Code that reads a plain integer instead *pins* it: the
// recording then holds for that value alone. Nothing is ever inferred from the values of a few
// recordings.
//
// Kernels see plain sizes. Once one has run, a shape rule gives the sizes of its results as
// polynomials (shape_rules.h), which must come to what the kernel made. An op that has no rule pins
// its operands.
//
// Each size of an argument starts as a symbol of its own. Where an op needs two to be equal, one
// replaces the other. A size of 0 or 1 is always a constant, since broadcasting and views treat
// those differently.

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "capture/symbolic_tensor.h"
#include "capture/trace.h"

namespace stoker::capture {

/// Follows the symbolic sizes of one recording's tensors.
class SizeTracker {
 public:
  /// What torch's code is shown. It may hold on to the arrays for as long as the recording lasts.
  struct Metadata {
    WeakTensor tensor;
    Layout layout;
    /// Unset while the layout is constant, or a kernel may resize the tensor.
    std::optional<SymbolicTensor> conversion;
    std::vector<c10::SymInt> sizes;
    std::vector<c10::SymInt> strides;
    /// How many symbols had been replaced when these were last brought up to date.
    int64_t replaced = -1;
  };

  /// A backward pass goes on from the symbols and the tensors that `trace` has inherited.
  SizeTracker(Trace& trace, const std::function<Location()>& locator);
  SizeTracker(const SizeTracker&) = delete;
  SizeTracker& operator=(const SizeTracker&) = delete;
  ~SizeTracker() { stop(); }

  /// Until this is called, no size becomes a symbol.
  void generalize(Varies varies);
  bool generalizes() const { return varies_ != nullptr && !is_stopped_; }
  /// Whether it follows the backward pass of a compiled forward.
  bool is_backward() const { return is_backward_; }
  /// That of this thread's recording, if it has symbols and the running code is to see them.
  static SizeTracker* active();
  /// Makes every tensor plain again, for good.
  void stop();

  /// Unique to the recording, and shared with those of its backward passes.
  uint64_t id() const { return trace_.id; }
  ir::ShapeEnv& env() { return symbols_.env; }
  bool has_symbols() const { return !symbols_.empty() && !is_stopped_; }
  const Symbols& symbols() const { return symbols_; }

  // Sizes.

  /// A new symbol if the site varies, and otherwise `value`.
  ir::Size size_at(const SizeSite& site, int64_t value);
  /// The same for a count that an op has found at this line.
  ir::Size count_at(const ir::Origin& origin, int64_t value);
  /// Whether `count_at` would give a symbol. If not, this takes the place of that call.
  bool count_varies(const ir::Origin& origin, int64_t value);
  /// In terms of the symbols that have not been replaced.
  ir::Size resolve(ir::Size size);
  c10::SymInt to_sym_int(ir::Size size);
  int64_t pin(ir::Size size);
  /// Guards that the two are equal, as their hints are, and makes them one polynomial.
  void unify(ir::Size& a, ir::Size& b);

  /// While one lives, what is pinned is put down to this op, unless an outer one has the blame.
  class Blame {
   public:
    Blame(SizeTracker& tracker, std::string_view op);
    Blame(const Blame&) = delete;
    Blame& operator=(const Blame&) = delete;
    ~Blame();

   private:
    SizeTracker& tracker_;
    std::string_view outer_;
  };

  // Tensors.

  /// Makes symbols of those of its sizes that vary.
  void add_argument(const at::Tensor& tensor, int position, std::optional<int> part = {});
  /// For a tensor that has these sizes whenever the recording holds, such as a gradient.
  void set_sizes(const at::Tensor& tensor, const ir::Sizes& sizes);
  /// Autograd compares a gradient with the sizes that the node of `tensor` noted when it was made,
  /// perhaps before the recording. This has that node show the tensor's symbols too.
  void show_sizes_in_node(const at::Tensor& tensor);
  /// Lets a kernel resize the tensor. `set_layout` must follow.
  void release(const at::Tensor& tensor);
  /// Null for a tensor that it does not follow.
  const Metadata* metadata_of(const c10::TensorImpl& tensor);
  /// The tensor must be read as plain.
  Layout layout_of(const at::Tensor& tensor);
  bool is_symbolic(const at::Tensor& tensor);
  /// Returns false, and changes nothing, unless the hints give the tensor's real layout.
  bool set_layout(const at::Tensor& tensor, Layout layout);
  /// Strides for `sizes` that put the axes in the order that the tensor has them. A stride that no
  /// product of sizes explains is given by `otherwise`, from its axis.
  ir::Sizes strides_like(const at::Tensor& tensor, const ir::Sizes& sizes,
                         c10::function_ref<ir::Size(int64_t)> otherwise);
  void copy_layout(const c10::TensorImpl& from, c10::TensorImpl& to);
  void pin(const at::Tensor& tensor);
  /// Pins the layout that the tensor may have been copied from unseen, as by `parameter.data = x`.
  void note_stranger(const at::Tensor& tensor);

  /// Puts the trace in terms of the symbols that have not been replaced.
  void resolve_trace();
  /// Hands the layouts of the tensors that are still alive to the trace, and stops.
  void finish();

 private:
  bool varies(const SizeSite& site, int64_t value);
  ir::Size add_symbol(const SizeSite& site, int64_t value);
  SizeSite next_count(const ir::Origin& origin);
  void note_pin(ir::Size size);
  void absorb_equalities();
  void eliminate_with(ir::Size zero);
  bool may_replace(int symbol, ir::Size replacement) const;
  Layout at_hints(Layout layout);
  void settle(const Layout& layout);
  void track(c10::TensorImpl& tensor, Layout layout);

  Trace& trace_;
  Symbols& symbols_;
  const std::function<Location()>& locator_;
  Varies varies_;
  std::unordered_map<const c10::TensorImpl*, Metadata> tensors_;
  /// The symbolic layouts that each storage has been seen in.
  struct Views {
    /// Keeps the address from being reused.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::vector<Layout> layouts;
  };
  std::unordered_map<const c10::StorageImpl*, Views> views_;
  /// The nodes that show symbols, and what they showed before.
  std::vector<std::pair<torch::autograd::Edge, c10::SymDimVector>> nodes_;
  /// By line: how many counts it has found.
  std::map<uint64_t, int64_t> counts_;
  /// The equalities among the guards that have been looked at.
  ir::Guards absorbed_;
  ir::Guard last_guard_;
  /// Its arguments then have the sizes of the forward pass, and no others.
  bool is_backward_;
  int64_t replaced_ = 0;
  std::string_view blamed_op_;
  bool is_stopped_ = false;
};

/// While one lives, `PlainSizes` has no effect. An op's composites must see symbols, whoever calls
/// it.
class SymbolicSizes {
 public:
  SymbolicSizes();
  SymbolicSizes(const SymbolicSizes&) = delete;
  SymbolicSizes& operator=(const SymbolicSizes&) = delete;
  ~SymbolicSizes();

 private:
  bool was_plain_;
};

}  // namespace stoker::capture
