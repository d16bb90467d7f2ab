#include "capture/recorder.h"

#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstring>

#include "capture/bytes.h"
#include "capture/collectives.h"
#include "capture/lazy.h"
#include "capture/logged_call.h"
#include "capture/masks.h"
#include "capture/overlap.h"
#include "capture/recording.h"
#include "capture/results.h"
#include "capture/runtime_scalars.h"
#include "capture/schema.h"
#include "capture/sized_op.h"
#include "capture/sizes.h"
#include "capture/sym_nodes.h"
#include "engine/nodes.h"
#include "ir/layout.h"
#include "ir/rules.h"
#include "ir/symbols.h"
#include "ir/traits.h"
#include "runtime/aten_types.h"
#include "runtime/devices.h"
#include "runtime/idle_memory.h"
#include "runtime/plain_dispatch.h"
#include "support/check.h"

// Note [Tensors filled by the host]
// `torch.tensor([...])` and `at::tensor` ask the dispatcher for an empty tensor and fill it through
// a pointer. So the recorder zeroes what `empty` returns, and takes whatever the first op finds
// there as a literal. Memory that was really left empty then reads the same in every recording. In
// deterministic mode ATen has filled it already, and that fill is recorded instead.

namespace stoker::capture {
namespace {

/// `tolist` on more than this is data being moved, and no check on it would ever pass twice.
constexpr int64_t kMostCheckedElements = 1024;

using Kind = std::optional<std::string>;

Kind first_kind(c10::ArrayRef<c10::IValue> values,
                c10::function_ref<Kind(const at::Tensor&)> kind_of) {
  Kind kind;
  for_each_leaf(values, [&](const c10::IValue& value) {
    if (!kind && is_operand(value)) {
      kind = kind_of(value.toTensor());
    }
  });
  return kind;
}

Kind lazy_kind(const at::Tensor& tensor) {
  return is_lazy(tensor) ? Kind(kLazyKind) : std::nullopt;
}

at::Generator generator_among(c10::ArrayRef<c10::IValue> arguments) {
  const auto* given = std::ranges::find_if(arguments, &c10::IValue::isGenerator);
  return given != arguments.end() ? given->toGenerator()
                                  : runtime::default_generator(device_of(arguments));
}

ir::Type dense(const ir::Type& type) {
  return type.is_dense() ? type : ir::Type::dense_like(type.dtype, type);
}

bool fills_uninitialized_memory() {
  return at::globalContext().deterministicAlgorithms() &&
         at::globalContext().deterministicFillUninitializedMemory();
}

unsigned tf32_products() {
  unsigned bits = 0;
  for (const auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN}) {
    const auto precision = at::globalContext().float32Precision(at::Float32Backend::CUDA, op);
    bits = 2 * bits + (precision == at::Float32Precision::TF32 ? 1 : 0);
  }
  return bits;
}

HostBytes contents_of(const at::Tensor& tensor, const Region& region) {
  return HostBytes(ByteSpan::of(*tensor.storage().unsafeGetStorageImpl())
                       .part(region.begin().hint(), region.type.bytes().hint()));
}

/// Whether each element of a dense region of the tensor's storage is `fill`.
bool is_as_filled(const at::Tensor& tensor, const Region& region, std::span<const std::byte> fill) {
  if (fill.empty()) {
    return false;
  }
  const HostBytes contents = contents_of(tensor, region);
  for (auto rest = contents.span(); !rest.empty(); rest = rest.subspan(fill.size())) {
    if (std::memcmp(rest.data(), fill.data(), fill.size()) != 0) {
      return false;
    }
  }
  return true;
}

/// The elements of the tensor's storage that lie past its first `bytes`.
at::Tensor storage_beyond(const at::Tensor& tensor, size_t bytes) {
  const at::AutoDispatchBelowADInplaceOrView no_history;
  const auto first = static_cast<int64_t>(bytes / tensor.itemsize());
  const auto end = static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize());
  return tensor.as_strided({end - first}, {1}, first);
}

