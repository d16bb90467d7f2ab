// Note [Lending operands]
// A call's operands lie in memory that the program reuses and frees. ATen's own ops keep nothing
// after they return, so they get tensors that merely borrow it. Any other op may keep an operand,
// as one that appends to a list does. It gets copies until one run has kept nothing, and
// permanently once any run has. A borrowed tensor that is kept after all is moved to memory of its
// own.

#include "runtime/aten_call.h"

#include <ATen/core/class_type.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <stoker/ir/text.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "ir/rules.h"
#include "ir/symbols.h"
#include "ir/traits.h"
#include "runtime/aten_arguments.h"
#include "runtime/aten_types.h"
#include "runtime/devices.h"
#include "runtime/draws.h"
#include "runtime/execute.h"
#include "runtime/plain_dispatch.h"
#include "runtime/warning_log.h"
#include "support/check.h"

namespace stoker::runtime {
namespace {

using Kind = ir::Return::Kind;
using Pointers = std::span<void* const>;
using Owners = std::span<std::shared_ptr<void>>;
using ir::Trait;
using torch::jit::Stack;

c10::OperatorHandle find_op(const ir::CallSpec& spec) {
  const auto op = c10::Dispatcher::singleton().findSchema({spec.name, spec.overload});
  if (!op) {
    throw std::invalid_argument(concat("the op ", spec.name, spec.overload.empty() ? "" : ".",
                                       spec.overload, " is not registered in this process"));
  }
  return *op;
}

bool is_same_argument(const c10::Argument& a, const c10::Argument& b) {
  return a.name() == b.name() && *a.type() == *b.type() && a.is_out() == b.is_out();
}

/// Whether `out` takes the arguments of `plain`, followed by one tensor for each of its returns.
bool is_out_form(const c10::FunctionSchema& plain, const c10::FunctionSchema& out) {
  const auto& before = plain.arguments();
  const auto& after = out.arguments();
  const auto is_out_tensor = [](const c10::Argument& a) {
    return a.is_out() && a.type()->kind() == c10::TypeKind::TensorType;
  };
  return after.size() == before.size() + plain.returns().size() &&
         std::equal(before.begin(), before.end(), after.begin(), is_same_argument) &&
         std::all_of(after.begin() + std::ssize(before), after.end(), is_out_tensor);
}

/// The overload that writes the results where they belong, if the call can safely be tried twice.
/// Only a structured op is sure to compute both forms alike: batch norm's `out` form, for one,
/// leaves the mean of a non-contiguous input unset. A loss would resize its `out` to hold the
/// terms.
std::optional<c10::OperatorHandle> find_out_form(const c10::OperatorHandle& op,
                                                 const ir::CallSpec& spec, ir::Device device) {
  const auto fresh = std::ranges::count(spec.returns, Kind::Fresh, &ir::Return::kind);
  if (!ir::has_trait(spec.name, Trait::Aten) || spec.effect == ir::Effect::Ordered ||
      fresh != std::ssize(spec.results) || fresh != std::ssize(op.schema().returns()) ||
      op.hasTag(at::Tag::dynamic_output_shape) || op.schema().argumentIndexWithName("reduction") ||
      !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional)) {
    return std::nullopt;
  }
  for (const std::string& overload :
       {spec.overload + "_out", std::string("out"), std::string("grad_input")}) {
    auto out = c10::Dispatcher::singleton().findSchema({spec.name, overload});
    if (out && out->hasKernelForDispatchKey(dispatch_key_of(device)) &&
        is_out_form(op.schema(), out->schema())) {
      return out;
    }
  }
  return std::nullopt;
}

std::optional<size_t> find_generator_argument(const c10::FunctionSchema& schema) {
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    if (c10::GeneratorType::get()->isSubtypeOf(*schema.arguments()[i].type())) {
      return i;
    }
  }
  return std::nullopt;
}

/// An overload that takes a generator and is otherwise `op`, which may be that overload itself.
struct GeneratorForm {
  c10::OperatorHandle op;
  size_t position;
};

