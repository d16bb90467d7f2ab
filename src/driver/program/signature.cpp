#include "driver/program/signature.h"

#include <algorithm>

#include "capture/roots.h"
#include "runtime/aten_types.h"
#include "runtime/devices.h"
#include "support/check.h"

namespace stoker::driver {
namespace {

using capture::label;
using capture::Root;
using capture::Wiring;
using runtime::byte_offset;

/// Returns false. The text is built only if someone asked for it, since misses can be frequent.
template <class Explain>
bool miss(std::string* reason, const Explain& explain) {
  if (reason != nullptr) {
    *reason = explain();
  }
  return false;
}

int64_t value_at(const capture::SizeSite& site, const at::Tensor& tensor) {
  using enum capture::SizeSite::Kind;
  return site.kind == Number   ? *tensor.const_data_ptr<int64_t>()
         : site.kind == Stride ? tensor.stride(site.index)
                               : tensor.size(site.index);
}

bool is_bound(ir::Size size, ir::SymbolValues symbols) {
  return std::ranges::all_of(ir::symbols_in(size),
                             [&](int symbol) { return symbols[symbol] != 0; });
}

}  // namespace

Signature::Signature(const capture::Trace& trace, std::vector<Wiring::Memory> memory,
                     const ir::Guards& guards)
    : symbols_(trace.symbols),
      roots_(trace.roots),
      memory_(std::move(memory)),
      argument_roots_(trace.arguments),
      devices_(trace.devices),
      current_devices_(trace.current_devices),
      made_arguments_(trace.made_arguments),
      guards_grads_(trace.guards_grads),
      guards_hooks_(trace.ran_backward),
      writes_(std::ranges::any_of(memory_, &Wiring::Memory::written)) {
  for (int i = 0; i < std::ssize(roots_); ++i) {
    Root& root = roots_[i];
    if (root.source == Root::Source::Argument) {
      argument_roots_[root.index] = i;
    } else if (root.source == Root::Source::State && root.guarded && !root.same_as) {
      state_.push_back(root.tensor._unsafe_get_target());
    }
    if (root.source != Root::Source::State) {
      root.tensor.reset();
    }
  }
  std::ranges::sort(state_);
  for (const ir::Guard& guard : guards) {
    (symbols_.is_known_early(guard.size) ? guards_ : checks_).push_back(guard);
  }
}

bool Signature::rules_out(std::span<const at::Tensor> arguments) const {
  if (arguments.size() + made_arguments_ != argument_roots_.size()) {
    return false;
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::optional<int> root = argument_roots_[i];
    if (root && arguments[i].defined() && roots_[*root].guarded &&
        !roots_[*root].facts.may_match(*arguments[i].unsafeGetTensorImpl())) {
      return true;
    }
  }
  return false;
}

bool Signature::bind(std::span<const at::Tensor> arguments, BoundTensors& bound,
                     std::string* reason) const {
  if (arguments.size() != argument_roots_.size()) {
    return miss(reason, [&] {
      return concat("the number of tensor arguments changed from ", argument_roots_.size(), " to ",
                    arguments.size());
    });
  }
  return bind_roots(arguments, bound, reason) && check_current_devices(reason) &&
         check_identities(bound, reason) && bind_memory(bound, reason) &&
         (!writes_ || (check_overlaps(bound, ir::Device::Cpu, reason) &&
                       std::ranges::all_of(devices_, [&](ir::Device device) {
                         return check_overlaps(bound, device, reason);
                       })));
}

bool Signature::fits_so_far(std::span<const at::Tensor> arguments, std::string* reason) const {
  BoundTensors bound;
  return arguments.size() <= argument_roots_.size() && bind_roots(arguments, bound, reason);
}

std::optional<int64_t> Signature::value_of(ir::Size size,
                                           std::span<const at::Tensor> arguments) const {
  BoundTensors bound;
  return bind_symbols(arguments, bound, nullptr) && check_guards(bound, nullptr) &&
                 is_bound(size, bound.symbols)
             ? std::optional(size.at(bound.symbols))
             : std::nullopt;
}

/// Symbols that come from later arguments, or from the run, are left at 0.
bool Signature::bind_symbols(std::span<const at::Tensor> arguments, BoundTensors& bound,
                             std::string* reason) const {
  using enum capture::SizeSite::Kind;
  bound.symbols.resize(symbols_.inherited);
  for (const capture::SizeSite& site : std::span(symbols_.sites).subspan(symbols_.inherited)) {
    int64_t& value = bound.symbols.emplace_back(0);
    if (site.kind == Count || site.owner >= arguments.size()) {
      continue;
    }
    const int root = argument_roots_[site.owner].value();
    const at::Tensor& tensor = arguments[site.owner];
    const capture::TensorFacts& facts = roots_[root].facts;
    if (!tensor.defined() || !facts.may_match(*tensor.unsafeGetTensorImpl())) {
      return miss(reason, [&] {
        return concat(label(roots_, root), ": ",
                      tensor.defined() ? facts.difference(tensor) : "it is no longer defined");
      });
    }
    value =
        site.part ? value_at(site, runtime::parts_of(tensor)[*site.part]) : value_at(site, tensor);
    if (value < 2) {
      return miss(reason, [&] { return concat(to_text(site), " is now ", value); });
    }
  }
  return true;
}

bool Signature::check_guards(const BoundTensors& bound, std::string* reason) const {
  for (const ir::Guard& guard : guards_) {
    if (!guard.holds(bound.symbols) && is_bound(guard.size, bound.symbols)) {
      return miss(reason, [&] {
        std::string text = concat("the program needs ", ir::to_text(guard));
        for (const int symbol : ir::symbols_in(guard.size)) {
          text += concat(", and ", ir::Size::symbol(symbol), ", ", to_text(symbols_.sites[symbol]),
                         ", is now ", bound.symbols[symbol]);
        }
        return text;
      });
    }
  }
  return true;
}

bool Signature::is_apart_from(std::span<const HostMemory> memory, const BoundTensors& bound) const {
  return std::ranges::all_of(memory, [&](const HostMemory& host) {
    for (size_t i = 0; i < memory_.size(); ++i) {
      const auto* begin = static_cast<const std::byte*>(bound.memory[i]);
      if ((host.is_written || memory_[i].written) && memory_[i].device.is_cpu() &&
          std::less()(begin, host.end) &&
          std::less()(host.begin, begin + memory_[i].bytes.at(bound.symbols))) {
        return false;
      }
    }
    return true;
  });
}

bool Signature::bind_roots(std::span<const at::Tensor> arguments, BoundTensors& bound,
                           std::string* reason) const {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::optional<int> root = argument_roots_[i];
    if (root ? roots_[*root].guarded && !arguments[i].defined() : arguments[i].defined()) {
      return miss(reason, [&] {
        return concat("tensor argument ", i, arguments[i].defined() ? " is now" : " is no longer",
                      " defined");
      });
    }
  }
  if (!symbols_.empty() &&
      !(bind_symbols(arguments, bound, reason) && check_guards(bound, reason))) {
    return false;
  }
  bound.roots.resize(roots_.size());
  for (int i = 0; i < std::ssize(roots_); ++i) {
    const Root& root = roots_[i];
    const Root& owner = capture::origin_of(roots_, i);
    if (!root.guarded ||
        (owner.source == Root::Source::Argument && owner.index >= std::ssize(arguments))) {
      continue;
    }
    at::Tensor& tensor = bound.roots[i];
    switch (root.source) {
      case Root::Source::Argument:
        tensor = arguments[root.index];
        break;
      case Root::Source::State:
        tensor = capture::lock(root.tensor);
        break;
      case Root::Source::Grad:
        tensor = bound.roots[root.index].unsafeGetTensorImpl()->grad();
        break;
      case Root::Source::Part:
        tensor = runtime::parts_of(bound.roots[root.index])[root.part];
        break;
    }
    if (!tensor.defined()) {
      return miss(reason, [&] { return label(roots_, i) + " no longer exists"; });
    }
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (!root.facts.matches(impl, bound.symbols)) {
      const ir::SizeScope scope(bound.symbols);
      return miss(reason,
                  [&] { return concat(label(roots_, i), ": ", root.facts.difference(tensor)); });
    }
    if (guards_grads_ && root.source != Root::Source::Grad && !root.same_as &&
        impl.grad().defined() != root.grad.has_value()) {
      return miss(reason, [&] {
        return concat(label(roots_, i), root.grad ? " no longer has" : " now has", " a gradient");
      });
    }
    if (guards_hooks_ && root.facts.requires_grad &&
        capture::count_gradient_hooks(tensor) != root.facts.hooks) {
      return miss(reason, [&] { return "the gradient hooks changed on " + label(roots_, i); });
    }
  }
  return true;
}