Trace inherit_from(const Trace& forward) {
  Symbols symbols = forward.symbols;
  symbols.inherited = symbols.size();
  symbols.pins.clear();
  return {.id = forward.id,
          .symbols = std::move(symbols),
          .buffers = forward.buffers,
          .streams = forward.streams,
          .generator_states = forward.generator_states,
          .derived = forward.derived,
          .symbolic_tensors = forward.symbolic_tensors,
          .node_lines = forward.node_lines,
          .saved_scalars = forward.saved_scalars};
}

}  // namespace

Recorder::Recorder(Locator locator, Trace inherited)
    : trace_(std::move(inherited)), locator_(std::move(locator)) {
  trace_.modes = Modes::current();
  began_deterministic_ = at::globalContext().deterministicAlgorithms();
  first_tf32_ = tf32_products();
}

Recorder::Recorder(Locator locator) : Recorder(std::move(locator), Trace{}) {}

Recorder::Recorder(const Trace& forward, Locator locator)
    : Recorder(std::move(locator), inherit_from(forward)) {}

void Recorder::refuse(Refusal refusal, bool is_transient) {
  if (refusal.where.file.empty() && !trace_.refusal) {
    refusal.where = locator_();
  }
  trace_.refuse(std::move(refusal), is_transient);
}

bool Recorder::check_limit() {
  trace_.progress.is_refused = trace_.progress.is_refused || trace_.refusal;
  if (auto refusal = limit_ && !has_reached_limit_ ? limit_(trace_.progress) : std::nullopt) {
    has_reached_limit_ = true;
    trace_.is_too_long = !trace_.refusal;
    // The call that happens to be running is not to blame.
    refusal->where = locator_();
    refusal->where.call = -1;
    trace_.refuse(std::move(*refusal));
  }
  return has_reached_limit_;
}

void Recorder::watch_device(ir::Device device) {
  draws_.locate(runtime::default_generator(device));
}

void Recorder::note_device(ir::Device device) {
  if (!device.is_cpu() && std::ranges::count(trace_.devices, device) == 0) {
    trace_.devices.push_back(device);
    watch_device(device);
  }
}

void Recorder::begin_event() {
  if (!std::exchange(began_, true)) {
    roots_.before_first_op();
  }
  last_read_.reset();
  backward_.observe(trace_);
  if (trace_.refusal && trace_.refusal->where.file.empty()) {
    trace_.refusal->where = locator_();
  }
}

ir::OriginRef Recorder::origin(std::string op) {
  const torch::autograd::Node* node = backward_.running_node();
  const auto known =
      node != nullptr ? trace_.node_lines.find(node->sequence_nr()) : trace_.node_lines.end();
  Location line = known != trace_.node_lines.end() ? known->second : locator_();
  // Autograd makes an op's node before the op gets here.
  trace_.node_lines.try_emplace(at::sequence_number::peek() - 1, line);
  return std::make_shared<const ir::Origin>(
      ir::Origin{.file = std::move(line.file),
                 .line = line.line,
                 .op = std::move(op),
                 .autograd_node = node != nullptr ? node->name() : "",
                 .call = line.call});
}

void Recorder::verify_unwritten(const at::Tensor& tensor, int buffer, bool uses_contents) {
  if (auto refusal = native_backward_.verify(tensor, buffer, /*forget=*/uses_contents)) {
    refuse(std::move(*refusal));
  }
  if (versions_.has_moved(buffer)) {
    refuse(other_thread_refusal(), /*is_transient=*/true);
  }
}

Region Recorder::touch(const at::Tensor& tensor, bool uses_contents) {
  if (!roots_.find(tensor)) {
    sizes_.note_stranger(tensor);
  }
  Region region = memory_.region_of(tensor);
  note_device(region.type.device);
  verify_unwritten(tensor, region.buffer, uses_contents);
  if (!memory_.is_made(region)) {
    roots_.note_use(tensor);
  } else if (const auto uninitialized = uses_contents ? uninitialized_.extract(region.buffer)
                                                      : UninitializedBuffers::node_type();
             !uninitialized.empty() &&
             !is_as_filled(tensor, uninitialized.mapped().region, uninitialized.mapped().fill)) {
    record_literal(tensor, uninitialized.mapped().region);
  }
  return region;
}