std::optional<GeneratorForm> find_generator_form(const c10::OperatorHandle& op,
                                                 const ir::CallSpec& spec) {
  if (spec.randomness == ir::Randomness::None ||
      !(ir::has_trait(spec.name, Trait::Aten) || is_draw(spec))) {
    return std::nullopt;
  }
  for (const std::string& overload : {spec.overload, std::string("generator"),
                                      spec.overload + "_generator", "generator_" + spec.overload}) {
    const auto form = c10::Dispatcher::singleton().findSchema({spec.name, overload});
    const auto position = form ? find_generator_argument(form->schema()) : std::nullopt;
    if (!position) {
      continue;
    }
    std::vector<c10::Argument> others = form->schema().arguments();
    others.erase(others.begin() + static_cast<int64_t>(*position));
    if (*form == op || std::ranges::equal(others, op.schema().arguments(), is_same_argument)) {
      return GeneratorForm{*form, *position};
    }
  }
  return std::nullopt;
}

/// Puts a device's default generator into a given state for a while. States are exchanged and never
/// copied, so another thread that draws or borrows meanwhile gets numbers that nobody else does.
class BorrowedDefaultGenerator {
 public:
  BorrowedDefaultGenerator(ir::Device device, const at::Tensor& state)
      : loan_(device.is_cpu() ? Loan() : Loan(generator_loan())),
        generator_(default_generator(device)),
        saved_(exchange(state)) {}
  BorrowedDefaultGenerator(const BorrowedDefaultGenerator&) = delete;
  BorrowedDefaultGenerator& operator=(const BorrowedDefaultGenerator&) = delete;
  ~BorrowedDefaultGenerator() {
    if (saved_.defined()) {
      exchange(saved_);
    }
  }

  /// Returns the state that the draws left.
  at::Tensor end() { return exchange(std::exchange(saved_, {})); }

 private:
  at::Tensor exchange(const at::Tensor& state) {
    const std::scoped_lock lock(generator_.mutex());
    at::Tensor previous = generator_.get_state();
    set_state(generator_, state);
    return previous;
  }

  using Loan = std::unique_lock<std::recursive_mutex>;
  Loan loan_;
  at::Generator generator_;
  at::Tensor saved_;
};

/// A collective returns while another thread still works on its tensors.
void await(const c10::IValue& leaf, const ir::CallSpec& spec) {
  if (leaf.isCustomClass() && ir::has_trait(spec.name, Trait::ReturnsWork) &&
      *leaf.type() == *c10::getCustomClassType<c10::intrusive_ptr<c10d::Work>>()) {
    if (const auto work = leaf.toCustomClass<c10d::Work>()) {
      work->wait();
    }
  } else if (leaf.isTensor() && ir::has_trait(spec.name, Trait::ReturnsPendingTensors)) {
    Stack stack{leaf};
    c10::Dispatcher::singleton()
        .findSchemaOrThrow("_c10d_functional::wait_tensor", "")
        .callBoxed(stack);
  }
}

c10::DispatchKeySet kernel_keys(const c10::OperatorHandle& op, ir::Device device) {
  const c10::DispatchKeySet keys(dispatch_key_of(device));
  return op.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect)
             ? keys.add(c10::DispatchKey::BackendSelect)
             : keys;
}

bool is_in_layout(const at::Tensor& tensor, const ir::Type& type) {
  return ir::same_layout(type_of(tensor), type) && !tensor.is_conj() && !tensor.is_neg() &&
         !tensor._is_zerotensor();
}

/// The memory of `tensor`, or of a copy if it has another layout or is not the tensor's own.
std::shared_ptr<void> hand_over(const at::Tensor& tensor, const ir::Type& type) {
  if (!type.is_static()) {
    return hand_over(tensor, concrete(type));
  }
  const bool is_own = tensor.storage().allocator() != nullptr && tensor.storage().use_count() == 1;
  return share_memory(is_own && is_in_layout(tensor, type) ? tensor
                                                           : allocate_tensor(type).copy_(tensor));
}

