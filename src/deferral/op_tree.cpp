#include "deferral/op_tree.h"

#include <algorithm>

#include "deferral/shortcut.h"
#include "driver/policy/policy.h"
#include "ir/traits.h"
#include "support/check.h"
#include "support/hash.h"

namespace stoker::deferral {
namespace {

/// Two exact ones, and formulas that a few more calls have corrected.
constexpr int kMostStepsOfAForm = 8;
constexpr size_t kMostSamplesOfAForm = 10;
/// A sample of this many steps takes about the memory of one step.
constexpr int64_t kSampledStepsInAStep = 64;

}  // namespace

const Step* Step::child_for(const OpKey& key, ir::Dims& values) const {
  const Step* child = first_child.get();
  for (; child != nullptr; child = child->next_sibling.get()) {
    if (std::ranges::equal(child->words, key.words) &&
        std::ranges::equal(child->constants, key.constants) &&
        child->sizes.matches(key.sizes, values)) {
      break;
    }
    values.resize(symbols);
  }
  return child;
}

bool Step::keeps_changing(const OpKey& key) const {
  const uint64_t wanted = hash_of(form, key.form());
  int alike = 0;
  c10::SmallVector<std::span<const uint64_t>, 8> others;
  for (const Step* child = first_child.get(); child != nullptr; child = child->next_sibling.get()) {
    alike += child->form == wanted ? 1 : 0;
    if (std::ranges::equal(child->words, key.words) &&
        std::ranges::none_of(others, [&](std::span<const uint64_t> constants) {
          return std::ranges::equal(constants, child->constants);
        })) {
      others.emplace_back(child->constants);
    }
  }
  return alike >= kMostStepsOfAForm ||
         (alike == 0 && driver::DeferralPolicy::keeps_changing(static_cast<int>(others.size())));
}

std::string Step::departure_of(const OpKey& key) const {
  const std::string_view name = ir::short_name(key.operation->name);
  const Step* like = first_child.get();
  while (like != nullptr && like->operation != key.operation) {
    like = like->next_sibling.get();
  }
  if (like != nullptr) {
    return concat("gave ", name,
                  !std::ranges::equal(like->words, key.words)          ? " other kinds of tensors"
                  : std::ranges::equal(like->constants, key.constants) ? " other sizes"
                                                                       : " other arguments",
                  " than before");
  }
  if (parent == nullptr) {
    return concat("began a new sequence of ops with ", name);
  }
  return concat("ran ", name, " after ", ir::short_name(operation->name), " for the first time");
}

std::vector<const Step*> Step::path(const Step* start) const {
  std::vector<const Step*> steps(depth - (start != nullptr ? start->depth : 0));
  const Step* step = this;
  for (auto place = steps.rbegin(); place != steps.rend(); ++place) {
    *place = std::exchange(step, step->parent);
  }
  return steps;
}

void push_copies(Stack& stack, c10::ArrayRef<c10::IValue> values) {
  for (const c10::IValue& value : values) {
    stack.push_back(value.isList() ? value.toList().copy() : value);
  }
}

void put(std::span<c10::IValue> values, Place place, c10::IValue value) {
  if (place.item < 0) {
    values[place.position] = std::move(value);
  } else {
    values[place.position].toList().set(place.item, std::move(value));
  }
}

const Step& OpTree::add(const Step& parent, const OpKey& key, Step step, ir::Dims& values) {
  static std::atomic<uint64_t> last_id = 0;
  const std::scoped_lock lock(mutex_);
  ir::Dims known_values(values.begin(), values.begin() + parent.symbols);
  if (const Step* known = parent.child_for(key, known_values)) {
    values = std::move(known_values);
    return *known;
  }
  Step& added = steps_.emplace_back(std::move(step));
  added.words.assign(key.words.begin(), key.words.end());
  added.constants.assign(key.constants.begin(), key.constants.end());
  added.id = ++last_id;
  added.own_form = hash_of(key.form(), added.slots, added.numbers);
  added.hash_of_sizes = hash_of(key.sizes);
  added.symbols = static_cast<int>(values.size());
  added.parent = &parent;
  added.depth = parent.depth + 1;
  added.next_sibling.set(parent.first_child.get());
  parent.first_child.set(&added);
  ++size_;
  return added;
}

void OpTree::add(const Step& start, std::shared_ptr<Shortcut> shortcut) {
  const std::scoped_lock lock(mutex_);
  shortcut->next = start.first_shortcut.get();
  start.first_shortcut.set(shortcuts_.emplace_back(std::move(shortcut)).get());
}

void OpTree::add(Sample sample) {
  const auto shared = std::make_shared<const Sample>(std::move(sample));
  const std::scoped_lock lock(mutex_);
  for (const Step* step : shared->path) {
    Samples& samples = samples_[step->form];
    samples.resize(std::min(samples.size(), kMostSamplesOfAForm - 1));
    samples.insert(samples.begin(), shared);
  }
  size_ += std::ssize(shared->path) / kSampledStepsInAStep;
}

Samples OpTree::samples_of(uint64_t form) {
  const std::scoped_lock lock(mutex_);
  const auto found = samples_.find(form);
  return found != samples_.end() ? found->second : Samples();
}

}  // namespace stoker::deferral