void Recorder::record_literal(const at::Tensor& tensor, Region region) {
  const HostBytes readable = contents_of(tensor, region);
  const std::span<const std::byte> contents = readable.span();
  Event::Literal literal;
  if (std::ranges::any_of(contents, [](std::byte b) { return b != std::byte{0}; })) {
    literal.bytes.assign(contents.begin(), contents.end());
    ir::map_sizes(region.type, [&](ir::Size size) { return sizes_.pin(size); });
  }
  trace_.events.push_back(
      {.what = std::move(literal), .fresh = {std::move(region)}, .origin = origin("")});
}

/// The trace's small allocations land in the holes that freed tensors leave, so that the next
/// tensors no longer fit there. Left alone, the heap grows to half as much again as eager's.
void Recorder::note_allocation(size_t bytes) {
  // Each release costs page faults, so a large step waits longer.
  const auto period = static_cast<size_t>(
      std::clamp(trace_.progress.work.bytes / 4, int64_t{8} << 20, int64_t{32} << 20));
  allocated_bytes_ += bytes;
  if (allocated_bytes_ >= period) {
    allocated_bytes_ = 0;
    runtime::release_idle_memory();
  }
}

bool Recorder::is_own(const at::Tensor& tensor) {
  return tensor._is_zerotensor() || trace_.derived.contains(tensor.unsafeGetTensorImpl()) ||
         (memory_.knows(tensor) && memory_.is_made(memory_.region_of(tensor)));
}

bool Recorder::is_runtime_scalar(const at::Tensor& wrapped) {
  return memory_.knows(wrapped) &&
         (memory_.is_made(memory_.region_of(wrapped)) || roots_.find(wrapped));
}

Kind Recorder::admit_operands(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const size_t count = op.schema().arguments().size();
  const auto arguments = torch::jit::last(stack, count);
  Kind kind = first_kind(arguments, [&](const at::Tensor& tensor) {
    const Kind found = unsupported_kind(tensor);
    return found && !foreign_kind(tensor) && is_own(tensor) ? std::nullopt : found;
  });
  if (kind || has_trait(op, Trait::View)) {
    return kind;
  }
  for (size_t i = 0; i < count; ++i) {
    c10::IValue& argument = torch::jit::peek(stack, i, count);
    if (is_operand(argument) && is_lazy(argument.toTensor()) &&
        !mutates_argument(op, arguments, i)) {
      argument = materialized(argument.toTensor());
    }
  }
  return first_kind(arguments, lazy_kind);
}

void Recorder::record(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                      c10::function_ref<void()> run) {
  const auto arguments = torch::jit::last(stack, op.schema().arguments().size());
  // A wrapper's calls of the profiler are no work of its own.
  const bool is_bookkeeping = has_trait(op, Trait::Bookkeeping);
  trace_.progress.work.ops += is_bookkeeping ? 0 : 1;
  check_limit();
  const PlainSizes plain;
  if (trace_.refusal || is_bookkeeping || touches_no_memory(op, arguments)) {
    run();
    return;
  }
  begin_event();
  if (const Kind kind = admit_operands(op, stack)) {
    refuse(unsupported_tensor_refusal(*kind));
    run();
    return;
  }
  // Two ranks that each start a send before they receive would wait for each other for ever.
  if (has_trait(op, Trait::PointToPoint)) {
    refuse({.cause =
                concat("it exchanges a message with one other rank, in ", op.operator_name().name),
            .remedy = "Send and receive outside the function, or use a collective."});
    run();
    return;
  }
  try {
    replace_masks(op, stack, sizes_, [&] { return origin(""); });
    has_trait(op, Trait::View) ? record_view(op, stack, run) : record_call(op, stack, run);
  } catch (...) {
    // This matters only if the user's code catches the error and goes on.
    refuse({.cause = concat("it catches an error from ", op.operator_name().name),
            .remedy = "Test for the condition with a tensor op instead."});
    throw;
  }
}