/// Leaves the elements of `tensor` at `pointer`, unless they are there already.
void deliver(const at::Tensor& tensor, void* pointer, const ir::Type& type) {
  if (!type.is_static()) {
    return deliver(tensor, pointer, concrete(type));
  }
  if (!tensor.defined() || tensor.layout() != c10::kStrided ||
      ir::Device(tensor.device()) != type.device || tensor.scalar_type() != to_aten(type.dtype) ||
      tensor.sizes() != c10::IntArrayRef(type.sizes)) {
    const std::string actual =
        tensor.defined() ? concat(tensor.toString(), tensor.sizes()) : "no tensor";
    throw std::runtime_error(
        concat("it gave ", actual, " where ", ir::to_text(type), " was recorded"));
  }
  if (pointer == nullptr || type.numel() == 0) {
    return;
  }
  const bool in_place = tensor.const_data_ptr() == pointer;
  if (!is_in_layout(tensor, type)) {
    borrow_tensor(pointer, type).copy_(in_place ? tensor.clone() : tensor);
  } else if (!in_place) {
    copy_memory(pointer, type.device, tensor.const_data_ptr(), type.device, type.bytes());
  }
}

/// What an op returned in the place where `spec` has `symbol`: a size of a tensor, or an integer.
int64_t size_found(int symbol, const ir::CallSpec& spec, std::span<const c10::IValue> leaves) {
  const ir::Size wanted = ir::Size::symbol(symbol);
  for (size_t i = 0, result = 0; i < leaves.size(); ++i) {
    if (ir::size_in(spec.returns[i].expected) == wanted && leaves[i].isInt()) {
      return leaves[i].toInt();
    }
    if (spec.returns[i].kind != Kind::Fresh) {
      continue;
    }
    const ir::Sizes& sizes = spec.results[result++].sizes;
    const int64_t axis = std::ranges::find(sizes, wanted) - sizes.begin();
    if (axis < std::ssize(sizes) && leaves[i].isTensor() && axis < leaves[i].toTensor().dim()) {
      return leaves[i].toTensor().size(axis);
    }
  }
  throw std::runtime_error(concat("it gave nothing for the size ", wanted));
}

/// A size that only a program with a constant in its place can serve.
struct SpecialSize : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void bind_symbols(const ir::CallSpec& spec, std::span<const c10::IValue> leaves,
                  std::span<int64_t> symbols) {
  for (const int symbol : spec.defines) {
    STOKER_ASSERT(symbol < std::ssize(symbols), "s", symbol, " has no place");
    const int64_t size = size_found(symbol, spec, leaves);
    if (size < 2) {
      throw SpecialSize(concat(spec.name, " gave the size s", symbol, " = ", size,
                               ", where the program needs s", symbol, " >= 2"));
    }
    symbols[symbol] = size;
  }
}

/// Where the results of one run go.
struct Destination {
  Pointers results;
  Owners owners;
  std::span<int64_t> symbols;
};

}  // namespace

struct AtenCall::Impl {
  /// See Note [Lending operands].
  enum class Retention : uint8_t { Unknown, Returns, Keeps };

  Impl(ir::CallRef call, std::vector<ir::Type> types)
      : spec(std::move(call)),
        operand_types(std::move(types)),
        device(ir::device_of(*spec, operand_types)),
        op(find_op(*spec)),
        arguments(*spec, op.schema()),
        is_aten(ir::has_trait(spec->name, Trait::Aten)),
        is_custom(ir::is_custom_op(spec->name)),
        generator_form(find_generator_form(op, *spec)),
        first_mutated(std::ranges::count(spec->returns, Kind::Fresh, &ir::Return::kind)),
        wants_grad_mode(ir::has_trait(spec->name, Trait::WorkspaceNeedsGradMode) &&
                        first_mutated == op.schema().returns().size()),
        out_form(find_out_form(op, *spec, device)),
        out_form_works(out_form.has_value()),
        retention(is_aten || ir::has_trait(spec->name, Trait::ReturnsWork) ? Retention::Returns
                                                                           : Retention::Unknown) {}

  /// The user's own tensor for an operand of a custom op, if there is one.
  at::Tensor original(const void* data, size_t operand) const {
    const CustomCallMonitor* monitor = is_custom ? CustomCallMonitor::current() : nullptr;
    return monitor == nullptr
               ? at::Tensor()
               : monitor->original(
                     data, concrete(operand_types[operand]),
                     std::ranges::count(arguments.context().requires_grad, operand) > 0);
  }

