#include "capture/overlap.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "capture/facts.h"
#include "capture/schema.h"
#include "ir/shape_env.h"
#include "runtime/aten_types.h"

namespace stoker::capture {
namespace {

struct Extent {
  const c10::StorageImpl* storage;
  int64_t begin;
  int64_t end;
  /// Its position in a list, or -1.
  int64_t item;
  bool is_written;
};

std::vector<Extent> extents_of(const c10::OperatorHandle& op,
                               c10::ArrayRef<c10::IValue> arguments) {
  std::vector<Extent> extents;
  for (size_t position = 0; position < arguments.size(); ++position) {
    const auto add = [&](const c10::IValue& value, int64_t item) {
      if (!value.isTensor() || !value.toTensor().defined() || foreign_kind(value.toTensor())) {
        return;
      }
      const at::Tensor& tensor = value.toTensor();
      const int64_t begin = runtime::byte_offset(tensor);
      extents.push_back({tensor.storage().unsafeGetStorageImpl(), begin,
                         begin + runtime::type_of(tensor).bytes(), item,
                         mutates_argument(op, arguments, position)});
    };
    add(arguments[position], -1);
    for (int64_t item = 0; const c10::IValue& value : arguments[position].isList()
                                                          ? arguments[position].toListRef()
                                                          : c10::ArrayRef<c10::IValue>()) {
      add(value, item++);
    }
  }
  std::erase_if(extents, [](const Extent& extent) { return extent.begin == extent.end; });
  return extents;
}

template <class Conflicts>
bool any_overlap(std::vector<Extent> extents, const Conflicts& conflicts) {
  std::ranges::sort(extents, {}, [](const Extent& e) { return std::tuple(e.storage, e.begin); });
  for (auto first = extents.begin(); first != extents.end(); ++first) {
    for (auto next = first + 1;
         next != extents.end() && next->storage == first->storage && next->begin < first->end;
         ++next) {
      if (conflicts(*first, *next)) {
        return true;
      }
    }
  }
  return false;
}

void guard_overlap(const Region& a, const Region& b) {
  if (a.end().hint() <= b.begin().hint()) {
    (void)(a.end() <= b.begin());
  } else if (b.end().hint() <= a.begin().hint()) {
    (void)(b.end() <= a.begin());
  } else if (a.begin().hint() == b.begin().hint() && a.end().hint() == b.end().hint()) {
    ir::guard_equal(a.begin(), b.begin());
    ir::guard_equal(a.end(), b.end());
  }
}

}  // namespace

void guard_overlaps(std::span<const Region> operands, std::span<const int> written) {
  for (const int index : written) {
    for (const Region& other : operands) {
      if (other.buffer == operands[index].buffer && !other.empty()) {
        guard_overlap(operands[index], other);
      }
    }
  }
}

bool writes_overlap(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  return op.schema().is_mutable() &&
         any_overlap(extents_of(op, arguments),
                     [](const Extent& a, const Extent& b) { return a.is_written && b.is_written; });
}

bool items_overlap(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  return has_trait(op, Trait::Foreach) && op.schema().is_mutable() &&
         any_overlap(extents_of(op, arguments), [](const Extent& a, const Extent& b) {
           return a.item != b.item && (a.is_written || b.is_written);
         });
}

}  // namespace stoker::capture