void Recorder::record_view(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                           c10::function_ref<void()> run) {
  const auto arguments = arguments_of(op, stack);
  const bool lifts = has_trait(op, Trait::LiftsLiteral);
  if (lifts && !memory_.knows(arguments[0].toTensor())) {
    record_literal(arguments[0].toTensor(), memory_.made_region_of(arguments[0].toTensor()));
  }
  for_each_leaf(arguments, [&](const c10::IValue& value) {
    if (is_operand(value)) {
      const int buffer = touch(value.toTensor(), /*uses_contents=*/lifts).buffer;
      if (op.schema().is_mutable()) {
        versions_.remove(buffer);
      }
    }
  });
  const bool fills = has_trait(op, Trait::Resizes) && fills_uninitialized_memory();
  const size_t old_bytes = fills ? arguments[0].toTensor().storage().nbytes() : 0;
  const Region self = sizes_.has_symbols() && is_operand(arguments[0])
                          ? memory_.region_of(arguments[0].toTensor())
                          : Region();
  SizedOp sized(sizes_, op, arguments);
  run();
  const auto returns = torch::jit::last(stack, op.schema().returns().size());
  sized.finish_view(self, returns);
  for_each_leaf(returns, [&](const c10::IValue& value) {
    if (is_operand(value) && !foreign_kind(value.toTensor()) &&
        !memory_.is_made(memory_.region_of(value.toTensor()))) {
      roots_.derive(value.toTensor());
    }
  });
  if (fills) {
    record_fill(storage_beyond(returns[0].toTensor(), old_bytes));
  }
}

void Recorder::record_call(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                           c10::function_ref<void()> run) {
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = arguments_of(op, stack);
  Event event;
  ir::CallSpec spec{.name = schema.name(),
                    .overload = schema.overload_name(),
                    .effect = effect_of(op),
                    .exact = at::globalContext().deterministicAlgorithms()};
  const ir::Device device = device_of(arguments);
  note_device(device);
  check_settings(spec, device);
  if (draws_from_hidden_state(op, arguments)) {
    refuse({.cause = concat("it calls ", spec.name, " with dropout, whose random state is hidden"),
            .remedy = "Stack recurrent modules of one layer each, with nn.Dropout between them."});
  }
  std::vector<at::Tensor> operands;
  if (!record_arguments(op, arguments, operands, event, spec)) {
    run();
    return;
  }
  if (spec.mutated.size() > 1 && writes_overlap(op, arguments)) {
    refuse({.cause = concat(spec.name, " writes to two tensors that share memory"),
            .remedy = "Give it each tensor once."});
  }
  if (sizes_.has_symbols()) {
    guard_overlaps(event.operands, spec.mutated);
  }
  std::optional<int> generator_state;
  if (has_trait(op, Trait::Random)) {
    generator_state = draws_.locate(generator_among(arguments));
    if (!generator_state) {
      refuse(reseeding_refusal());
    }
  }
  event.origin = origin(spec.name);
  SizedOp sized(sizes_, op, arguments);
  if (!is_custom(op)) {
    run();
  } else if (auto refusal = custom_ops_.record(operands, spec, event.origin, run)) {
    refuse(std::move(*refusal));
  }
  const auto returns = torch::jit::last(stack, schema.returns().size());
  std::vector<at::Tensor> fresh;
  if (!record_returns(returns, event, spec, fresh)) {
    return;
  }
  sized.finish_call(returns, fresh, event, spec);
  for (size_t i = 0; i < fresh.size(); ++i) {
    event.fresh[i] = memory_.region_of(fresh[i]);
    spec.results.push_back(dense(event.fresh[i].type));
  }
  for (const int mutated : spec.mutated) {
    Region& region = event.operands[mutated];
    // An `out=` argument may have been resized.
    if (Region now = memory_.region_of(operands[mutated]);
        ir::evaluated(now.type) != ir::evaluated(region.type) || now.buffer != region.buffer) {
      region = std::move(now);
    }
    spec.results.push_back(dense(region.type));
  }
  if (has_trait(op, Trait::ReadsNumber)) {
    last_read_ = returns[0].toScalar();
    trace_.progress.reads += last_read_->isFloatingPoint() ? 1 : 0;
  }
  const std::optional<Draw> draw =
      generator_state ? note_draw(op, event, *generator_state) : std::nullopt;
  const bool is_uninitialized =
      has_trait(op, Trait::Uninitialized) && !event.fresh.empty() && !event.fresh[0].empty();
  const size_t position = trace_.events.size();
  event.what = Event::Dispatch{.spec = std::move(spec), .draw = draw};
  trace_.events.push_back(std::move(event));
  if (is_uninitialized) {
    record_uninitialized(returns[0].toTensor(), has_trait(op, Trait::HostMayFill));
  }
  watch_writes(op, operands, trace_.events[position], returns);
}

