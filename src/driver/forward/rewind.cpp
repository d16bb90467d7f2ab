#include "driver/forward/rewind.h"

#include <algorithm>
#include <mutex>
#include <ranges>

#include "capture/roots.h"
#include "driver/program/aliases.h"
#include "runtime/aten_types.h"

namespace stoker::driver {
namespace {

using capture::MemoryWatch;
using runtime::byte_offset;

/// Running statistics and the like fit many times over. Beyond it, the copy would cost every call
/// more than the rare rerun is worth.
constexpr int64_t kMostBytesKept = int64_t{4} << 20;
/// A custom backward may update a counter or a scale that the forward only reads. Which one is not
/// known before it has been recorded, so all such inputs up to this size are kept. So are those of
/// a forward with no backward program yet, whose first pass is a rerun.
constexpr int64_t kMostBytesOfABuffer = int64_t{16} << 10;

void install_state(at::Generator generator, const runtime::GeneratorState& state) {
  const std::scoped_lock lock(generator.mutex());
  state.install(generator);
}

bool is_buffer(const capture::Wiring::Memory& memory, const at::Tensor& tensor) {
  return memory.bytes <= kMostBytesOfABuffer && !tensor.requires_grad();
}

/// `root` is the stretch's first.
capture::ByteRange range_of(const capture::Wiring::Memory& memory, const at::Tensor& root) {
  return {byte_offset(root) - memory.roots.front().second, memory.bytes};
}

/// The range counts from the root's first element.
uint64_t sample_around(const at::Tensor& root, capture::ByteRange range) {
  return root.defined() && root.has_storage()
             ? capture::sample_of(root.storage(), {byte_offset(root) + range.offset, range.size})
             : 0;
}

/// Writes nothing where nothing has changed, since the memory may be read-only.
void overwrite(const at::Tensor& tensor, const capture::ByteCopy& copy, int64_t version) {
  if (const capture::ByteSpan bytes = copy.bytes();
      !same_bytes(bytes, capture::ByteSpan::of(tensor))) {
    runtime::copy_memory(tensor.mutable_data_ptr(), bytes.device, bytes.data, bytes.device,
                         bytes.size);
  }
  set_version(tensor, version);
}

/// Whether the stretch is that of an argument to which an in-place op gives a new history.
bool is_overwritten(const Boundary& boundary, std::span<const capture::Result> results,
                    const capture::Wiring::Memory& memory) {
  return std::ranges::any_of(boundary.overwritten, [&](int position) {
    return results[boundary.results[position]].is_root == memory.roots.front().first;
  });
}

/// Whether it runs a backward pass, and writes to parameters or to their gradients.
bool is_a_step(const Capture& capture) {
  const auto trains = [&](const capture::Wiring::Memory& memory) {
    const capture::Root& root = capture.trace.roots[memory.roots.front().first];
    return memory.written &&
           (root.facts.requires_grad || root.source == capture::Root::Source::Grad);
  };
  return capture.trace.ran_backward && std::ranges::any_of(capture.wiring.memory, trains);
}

/// Whether to keep an input whatever else is kept, and even if the forward only reads it.
bool must_keep(const Variant& variant, const capture::Wiring::Memory& memory,
               const BoundTensors& bound) {
  const Boundary& boundary = variant.boundary.value();
  const at::Tensor& tensor = bound.roots[memory.roots.front().first];
  // The first backward of a forward that overwrites an argument is a rerun, which must not fail.
  const bool rerun_is_due = variant.backwards.empty() && !boundary.overwritten.empty();
  return is_overwritten(boundary, variant.program.results(), memory) ||
         (rerun_is_due && !(tensor.requires_grad() && tensor.is_leaf())) ||
         ((boundary.has_host_code || variant.backwards.empty()) && is_buffer(memory, tensor));
}

}  // namespace

int64_t version_of(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
}

std::optional<capture::Refusal> overwrite_refusal(const Capture& capture) {
  // What a step returns is logged, whether or not it still has a graph.
  if (!capture.boundary || is_a_step(capture)) {
    return std::nullopt;
  }
  int64_t bytes = 0;
  for (const capture::Wiring::Memory& memory : capture.wiring.memory) {
    const bool is_always_kept = is_overwritten(*capture.boundary, capture.trace.results, memory);
    bytes += memory.written && !is_always_kept ? memory.bytes.hint() : 0;
  }
  if (bytes <= kMostBytesKept) {
    return std::nullopt;
  }
  return {{.cause = "it writes to large inputs in place, so a backward pass could not run it again",
           .remedy = "Write to them outside it, or put the backward pass inside it."}};
}

bool can_afford_watches(const Variant& variant, const BoundTensors& bound) {
  int64_t bytes = 0;
  for (const capture::Wiring::Memory& memory : variant.program.signature().memory()) {
    if (!memory.written &&
        MemoryWatch::must_hash(bound.roots[memory.roots.front().first].storage())) {
      bytes += memory.bytes;
    }
  }
  return bytes <= kMostBytesKept || 2 * bytes <= variant.outline->bytes;
}

StartingState::StartingState(const Variant& variant, const BoundTensors& bound)
    : variant_(&variant) {
  const Program& program = variant.program;
  const auto memory = program.signature().memory();
  int64_t bytes = 0;
  for (size_t i = 0; i < memory.size() && is_whole_; ++i) {
    const bool is_required = must_keep(variant, memory[i], bound);
    if (memory[i].written && !is_required) {
      bytes += memory[i].bytes;
      is_whole_ = bytes <= kMostBytesKept;
    }
    if (is_whole_ && (memory[i].written || is_required)) {
      const at::Tensor tensor = program.memory_tensor(bound, i).tensor_data();
      memory_.push_back({i, tensor, {}, version_of(tensor)});
    }
  }
  take_copies(memory_);
  for (const capture::Assignment& assignment : program.assignments()) {
    if (assignment.field == capture::Assignment::Field::RootData) {
      rebound_.push_back(
          {bound.roots[assignment.target], bound.roots[assignment.target].tensor_data()});
    }
  }
}

void StartingState::take_copies(std::vector<Memory>& memory) {
  c10::SmallVector<capture::ByteSpan, 16> spans;
  for (const Memory& stretch : memory) {
    spans.push_back(capture::ByteSpan::of(stretch.tensor));
  }
  for (auto next = memory.begin(); capture::ByteCopy& copy : capture::ByteCopy::of_each(spans)) {
    (next++)->bytes = std::move(copy);
  }
}

void StartingState::watch_inputs(const BoundTensors& bound, bool keeps_copies) {
  const auto memory = signature().memory();
  keeps_copies_ = keeps_copies;
  inputs_.reserve(memory.size());
  int64_t bytes_shared = 0;
  for (size_t i = 0; i < memory.size(); ++i) {
    if (memory[i].written || memory[i].bytes == 0) {
      continue;
    }
    const at::Tensor& root = bound.roots[memory[i].roots.front().first];
    // Shared memory is copied on each call, and other memory on each update that the call outlives.
    const bool is_shared = MemoryWatch::must_hash(root.storage());
    const bool is_cheap = is_shared
                              ? bytes_shared + memory[i].bytes <= kMostBytesKept
                              : !variant_->is_updated[i] || memory[i].bytes <= kMostBytesOfABuffer;
    bytes_shared += is_shared && is_cheap ? memory[i].bytes.hint() : 0;
    using enum MemoryWatch::Keeps;
    inputs_.push_back(
        {i,
         {root.storage(), range_of(memory[i], root), keeps_copies && is_cheap ? Copy : Hash},
         root.storage()});
  }
}

void StartingState::weaken_watches() {
  for (Input& input : inputs_) {
    input.watch.weaken();
    input.storage = {};
  }
}

bool StartingState::is_rebound(const Input& input, int root, int64_t distance,
                               const at::Tensor& tensor) const {
  const auto is_this = [&](const Rebound& rebound) { return rebound.tensor.is_same(tensor); };
  return tensor.defined() && std::ranges::none_of(rebound_, is_this) &&
         !(input.watch.is_on(tensor.storage()) &&
           byte_offset(tensor) == input.watch.range().offset + distance &&
           tensor.sizes() == c10::IntArrayRef(signature().roots()[root].facts.sizes.hints()) &&
           tensor.strides() == c10::IntArrayRef(signature().roots()[root].facts.strides.hints()));
}

bool StartingState::has_changed(std::span<const int> roots, RootLookup root_at) const {
  for (const Input& input : inputs_) {
    const bool is_exposed = input.watch.is_exposed();
    for (const auto& [root, distance] : signature().memory()[input.stretch].roots) {
      const bool is_moved = is_rebound(input, root, distance, root_at(root));
      if ((is_exposed || is_moved) && std::ranges::count(roots, root) > 0 &&
          (is_moved || input.watch.has_changed())) {
        return true;
      }
    }
  }
  return false;
}

std::optional<int> StartingState::cover_changes(RootLookup root_at) {
  for (const Input& input : inputs_) {
    const auto& roots = signature().memory()[input.stretch].roots;
    const c10::Storage storage = input.watch.storage();
    const auto [offset, size] = input.watch.range();
    for (const auto& [root, distance] : roots) {
      if (const at::Tensor tensor = root_at(root); is_rebound(input, root, distance, tensor)) {
        if (!storage || !keeps_copies_) {
          return root;
        }
        rebound_.push_back(
            {tensor, tensor_on(storage, signature().roots()[root].region.type, offset + distance)});
      }
    }
    if (!covers(input.stretch) && input.watch.has_changed()) {
      const capture::ByteCopy* bytes = input.watch.copy();
      if (bytes == nullptr || std::cmp_less(storage.nbytes(), offset + size)) {
        return roots.front().first;
      }
      memory_.push_back(
          {input.stretch,
           tensor_on(storage, ir::Type::contiguous(ir::DType::U8, {size}, storage.device()),
                     offset),
           *bytes});
    }
  }
  return std::nullopt;
}

bool StartingState::cover_update(size_t stretch, const at::Tensor& root, int64_t version) {
  const auto input = std::ranges::find(inputs_, stretch, &Input::stretch);
  const capture::ByteCopy* bytes = input == inputs_.end() ? nullptr : input->watch.copy();
  if (bytes == nullptr) {
    return false;
  }
  const c10::Storage storage = input->watch.storage();
  const auto [offset, size] = input->watch.range();
  if (!storage || std::cmp_less(storage.nbytes(), offset + size)) {
    return false;
  }
  const at::Tensor alias =
      tensor_on(storage, ir::Type::contiguous(ir::DType::U8, {size}, storage.device()), offset);
  torch::autograd::impl::set_version_counter(alias, torch::autograd::impl::version_counter(root));
  memory_.push_back({stretch, alias, *bytes, version});
  return true;
}

void StartingState::note_updates(c10::function_ref<bool(int)> is_updated,
                                 bool keeps_copying) const {
  int64_t bytes = 0;
  for (const Input& input : inputs_) {
    if (input.watch.copy() != nullptr &&
        is_updated(signature().memory()[input.stretch].roots.front().first)) {
      if (keeps_copying) {
        bytes += input.watch.range().size;
      } else {
        variant_->is_updated[input.stretch] = true;
      }
    }
  }
  if (bytes > kMostBytesKept) {
    variant_->policy.note_loss();
  }
}

bool StartingState::covers(size_t stretch) const {
  return std::ranges::count(memory_, stretch, &Memory::stretch) > 0;
}

void StartingState::note_draws(const Variant& variant) {
  generators_ = variant.program.generators();
  if (!generators_.empty()) {
    draws_ = BorrowedGenerators::take_last();
  }
}

std::vector<at::Tensor> StartingState::aliases() const {
  std::vector<at::Tensor> tensors;
  std::ranges::transform(memory_, std::back_inserter(tensors), &Memory::tensor);
  return tensors;
}

Rewind::Rewind(const StartingState& start) {
  TORCH_CHECK(start.is_whole_,
              "stoker: this backward pass needs the compiled forward to run again eagerly, but the "
              "forward overwrote large inputs in place. Update them out of place, or do not "
              "compile it.");
  // Inputs may share a version counter, so all are read before any is set.
  for (const auto& [stretch, tensor, bytes, version] : start.memory_) {
    memory_.push_back({stretch, tensor, {}, version_of(tensor)});
  }
  StartingState::take_copies(memory_);
  for (const auto& [stretch, tensor, bytes, version] : start.memory_) {
    overwrite(tensor, bytes, version);
  }
  for (const auto& [tensor, data] : start.rebound_) {
    rebound_.push_back({tensor, tensor.tensor_data()});
    tensor.set_data(data);
  }
}

Rewind::~Rewind() {
  for (const auto& [tensor, data] : std::views::reverse(rebound_)) {
    tensor.set_data(data);
  }
  for (const auto& [stretch, tensor, bytes, version] : memory_) {
    overwrite(tensor, bytes, version);
  }
}

DrawRewind::DrawRewind(const StartingState& start, Generators generators) : start_(start) {
  for (size_t i = 0; i < start.generators_.size(); ++i) {
    const at::Generator& shared = start.generators_[i];
    if (generators == Generators::Private && shared.device().is_cpu()) {
      generators_.push_back((private_ ? *private_ : private_.emplace()).add(shared));
    } else {
      generators_.push_back(shared);
      shared_.emplace_back(shared, runtime::state_of(shared));
    }
    install_state(generators_.back(), start.draws_.at(i).before);
  }
}

DrawRewind::~DrawRewind() {
  for (const auto& [generator, state] : shared_) {
    install_state(generator, state);
  }
}

bool DrawRewind::matches_replay() const {
  for (size_t i = 0; i < generators_.size(); ++i) {
    const runtime::GeneratorState after(generators_[i].device().type(), start_.draws_[i].input);
    if (runtime::state_of(generators_[i]) != after) {
      return false;
    }
  }
  return !private_ || !private_->may_be_repeated();
}

void WeakMemory::add(const at::Tensor& alias) {
  aliases_.emplace_back(alias, alias.storage().getWeakStorageImpl());
  c10::TensorImpl* impl = alias.unsafeGetTensorImpl();
  impl->set_allow_tensor_metadata_change(true);
  impl->set_storage_keep_dtype(c10::Storage::create_legacy(at::kCPU));
}

bool WeakMemory::restore() {
  for (; !aliases_.empty(); aliases_.pop_back()) {
    c10::intrusive_ptr<c10::StorageImpl> storage = aliases_.back().second.lock();
    if (!storage) {
      return false;
    }
    aliases_.back().first.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  }
  return true;
}

RerunForecast::RerunForecast(std::span<const capture::Wiring::Memory> memory,
                             std::span<const at::Tensor> roots) {
  for (const capture::Wiring::Memory& stretch : memory) {
    const auto [index, distance] = stretch.roots.front();
    const at::Tensor& root = roots[index];
    if (!root.defined() || is_buffer(stretch, root)) {
      continue;
    }
    if (stretch.written) {
      bytes_written_ += stretch.bytes;
    } else {
      const capture::ByteRange range{-distance, stretch.bytes};
      inputs_.push_back({index, range, version_of(root), sample_around(root, range)});
    }
  }
}

bool RerunForecast::would_fail(std::span<const at::Tensor> roots) const {
  return bytes_written_ > kMostBytesKept || std::ranges::any_of(inputs_, [&](const Input& input) {
           const at::Tensor& root = roots[input.root];
           return version_of(root) != input.version ||
                  sample_around(root, input.range) != input.sample;
         });
}

}  // namespace stoker::driver