  /// A tensor for each operand. Those that the op mutates lie in their results, where they can.
  Tensors lend(Pointers operands, Pointers results) const {
    const bool borrow = retention == Retention::Returns;
    Tensors tensors(operands.size());
    for (size_t result = first_mutated; const int operand : spec->mutated) {
      const ir::Type type = concrete(operand_types[operand]);
      void* const target = results[result];
      if (borrow && target != nullptr && ir::same_layout(type, concrete(spec->results[result]))) {
        if (target != operands[operand]) {
          copy_memory(target, type.device, operands[operand], type.device, type.bytes());
        }
        tensors[operand] = borrow_tensor(target, type);
      } else {
        tensors[operand] = copy_of(operands[operand], type);
      }
      ++result;
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!tensors[i].defined()) {
        tensors[i] = original(operands[i], i);
      }
      if (!tensors[i].defined()) {
        tensors[i] = borrow ? borrow_tensor(operands[i], operand_types[i])
                            : copy_of(operands[i], operand_types[i]);
      }
    }
    for (const int operand : arguments.context().requires_grad) {
      if (!tensors[operand].requires_grad()) {
        tensors[operand].set_requires_grad(true);
      }
    }
    return tensors;
  }

  void take_back(const Tensors& tensors, Pointers operands) {
    Retention seen = Retention::Returns;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const c10::Storage& storage = tensors[i].storage();
      if ((tensors[i].use_count() == 1 && storage.use_count() == 1) ||
          tensors[i].is_same(original(operands[i], i))) {
        continue;
      }
      seen = Retention::Keeps;
      if (storage.allocator() == nullptr && storage.nbytes() > 0) {
        const auto bytes = ir::Type::contiguous(
            ir::DType::U8, {static_cast<int64_t>(storage.nbytes())}, storage.device());
        storage.set_data_ptr_noswap(
            std::move(copy_of(storage.data(), bytes).storage().mutable_data_ptr()));
      }
    }
    if (retention != Retention::Keeps) {
      retention = seen;
    }
  }

  /// A failure may be the overload's own, such as an attempt to resize, so the plain op decides.
  bool try_out_form(const Tensors& tensors, Pointers results) {
    if (!out_form_works || std::ranges::count(results, nullptr) > 0) {
      return false;
    }
    Stack stack = arguments.stack(tensors);
    for (size_t i = 0; i < results.size(); ++i) {
      stack.emplace_back(borrow_tensor(results[i], spec->results[i]));
    }
    // With several results, torch 2.11 drops them from the stack before it pushes them back.
    const Stack outs(stack.end() - std::ssize(results), stack.end());
    try {
      out_form->callBoxed(stack);
      deliver_returns(std::move(stack), {results});
      return true;
    } catch (const std::exception&) {
      out_form_works = false;
      return false;
    }
  }

  void invoke(Stack& stack) const {
    if (!is_custom) {
      op.callBoxed(stack);
      return;
    }
    // The context is that of the kernel, so the op must not pass through autograd or autocast
    // again.
    const auto run = [&] { op.redispatchBoxed(kernel_keys(op, device), &stack); };
    RECORD_FUNCTION(spec->name, std::vector<c10::IValue>());
    const CallContextGuard context(arguments.context());
    if (CustomCallMonitor* monitor = CustomCallMonitor::current()) {
      monitor->call(op, stack, spec->mutated, run);
    } else {
      run();
    }
  }

  /// Calls the op with a generator in the given state, and returns the state after it.
  at::Tensor draw(Stack& stack, const at::Tensor& state) const {
    if (!generator_form) {
      BorrowedDefaultGenerator borrowed(device, state);
      invoke(stack);
      return borrowed.end();
    }
    at::Generator scratch = new_generator(device);
    scratch.set_state(state);
    if (generator_form->op == op) {
      stack[generator_form->position] = scratch;
    } else {
      stack.emplace(stack.begin() + static_cast<int64_t>(generator_form->position), scratch);
    }
    generator_form->op.callBoxed(stack);
    return scratch.get_state();
  }

  void deliver_returns(Stack returns, const Destination& destination) const {
    const auto& [results, owners, symbols] = destination;
    const std::vector<c10::IValue> leaves = flattened(std::move(returns));
    for (const c10::IValue& leaf : leaves) {
      await(leaf, *spec);
    }
    if (leaves.size() != spec->returns.size()) {
      throw std::runtime_error(concat("it gave ", leaves.size(), " values where ",
                                      spec->returns.size(), " were recorded"));
    }
    bind_symbols(*spec, leaves, symbols);
    for (size_t i = 0, result = 0; i < leaves.size(); ++i) {
      const ir::Return& recorded = spec->returns[i];
      if (recorded.kind == Kind::Fresh) {
        const at::Tensor tensor = leaves[i].isTensor() ? leaves[i].toTensor() : at::Tensor();
        deliver(tensor, results[result], spec->results[result]);
        if (results[result] == nullptr && !owners.empty()) {
          owners[result] = hand_over(tensor, spec->results[result]);
        }
        ++result;
      } else if (recorded.kind == Kind::Expected && !is_expected(leaves[i], recorded.expected)) {
        throw std::runtime_error(
            concat("it gave ", leaves[i], ", which is not the recorded value"));
      }
    }
  }

  void call(const Tensors& tensors, const Destination& destination) {
    const Pointers results = destination.results;
    if (try_out_form(tensors, results)) {
      return;
    }
    const c10::AutoGradMode grad_mode(wants_grad_mode);
    Stack stack = arguments.stack(tensors);
    if (spec->randomness == ir::Randomness::State) {
      deliver(draw(stack, tensors.back()), results.back(), spec->results.back());
    } else {
      invoke(stack);
    }
    deliver_returns(std::move(stack), destination);
    for (size_t result = first_mutated; const int operand : spec->mutated) {
      deliver(tensors[operand], results[result], spec->results[result]);
      ++result;
    }
  }

  std::optional<std::string> run(Pointers operands, const Destination& destination) {
    STOKER_ASSERT(operands.size() == operand_types.size() &&
                      destination.results.size() == spec->results.size(),
                  spec->name);
    const PlainDispatch plain;
    const WarningLog warnings(is_aten ? WarningLog::kMute : WarningLog::kPassOn);
    const Tensors tensors = lend(operands, destination.results);
    std::optional<std::string> failure;
    try {
      call(tensors, destination);
    } catch (const SpecialSize& size) {
      failure = size.what();
    } catch (const c10::Error& error) {
      failure = concat(spec->name, " failed: ", error.what_without_backtrace());
    } catch (const std::exception& error) {
      failure = concat(spec->name, " failed: ", error.what());
    }
    if (!is_aten) {
      take_back(tensors, operands);
    }
    return failure;
  }

  const ir::CallRef spec;
  const std::vector<ir::Type> operand_types;
  const ir::Device device;
  const c10::OperatorHandle op;
  const BoxedArguments arguments;
  const bool is_aten;
  const bool is_custom;
  const std::optional<GeneratorForm> generator_form;
  const size_t first_mutated;
  const bool wants_grad_mode;
  const std::optional<c10::OperatorHandle> out_form;
  std::atomic<bool> out_form_works;
  std::atomic<Retention> retention;
};

AtenCall::AtenCall(ir::CallRef spec, std::vector<ir::Type> operand_types)
    : impl_(std::make_unique<Impl>(std::move(spec), std::move(operand_types))) {}
AtenCall::AtenCall(AtenCall&&) noexcept = default;
AtenCall& AtenCall::operator=(AtenCall&&) noexcept = default;
AtenCall::~AtenCall() = default;

std::optional<std::string> AtenCall::run(Pointers operands, Pointers results, Owners owners) const {
  return impl_->run(operands, {results, owners});
}

std::optional<std::string> AtenCall::define(Pointers operands, Owners owners,
                                            std::span<int64_t> symbols) const {
  c10::SmallVector<void*, 4> results(owners.size());
  for (size_t i = impl_->first_mutated; i < owners.size(); ++i) {
    owners[i] = allocate_memory(impl_->spec->results[i]);
    results[i] = owners[i].get();
  }
  return impl_->run(operands, {results, owners, symbols});
}

}  // namespace stoker::runtime