/// The kernels that a replay leaves to ATen follow the caller's settings.
void Recorder::check_settings(const ir::CallSpec& spec, ir::Device device) {
  if (spec.exact && !began_deterministic_) {
    refuse({.cause = "it turns on deterministic algorithms, which its caller has off",
            .remedy = "Turn them on outside the function."});
  }
  if (device.type == c10::kCUDA && (first_tf32_ & ~tf32_products()) != 0) {
    refuse({.cause = "it turns off TF32, which its caller has on",
            .remedy = "Set the precision outside the function."});
  }
}

std::optional<Draw> Recorder::note_draw(const c10::OperatorHandle& op, const Event& event,
                                        int state) {
  const std::optional<Draw> draw = draws_.advance(state);
  // A replay hands the state to a generator of the device that the call's tensors are on.
  std::vector<ir::Type> types;
  for (const auto* regions : {&event.fresh, &event.operands}) {
    std::ranges::transform(*regions, std::back_inserter(types), &Region::type);
  }
  const bool fits = ir::device_of(ir::CallSpec{}, types).type ==
                    trace_.streams[trace_.generator_states[state].stream].generator.device().type();
  if (draw && !fits) {
    refuse({.cause = concat(event.origin->op, " draws from the generator of another device"),
            .remedy = "Draw the numbers on the device that uses them."});
  } else if (!draw && fits && is_custom(op)) {
    draws_.note_possible_draw(event, state);
  }
  return draw;
}

void Recorder::watch_writes(const c10::OperatorHandle& op, std::span<const at::Tensor> operands,
                            const Event& event, c10::ArrayRef<c10::IValue> returns) {
  const std::vector<int>& mutated = std::get<Event::Dispatch>(event.what).spec.mutated;
  const auto buffer_of = [&](const at::Tensor& tensor) { return memory_.region_of(tensor).buffer; };
  for (int i = 0; i < std::ssize(operands); ++i) {
    if (has_trait(op, Trait::KeepsVersions) && operands.size() == 1) {
      versions_.add(operands[i], buffer_of(operands[i]));
    } else if (has_trait(op, Trait::Collective)) {
      versions_.remove(buffer_of(operands[i]));
    } else if (is_custom(op) || std::ranges::count(mutated, i) > 0) {
      versions_.note_write(buffer_of(operands[i]));
    }
  }
  const torch::autograd::Node* node = backward_.running_node();
  for (const at::Tensor& tensor : operands_among(returns)) {
    const int buffer = buffer_of(tensor);
    if (!has_trait(op, Trait::Collective) &&
        std::ranges::count(event.fresh, buffer, &Region::buffer) == 1) {
      versions_.add(tensor, buffer);
    }
    if (NativeBackwardWatch::watches(node)) {
      native_backward_.remember(tensor, buffer, *node);
    }
  }
}