bool Signature::check_current_devices(std::string* reason) const {
  for (const ir::Device recorded : current_devices_) {
    if (const ir::Device now = runtime::current_device(recorded.type); now != recorded) {
      return miss(reason, [&] {
        return concat("the current device changed from ", c10::Device(recorded), " to ",
                      c10::Device(now));
      });
    }
  }
  return true;
}

bool Signature::check_identities(const BoundTensors& bound, std::string* reason) const {
  c10::SmallVector<const c10::TensorImpl*, 16> distinct;
  for (int i = 0; i < std::ssize(roots_); ++i) {
    const Root& root = roots_[i];
    if (!root.guarded) {
      continue;
    }
    if (root.same_as) {
      if (roots_[*root.same_as].guarded && !bound.roots[i].is_same(bound.roots[*root.same_as])) {
        return miss(reason, [&] {
          return concat(label(roots_, i), " is no longer ", label(roots_, *root.same_as));
        });
      }
    } else if (root.source == Root::Source::Argument) {
      distinct.push_back(bound.roots[i].unsafeGetTensorImpl());
      if (std::ranges::binary_search(state_, distinct.back())) {
        return miss(reason, [&] {
          return label(roots_, i) + " is now a tensor that the function also captures";
        });
      }
    }
  }
  std::ranges::sort(distinct);
  if (std::ranges::adjacent_find(distinct) != distinct.end()) {
    return miss(reason, [] { return "one tensor is now passed twice"; });
  }
  return true;
}

