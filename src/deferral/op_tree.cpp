#include "deferral/op_tree.h"

#include <algorithm>

#include "deferral/shortcut.h"
#include "ir/traits.h"
#include "support/check.h"
#include "support/hash.h"

namespace stoker::deferral {

const Step* Step::child_for(const OpKey& key) const {
  const Step* child = first_child.get();
  while (child != nullptr && !(std::ranges::equal(child->words, key.words) &&
                               std::ranges::equal(child->constants, key.constants))) {
    child = child->next_sibling.get();
  }
  return child;
}

int Step::count_near_misses(const OpKey& key) const {
  int count = 0;
  for (const Step* child = first_child.get(); child != nullptr; child = child->next_sibling.get()) {
    count += std::ranges::equal(child->words, key.words) ? 1 : 0;
  }
  return count;
}

std::string Step::departure_of(const OpKey& key) const {
  const std::string_view name = ir::short_name(key.operation->name);
  const Step* like = first_child.get();
  while (like != nullptr && like->operation != key.operation) {
    like = like->next_sibling.get();
  }
  if (like != nullptr) {
    return concat("gave ", name,
                  count_near_misses(key) > 0 ? " other arguments than before"
                                             : " other kinds of tensors than before");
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

const c10::IValue& value_at(c10::ArrayRef<c10::IValue> values, Place place) {
  const c10::IValue& value = values[place.position];
  return place.item < 0 ? value : value.toListRef()[place.item];
}

void put(std::span<c10::IValue> values, Place place, c10::IValue value) {
  if (place.item < 0) {
    values[place.position] = std::move(value);
  } else {
    values[place.position].toList().set(place.item, std::move(value));
  }
}

const Step& OpTree::add(const Step& parent, const OpKey& key, Step step) {
  static std::atomic<uint64_t> last_id = 0;
  const std::scoped_lock lock(mutex_);
  if (const Step* known = parent.child_for(key)) {
    return *known;
  }
  Step& added = steps_.emplace_back(std::move(step));
  added.words.assign(key.words.begin(), key.words.end());
  added.constants.assign(key.constants.begin(), key.constants.end());
  added.id = ++last_id;
  added.hash = hash_of(added.words, added.constants, added.slots, added.numbers);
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

}  // namespace stoker::deferral