bool Recorder::record_arguments(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                                std::vector<at::Tensor>& operands, Event& event,
                                ir::CallSpec& spec) {
  std::vector<c10::IValue> with_scalars = with_scalars_wrapped(op, arguments);
  for (size_t i = 0; sizes_.has_symbols() && i < arguments.size(); ++i) {
    if (is_symbolic_number(arguments[i]) && is_scalar(op.schema().arguments()[i])) {
      with_scalars = with_scalars.empty() ? arguments.vec() : with_scalars;
      with_scalars[i] = record_number(arguments[i]);
      with_scalars[i].toTensor().unsafeGetTensorImpl()->set_wrapped_number(true);
    }
  }
  arguments = with_scalars.empty() ? arguments : with_scalars;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto operand = [&](const at::Tensor& tensor) -> std::optional<int> {
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number() && !is_runtime_scalar(tensor)) {
        return std::nullopt;
      }
      const int index = static_cast<int>(operands.size());
      operands.push_back(tensor);
      if (mutates_argument(op, arguments, i)) {
        spec.mutated.push_back(index);
        // A custom op has its versions bumped before it gets here.
        if (is_custom(op)) {
          versions_.note_write(memory_.region_of(tensor).buffer);
        }
      }
      event.operands.push_back(touch(tensor, !has_trait(op, Trait::IgnoresContents)));
      return index;
    };
    std::optional<ir::Argument> argument = to_argument(arguments[i], operand);
    // A replay hands a generator of its own to ATen's ops alone.
    if (!argument || (arguments[i].isGenerator() && is_custom(op))) {
      refuse(
          {.cause = concat("it passes a value of type ", arguments[i].tagKind(), " to ", spec.name),
           .remedy = "Move that call out of the function."});
      return false;
    }
    // A replay hands back the CPU's memory as soon as a call returns.
    const bool would_not_wait = has_trait(op, Trait::Aten) && arguments[i].isBool() &&
                                op.schema().arguments()[i].name() == "non_blocking";
    spec.arguments.push_back(would_not_wait ? ir::Argument{false} : std::move(*argument));
  }
  return true;
}

/// See Note [Tensors filled by the host].
void Recorder::record_uninitialized(const at::Tensor& tensor, bool host_may_fill) {
  Uninitialized uninitialized{.region = memory_.region_of(tensor)};
  if (fills_uninitialized_memory()) {
    uninitialized.fill = record_fill(tensor);
  } else if (host_may_fill) {
    const runtime::PlainDispatch plain;
    const ir::Type bytes = ir::Type::contiguous(
        ir::DType::U8, {uninitialized.region.type.bytes().hint()}, tensor.device());
    runtime::borrow_tensor(tensor.mutable_data_ptr(), bytes).zero_();
  }
  if (host_may_fill) {
    uninitialized_.emplace(uninitialized.region.buffer, std::move(uninitialized));
  }
}

std::vector<std::byte> Recorder::record_fill(const at::Tensor& tensor) {
  if (tensor.numel() == 0) {
    return {};
  }
  const ir::Type scalar = ir::Type::contiguous(runtime::type_of(tensor).dtype, {});
  const at::Tensor element = runtime::allocate_tensor(scalar);
  runtime::copy_memory(element.mutable_data_ptr(), scalar.device, tensor.const_data_ptr(),
                       tensor.device(), scalar.bytes());
  record_literal(element, memory_.made_region_of(element));
  const at::AutoDispatchBelowADInplaceOrView no_history;
  tensor.copy_(element);
  return copy_to_host(ByteSpan::of(element));
}