bool Signature::bind_memory(BoundTensors& bound, std::string* reason) const {
  bound.memory.clear();
  for (const Wiring::Memory& memory : memory_) {
    const int anchor = memory.roots.front().first;
    const c10::TensorImpl& first = *bound.roots[anchor].unsafeGetTensorImpl();
    const c10::Storage& storage = first.storage();
    const int64_t start = byte_offset(first) - memory.roots.front().second;
    if (start < 0 || (memory.pinned && start != 0) ||
        start + memory.bytes.at(bound.symbols) > static_cast<int64_t>(storage.nbytes())) {
      return miss(reason, [&] { return label(roots_, anchor) + " lies elsewhere in its storage"; });
    }
    for (const auto& [root, distance] : std::span(memory.roots).subspan(1)) {
      const c10::TensorImpl& other = *bound.roots[root].unsafeGetTensorImpl();
      if (!other.unsafe_storage().is_alias_of(storage) || byte_offset(other) != start + distance) {
        return miss(reason, [&, root = root] {
          return concat(label(roots_, root), " no longer overlaps ", label(roots_, anchor),
                        " as it did");
        });
      }
    }
    // Asking for mutable data would copy a storage that is shared lazily.
    void* data = memory.written ? storage.mutable_data() : const_cast<void*>(storage.data());
    bound.memory.push_back(static_cast<std::byte*>(data) + start);
  }
  return true;
}

/// Stretches that are only read may come to overlap without harm.
bool Signature::check_overlaps(const BoundTensors& bound, ir::Device device,
                               std::string* reason) const {
  c10::SmallVector<std::pair<uintptr_t, int>, 64> starts;
  for (int i = 0; i < std::ssize(memory_); ++i) {
    if (memory_[i].device == device) {
      starts.emplace_back(reinterpret_cast<uintptr_t>(bound.memory[i]), i);
    }
  }
  std::ranges::sort(starts);
  uintptr_t end_of_any = 0;
  uintptr_t end_of_written = 0;
  for (const auto& [start, index] : starts) {
    const Wiring::Memory& memory = memory_[index];
    if (start < (memory.written ? end_of_any : end_of_written)) {
      return miss(reason, [&] {
        return label(roots_, memory.roots.front().first) + " now overlaps another input";
      });
    }
    end_of_any = std::max<uintptr_t>(end_of_any, start + memory.bytes.at(bound.symbols));
    if (memory.written) {
      end_of_written = start + memory.bytes.at(bound.symbols);
    }
  }
  return true;
}

}  // namespace stoker::driver
