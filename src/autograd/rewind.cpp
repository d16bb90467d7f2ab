#include "autograd/rewind.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <mutex>
#include <ranges>

#include "capture/roots.h"
#include "driver/aliases.h"

namespace stoker::autograd {
namespace {

/// Running statistics and the like fit many times over. Beyond it, the copy would cost every call
/// more than the rare rerun is worth.
constexpr int64_t kMostBytesKept = int64_t{4} << 20;
/// A custom backward may update a counter or a scale that the forward only reads. Which one is not
/// known before it has been recorded, so all such inputs up to this size are kept. So are those of
/// a forward with no backward program yet, whose first pass is a rerun.
constexpr int64_t kMostBytesOfABuffer = int64_t{16} << 10;
constexpr int64_t kBlocksSampled = 16;
constexpr int64_t kBytesOfABlock = 64;

runtime::GeneratorState state_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return runtime::GeneratorState::of(generator);
}

void set_state(at::Generator generator, const runtime::GeneratorState& state) {
  const std::scoped_lock lock(generator.mutex());
  state.install(generator);
}

bool is_buffer(const capture::Wiring::Memory& memory, const at::Tensor& tensor) {
  return memory.bytes <= kMostBytesOfABuffer && !tensor.requires_grad();
}

uint64_t hash_block(const std::byte* start, int64_t bytes) {
  std::array<uint64_t, kBytesOfABlock / sizeof(uint64_t)> words{};
  std::memcpy(words.data(), start, bytes);
  uint64_t hash = 0;
  for (const uint64_t word : words) {
    hash = std::rotl(hash, 7) + word;
  }
  return hash;
}

/// Writes nothing where nothing has changed, since the memory may be read-only.
void overwrite(const at::Tensor& tensor, const std::vector<std::byte>& bytes, int64_t version) {
  if (!std::equal(bytes.begin(), bytes.end(),
                  static_cast<const std::byte*>(tensor.const_data_ptr()))) {
    std::ranges::copy(bytes, static_cast<std::byte*>(tensor.mutable_data_ptr()));
  }
  driver::set_version(tensor, version);
}

/// Whether to keep an input whatever else is kept, and even if the forward only reads it.
bool must_keep(const driver::Variant& variant, const capture::Wiring::Memory& memory,
               const driver::Frame& frame) {
  const driver::Boundary& boundary = variant.boundary.value();
  const int root = memory.roots.front().first;
  const at::Tensor& tensor = frame.roots[root];
  const auto is_this = [&](int position) {
    return variant.program.results()[boundary.results[position]].is_root == root;
  };
  // The first backward of a forward that overwrites an argument is a rerun, which must not fail.
  const bool rerun_is_due = variant.backwards.empty() && !boundary.overwritten.empty();
  return std::ranges::any_of(boundary.overwritten, is_this) ||
         (rerun_is_due && !(tensor.requires_grad() && tensor.is_leaf())) ||
         ((boundary.has_host_code || variant.backwards.empty()) && is_buffer(memory, tensor));
}

}  // namespace

int64_t version_of(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
}

uint64_t sample_of(const capture::Wiring::Memory& memory, const at::Tensor& root) {
  if (!root.defined() || !root.has_storage()) {
    return 0;
  }
  // An assignment to `.data` may have given the root less memory.
  const c10::Storage& storage = root.storage();
  const int64_t first = (root.storage_offset() * root.element_size()) - memory.roots.front().second;
  if (first < 0 || std::cmp_greater(first + memory.bytes, storage.nbytes())) {
    return 0;
  }
  const std::byte* start = static_cast<const std::byte*>(storage.data()) + first;
  const int64_t step = std::max(kBytesOfABlock, memory.bytes / kBlocksSampled);
  uint64_t hash = 0;
  int64_t offset = 0;
  for (; offset + kBytesOfABlock <= memory.bytes; offset += step) {
    hash = c10::twang_mix64(hash) + hash_block(start + offset, kBytesOfABlock);
  }
  return offset < memory.bytes
             ? c10::twang_mix64(hash) + hash_block(start + offset, memory.bytes - offset)
             : hash;
}

StartingState::StartingState(const driver::Variant& variant, const driver::Frame& frame) {
  const driver::Program& program = variant.program;
  const auto memory = program.signature().memory();
  int64_t bytes = 0;
  for (size_t i = 0; i < memory.size() && is_whole_; ++i) {
    const bool is_required = must_keep(variant, memory[i], frame);
    if (memory[i].written && !is_required) {
      bytes += memory[i].bytes;
      is_whole_ = bytes <= kMostBytesKept;
    }
    if (is_whole_ && (memory[i].written || is_required)) {
      const at::Tensor tensor = program.memory_tensor(frame, i).tensor_data();
      memory_.push_back({i, tensor, capture::copy_span(tensor), version_of(tensor)});
    }
  }
  for (const capture::Store& store : program.stores()) {
    if (store.field == capture::Store::Field::RootData) {
      rebound_.push_back({frame.roots[store.target], frame.roots[store.target].tensor_data()});
    }
  }
}

const at::Tensor& StartingState::data_of(const at::Tensor& root) const {
  const auto found = std::ranges::find_if(
      rebound_, [&](const Rebound& rebound) { return rebound.tensor.is_same(root); });
  return found == rebound_.end() ? root : found->data;
}

bool StartingState::covers(size_t stretch) const {
  return std::ranges::count(memory_, stretch, &Memory::stretch) > 0;
}

void StartingState::note_draws(const driver::Variant& variant) {
  generators_ = variant.program.generators();
  if (!generators_.empty()) {
    draws_ = driver::GeneratorLoan::take_last();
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
    memory_.push_back({stretch, tensor, capture::copy_span(tensor), version_of(tensor)});
  }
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
  if (generators == Generators::Private && !start.generators_.empty()) {
    private_.emplace();
  }
  for (size_t i = 0; i < start.generators_.size(); ++i) {
    const at::Generator& shared = start.generators_[i];
    generators_.push_back(private_ ? private_->add(shared) : shared);
    if (!private_) {
      states_.push_back(state_of(shared));
    }
    set_state(generators_.back(), start.draws_.at(i).before);
  }
}

DrawRewind::~DrawRewind() {
  for (size_t i = 0; i < states_.size(); ++i) {
    set_state(generators_[i], states_[i]);
  }
}

bool DrawRewind::matches_replay() const {
  for (size_t i = 0; i < generators_.size(); ++i) {
    if (state_of(generators_[i]) != start_.draws_[i].after()) {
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
    const at::Tensor& root = roots[stretch.roots.front().first];
    if (!root.defined() || is_buffer(stretch, root)) {
      continue;
    }
    if (stretch.written) {
      bytes_written_ += stretch.bytes;
    } else {
      inputs_.push_back({&stretch, version_of(root), sample_of(stretch, root)});
    }
  }
}

bool RerunForecast::would_fail(std::span<const at::Tensor> roots) const {
  return bytes_written_ > kMostBytesKept || std::ranges::any_of(inputs_, [&](const Input& input) {
           const at::Tensor& root = roots[input.memory->roots.front().first];
           return version_of(root) != input.version ||
                  sample_of(*input.memory, root) != input.sample;
         });
}

}  // namespace stoker::autograd