bool Recorder::record_returns(c10::ArrayRef<c10::IValue> returns, Event& event, ir::CallSpec& spec,
                              std::vector<at::Tensor>& fresh) {
  const auto kind_of = [](const at::Tensor& tensor) {
    return is_lazy(tensor) ? kLazyKind : foreign_kind(tensor);
  };
  if (const Kind kind = first_kind(returns, kind_of)) {
    refuse(unsupported_tensor_refusal(*kind));
    return false;
  }
  const auto aliases_operand = [&](const at::Tensor& tensor) {
    const int buffer = memory_.region_of(tensor).buffer;
    return std::ranges::find(event.operands, buffer, &Region::buffer) != event.operands.end();
  };
  const auto aliases_sibling = [&](const at::Tensor& tensor) {
    const int buffer = memory_.region_of(tensor).buffer;
    return std::ranges::find(event.fresh, buffer, &Region::buffer) != event.fresh.end();
  };
  for_each_leaf(returns, [&](const c10::IValue& value) {
    using enum ir::Return::Kind;
    if (value.isNone() || is_collective_work(value) ||
        (value.isTensor() && !value.toTensor().defined())) {
      spec.returns.push_back({.kind = Ignored});
    } else if (!value.isTensor()) {
      const auto expected = to_argument(value, [](const at::Tensor&) { return std::optional(0); });
      spec.returns.push_back({.kind = Expected, .expected = expected.value_or(ir::Argument{})});
      if (!expected) {
        refuse({.cause = concat(spec.name, " returns a value of type ", value.tagKind()),
                .remedy = "Move that call out of the function."});
      }
    } else if (const at::Tensor& tensor = value.toTensor();
               !memory_.knows(tensor) || aliases_sibling(tensor)) {
      if (const ir::Type type = runtime::type_of(tensor);
          ir::has_trait(spec.name, Trait::TakesStrides) &&
          ir::may_overlap(type.sizes, type.strides)) {
        refuse({.cause = concat(spec.name, " makes a tensor whose elements may share memory"),
                .remedy = "Make a plain tensor, and take a view of it with as_strided."});
      }
      if (tensor.requires_grad() && ir::is_custom_op(spec.name)) {
        refuse({.cause = concat(spec.name, " builds an autograd graph of its own"),
                .remedy = "Pass the op each tensor that it needs gradients for."});
      }
      spec.returns.push_back({.kind = Fresh});
      event.fresh.push_back(memory_.made_region_of(tensor));
      fresh.push_back(tensor);
      note_device(tensor.device());
      trace_.progress.work.bytes += static_cast<int64_t>(tensor.nbytes());
      note_allocation(tensor.is_cpu() ? tensor.nbytes() : 0);
    } else if (aliases_operand(tensor)) {
      spec.returns.push_back({.kind = Ignored});
      roots_.derive(tensor);
    } else {
      refuse({.cause = concat(spec.name, " returns a tensor that it kept from an earlier call"),
              .remedy = "Make the op return a clone."});
    }
  });
  return !trace_.refusal;
}

void Recorder::record_program(const ir::Subgraph& graph, std::span<const ProgramInput> inputs,
                              std::span<const at::Tensor> outputs, const CallLog& calls) {
  const PlainSizes plain;
  begin_event();
  Event event{.what = Event::Splice{graph}, .origin = origin("")};
  for (const auto& call : calls) {
    custom_ops_.add(call->footprint, call->warnings, event.origin, call->op.name);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    sizes_.pin(inputs[i].tensor);
    const Region anchor = touch(inputs[i].tensor, /*uses_contents=*/true);
    versions_.remove(anchor.buffer);
    const ir::Type& type = graph->type(graph->inputs()[i]);
    event.operands.push_back(
        {.buffer = anchor.buffer,
         .type = type,
         .offset = (anchor.begin() + inputs[i].byte_offset) / ir::byte_size(type.dtype)});
  }
  for (const at::Tensor& output : outputs) {
    event.fresh.push_back(memory_.made_region_of(output));
  }
  trace_.events.push_back(std::move(event));
}

void Recorder::check_contents(const at::Tensor& tensor) {
  sizes_.pin(tensor);
  if (unsupported_kind(tensor) || tensor.is_complex() || tensor.numel() > kMostCheckedElements) {
    refuse({.cause = concat("it reads all ", tensor.numel(), " values of a tensor on the host"),
            .remedy = "Return the tensor, or hand it to stoker.defer, and read it there."});
    return;
  }
  // Eager runs none of these ops.
  const auto uncounted = c10::make_scope_exit(
      [this, ops = trace_.progress.work.ops] { trace_.progress.work.ops = ops; });
  // Integers of the same width compare bits, so a NaN equals itself.
  const c10::ScalarType bits = tensor.element_size() == 8   ? at::kLong
                               : tensor.element_size() == 4 ? at::kInt
                               : tensor.element_size() == 2 ? at::kShort
                                                            : at::kByte;
  const at::Tensor actual = tensor.detach().view(bits);
  at::Tensor expected;
  {
    const Pause pause;
    expected = actual.clone(c10::MemoryFormat::Contiguous);
  }
  record_literal(expected, memory_.made_region_of(expected));
  trace_.events.back().origin = origin("aten::equal");
  (void)actual.equal(expected);
}

