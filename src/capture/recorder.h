#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <span>
#include <unordered_set>

#include "capture/backward_watch.h"
#include "capture/call_log.h"
#include "capture/custom_ops.h"
#include "capture/draws.h"
#include "capture/memory_map.h"
#include "capture/native_backward.h"
#include "capture/roots.h"
#include "capture/trace.h"
#include "capture/version_watch.h"

namespace stoker::capture {

/// Builds the trace of one call. An `Interception` feeds it the ops.
class Recorder {
 public:
  /// Gives the user's current line.
  using Locator = std::function<Location()>;

  explicit Recorder(Locator locator);
  /// For the backward pass of `forward`, whose buffers and generator states it may use.
  Recorder(const Trace& forward, Locator locator);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() = default;

  /// Says why the recording should end, once it should.
  using Limit = std::function<std::optional<Refusal>(const Progress&)>;
  void set_limit(Limit limit) { limit_ = std::move(limit); }
  /// Holds the progress against the limit, and returns whether that has been reached.
  bool check_limit();
  Progress& progress() { return trace_.progress; }
  const std::optional<Refusal>& refusal() const { return trace_.refusal; }

  const Trace& trace() const { return trace_; }
  RootTracker& roots() { return roots_; }
  SizeTracker& sizes() { return sizes_; }
  DrawTracker& draws() { return draws_; }
  NodeUses& saved_scalars() { return trace_.saved_scalars; }
  /// Whether a wrapped number is an argument of the call, or lies in memory that the call made. Any
  /// other is a constant. See Note [Run-time scalars].
  bool is_runtime_scalar(const at::Tensor& wrapped);
  /// From now on, seeding the device's generator is noticed. An op there does this too.
  void watch_device(ir::Device device);

  /// `run` runs the op on `stack`.
  void record(const c10::OperatorHandle& op, torch::jit::Stack& stack,
              c10::function_ref<void()> run);
  /// A compiled program has run, unrecorded. Each input is a part of the storage of a tensor.
  struct ProgramInput {
    at::Tensor tensor;
    /// From the tensor's first element.
    int64_t byte_offset = 0;
  };
  void record_program(const ir::Subgraph& graph, std::span<const ProgramInput> inputs,
                      std::span<const at::Tensor> outputs, const CallLog& calls);

  /// A 0-dim int64 or float64 tensor that the program computes from a symbolic number.
  at::Tensor record_number(const c10::IValue& number);
  /// See sizes.h.
  ir::Size symbol_for(const at::Tensor& number);

  // See recording.h.
  void refuse(Refusal refusal, bool is_transient = false);
  void note_synchronization(c10::Device device);
  void check_contents(const at::Tensor& tensor);
  bool note_generator_restored(const at::Generator& generator, const at::Tensor& state);
  std::optional<at::Tensor> release_last_read();

  /// Ends the recording. `results` grows by the tensors that the trace's further results stand for.
  Trace finish(std::vector<at::Tensor>& results) &&;

 private:
  /// A buffer from `empty` that no op has used yet. See Note [Tensors filled by the host].
  struct Uninitialized {
    Region region;
    /// The element that deterministic mode filled it with, if it did.
    std::vector<std::byte> fill;
  };
  using UninitializedBuffers = std::unordered_map<int, Uninitialized>;

  Recorder(Locator locator, Trace inherited);

  void note_device(ir::Device device);
  /// Refuses a call that a replay would run under other settings than it has now.
  void check_settings(const ir::CallSpec& spec, ir::Device device);
  /// Follows the draw of an op that has just run, from a known state.
  std::optional<Draw> note_draw(const c10::OperatorHandle& op, const Event& event, int state);
  void note_allocation(size_t bytes);
  /// Whether the call made the tensor, be it only as a view.
  bool is_own(const at::Tensor& tensor);
  /// Materializes the lazy operands that the op reads. Returns the kind of an unsupported operand,
  /// if any.
  std::optional<std::string> admit_operands(const c10::OperatorHandle& op,
                                            torch::jit::Stack& stack);
  /// For an op that moves no data.
  void record_view(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                   c10::function_ref<void()> run);
  void record_call(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                   c10::function_ref<void()> run);
  bool record_arguments(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                        std::vector<at::Tensor>& operands, Event& event, ir::CallSpec& spec);
  /// After an op: notes what is needed to tell whether its tensors are later written unseen.
  void watch_writes(const c10::OperatorHandle& op, std::span<const at::Tensor> operands,
                    const Event& event, c10::ArrayRef<c10::IValue> returns);
  void verify_unwritten(const at::Tensor& tensor, int buffer, bool uses_contents);
  void record_uninitialized(const at::Tensor& tensor, bool host_may_fill);
  /// Records that each element of the tensor is as its first, and returns that one.
  std::vector<std::byte> record_fill(const at::Tensor& tensor);
  /// Notes that an op is about to use the tensor, which is of a supported kind.
  Region touch(const at::Tensor& tensor, bool uses_contents);
  void record_literal(const at::Tensor& tensor, Region region);
  /// `fresh` receives the tensors that the op made.
  bool record_returns(c10::ArrayRef<c10::IValue> returns, Event& event, ir::CallSpec& spec,
                      std::vector<at::Tensor>& fresh);
  ir::OriginRef origin(std::string op);
  void begin_event();

  Trace trace_;
  Locator locator_;
  Limit limit_;
  bool has_reached_limit_ = false;
  uint64_t first_node_ = at::sequence_number::peek();
  SizeTracker sizes_{trace_, locator_};
  MemoryMap memory_{trace_, sizes_};
  RootTracker roots_{trace_, memory_, sizes_};
  DrawTracker draws_{trace_};
  BackwardWatch backward_;
  CustomOpTracker custom_ops_{trace_};
  NativeBackwardWatch native_backward_;
  VersionWatch versions_;
  runtime::WarningLog warnings_{runtime::WarningLog::kPassOn};
  UninitializedBuffers uninitialized_;
  /// The value of the last event, if that read one number for the host.
  std::optional<c10::Scalar> last_read_;
  bool began_ = false;
  /// Allocated by ops since idle memory was last released.
  size_t allocated_bytes_ = 0;
  bool began_deterministic_ = false;
  /// One bit for each kind of product that CUDA was allowed to compute in TF32.
  unsigned first_tf32_ = 0;
};

}  // namespace stoker::capture
