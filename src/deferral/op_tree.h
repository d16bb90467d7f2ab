#pragma once

// The recordings of a function. Each path from the root is a sequence of ops that some call ran,
// starting from a moment when nothing was pending.

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "deferral/op_key.h"
#include "driver/host/size_pattern.h"

namespace stoker::deferral {

struct Shortcut;

/// A list that any thread may read while one adds to it.
template <class Item>
class Link {
 public:
  Link() = default;
  /// For an item that is in no list yet.
  Link(Link&& /*other*/) noexcept {}

  const Item* get() const { return item_.load(std::memory_order_acquire); }
  void set(const Item* item) const { item_.store(item, std::memory_order_release); }

 private:
  mutable std::atomic<const Item*> item_ = nullptr;
};

/// Any thread may set it.
using Flag = std::unique_ptr<std::atomic<bool>>;
inline Flag make_flag() { return std::make_unique<std::atomic<bool>>(false); }

/// One op of a recording. Its tensors are *slots*, numbered along its path: the memory that the ops
/// found, and the results that they made. Its numbers that may vary are numbered in the same way,
/// and so are the symbols in its sizes. See Note [Steps for any size].
struct Step {
  struct Operand {
    Place place;
    int slot;
    ir::Type type;
    /// In elements, from the start of the slot.
    ir::Size offset;
    bool is_written;
  };
  /// An argument that is a symbolic size.
  struct Integer {
    Place place;
    ir::Size size;
  };
  struct Scalar {
    Place place;
    Number first_value;
    bool is_wrapped;
    /// Whether a recording has seen another.
    Flag varies = make_flag();
  };
  struct Made {
    Place place;
    ir::Type type;
    ir::Size bytes;
  };
  /// A result that is one of the arguments.
  struct Passed {
    int result;
    int argument;
  };

  /// Null if no recording goes on with this call. `values` has those of the path's symbols, and is
  /// given those that the child adds.
  const Step* child_for(const OpKey& key, ir::Dims& values) const;
  /// For a call that none goes on with: whether calls like it have differed too often to learn it.
  bool keeps_changing(const OpKey& key) const;
  /// Completes "it ...", for a call that no recording goes on with.
  std::string departure_of(const OpKey& key) const;
  /// From the first step after `start`, or after the root, to this one.
  std::vector<const Step*> path(const Step* start = nullptr) const;

  int first_made_slot() const { return slots - static_cast<int>(made.size()); }
  int first_number() const { return numbers - static_cast<int>(scalars.size()); }

  std::vector<uint64_t> words;
  std::vector<uint64_t> constants;
  driver::SizePattern sizes;
  Link<Step> first_child;
  Link<Step> next_sibling;
  Link<Shortcut> first_shortcut;

  /// Unique in the process.
  uint64_t id = 0;
  /// Hashes of the form of its own call, with where its slots and numbers are, and of the forms of
  /// all the calls on its path.
  uint64_t own_form = 0;
  uint64_t form = 0;
  /// Of those that it was learnt at.
  uint64_t hash_of_sizes = 0;
  const Step* parent = nullptr;
  /// How many steps, slots, numbers and symbols its path has, with its own.
  int depth = 0;
  int slots = 0;
  int numbers = 0;
  int symbols = 0;

  const Operation* operation = nullptr;
  /// Its results cannot be foreseen. Such a step ends its path, and has none of what follows.
  bool runs_alone = false;
  /// Once it has, it runs on its own too, so that its next error comes in time.
  Flag has_failed = make_flag();
  bool grad_mode = false;
  bool is_in_backward = false;
  /// Both have undefined tensors in the places that the next four fill.
  Stack arguments;
  Stack results;
  std::vector<Operand> operands;
  std::vector<Scalar> scalars;
  std::vector<Made> made;
  std::vector<Passed> passed;
  std::vector<Integer> integers;
};

/// A segment that added to the tree, whose sizes later ones compare with theirs.
struct Sample {
  std::vector<const Step*> path;
  ir::Dims values;
  /// Tells the calls of the function apart.
  uint64_t call = 0;
};
using Samples = std::vector<std::shared_ptr<const Sample>>;

/// Of a step's tensor, for these values of the symbols.
inline ir::Type evaluated(const ir::Type& type, ir::SymbolValues values) {
  return {type.dtype, type.sizes.at(values), type.strides.at(values), type.device};
}

/// Appends the values to the stack, with lists of their own.
void push_copies(Stack& stack, c10::ArrayRef<c10::IValue> values);
void put(std::span<c10::IValue> values, Place place, c10::IValue value);

/// Safe to use from several threads. No step is ever taken out.
class OpTree {
 public:
  explicit OpTree(bool takes_symbols) : takes_symbols_(takes_symbols) {}

  const Step& root() const { return root_; }
  int64_t size() const { return size_; }
  bool takes_symbols() const { return takes_symbols_; }

  /// `step` is the call `key`, after `parent`. Returns the step that the tree has for that, and
  /// leaves the values of its symbols in `values`.
  const Step& add(const Step& parent, const OpKey& key, Step step, ir::Dims& values);
  void add(const Step& start, std::shared_ptr<Shortcut> shortcut);
  void add(Sample sample);
  /// The latest that have a step of this form.
  Samples samples_of(uint64_t form);

 private:
  const bool takes_symbols_;
  Step root_;
  std::atomic<int64_t> size_ = 0;
  std::mutex mutex_;
  std::deque<Step> steps_;
  std::vector<std::shared_ptr<const Shortcut>> shortcuts_;
  std::unordered_map<uint64_t, Samples> samples_;
};

}  // namespace stoker::deferral