void Recorder::note_synchronization(c10::Device device) {
  if (!runtime::has_backend(device.type())) {
    refuse({.cause = concat("it waits for ", device, ", which has no backend"),
            .remedy = "Do that outside the function."});
    return;
  }
  note_device(runtime::with_index(device));
  trace_.synchronizes = true;
}

bool Recorder::note_generator_restored(const at::Generator& generator, const at::Tensor& state) {
  // Its stream has to start from the state that it had before.
  draws_.locate(generator);
  return state.has_storage() && !memory_.knows(state);
}

std::optional<at::Tensor> Recorder::release_last_read() {
  if (!last_read_ || trace_.refusal) {
    return std::nullopt;
  }
  Event& read = trace_.events.back();
  Region& source = read.operands[0];
  source.type = ir::Type::contiguous(source.type.dtype, {}, source.type.device);
  const Pause pause;
  at::Tensor copy = at::scalar_tensor(*last_read_, runtime::options_of(source.type));
  read.fresh = {memory_.made_region_of(copy)};
  read.what = Event::Dispatch{.spec = {.name = "aten::clone",
                                       .arguments = {{ir::Argument::Operand{0}}, {}},
                                       .returns = {{}},
                                       .results = {source.type}}};
  last_read_.reset();
  return copy;
}

Trace Recorder::finish(std::vector<at::Tensor>& results) && {
  const ir::SizeScope scope(sizes_.env(), ir::SizeScope::Pins::Allowed);
  if (!began_) {
    roots_.before_first_op();
  }
  for (const at::Tensor& result : results) {
    if (result.defined() && runtime::is_plain_sparse(result)) {
      roots_.note_sparse_use(result);
    } else if (const auto kind = result.defined() ? unsupported_kind(result) : std::nullopt) {
      trace_.refuse(unsupported_tensor_refusal(*kind));
    } else if (result.defined() && engine::has_lost_history(result)) {
      trace_.refuse({.cause = "it leaves a view whose base it has since changed in place",
                     .remedy = "Take the view after the change, or detach it."});
    } else if (result.defined()) {
      touch(result, /*uses_contents=*/true);
    }
  }
  if (const Modes now = Modes::current(); now != trace_.modes) {
    trace_.refuse({.cause = "it returns with a mode changed: " + trace_.modes.difference(now),
                   .remedy = "Change modes with a context manager, or outside the function."});
  }
  if (versions_.any_has_moved()) {
    trace_.refuse(other_thread_refusal(), /*is_transient=*/true);
  }
  for (const ir::Device device : trace_.devices) {
    if (std::ranges::count(trace_.current_devices, device.type, &ir::Device::type) == 0) {
      trace_.current_devices.push_back(runtime::current_device(device.type));
    }
  }
  trace_.warnings = warnings_.warnings();
  trace_.progress.guards += std::ssize(trace_.roots);
  trace_.progress.integers =
      std::ranges::count(trace_.symbols.sites, SizeSite::Kind::Number, &SizeSite::kind);
  if (!trace_.ran_backward) {
    trace_.progress.work.nodes = static_cast<int64_t>(at::sequence_number::peek() - first_node_);
  }
  draws_.finish();
  sizes_.resolve_trace();
  if (!trace_.refusal) {
    trace_.host_results = results.size();
    describe_results(trace_, memory_, roots_, backward_, results);
    custom_ops_.finish();
  }
  sizes_.finish();
  return std::move(trace_);
}

}  // namespace stoker::capture
