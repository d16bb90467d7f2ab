#include "python/guard.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "python/call.h"
#include "python/guards/tracer.h"

namespace stoker::python {
namespace {

Call& as_python(driver::Call& call) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast): a function has one host
  return static_cast<Call&>(call);
}

}  // namespace

Guard::~Guard() {
  if (Py_IsInitialized() == 0) {
    std::ignore = parts_.release();
    return;
  }
  const PyGILState_STATE state = PyGILState_Ensure();
  parts_.reset();
  PyGILState_Release(state);
}

bool Guard::accepts(driver::Call& any_call, driver::Tensors& arguments) {
  Call& call = as_python(any_call);
  Checklist& checklist = parts_->checklist;
  // The warnings come first, since matching them may run Python code.
  if ((!parts_->warnings.empty() && !parts_->warnings.hold()) || !checklist.holds(call.arguments)) {
    return false;
  }
  for (const EntryId id : parts_->arguments) {
    arguments.push_back(THPVariable_Unpack(checklist.found(id)));
  }
  call.lasting.clear();
  for (const EntryId id : parts_->ending.lasting) {
    call.lasting.push_back(borrow(checklist.found(id)));
  }
  if (parts_->has_kernels) {
    call.modes = std::make_unique<at::ThreadLocalState>();
  }
  return refresh_feeds();
}

bool Guard::Found::operator==(const Found& other) const {
  return std::ranges::equal(objects, other.objects, &py::object::is) &&
         std::ranges::equal(hyperparameters, other.hyperparameters, &py::object::is,
                            &Hyperparameter::value, &Hyperparameter::value);
}

std::optional<Guard::Found> Guard::find_objects(const Call& call) {
  const at::ThreadLocalStateGuard modes(*call.modes);
  Checklist& checklist = parts_->checklist;
  if (!checklist.holds(call.arguments)) {
    return std::nullopt;
  }
  Found found{.objects = std::vector<py::object>(checklist.entries().size())};
  for (EntryId id = 0; id < std::ssize(found.objects); ++id) {
    if (checklist.entries()[id].expect == Entry::Expect::kStructure) {
      found.objects[id] = borrow(checklist.found(id));
    }
  }
  if (parts_->optimizers != nullptr &&
      !parts_->optimizers->list_hyperparameters(found.hyperparameters)) {
    return std::nullopt;
  }
  return found;
}

/// The checklist must have just held.
void Guard::run_kernel(Call& call, c10::function_ref<void()> op) {
  if (parts_->written.empty()) {
    call.unlocked(op);
    return;
  }
  const Checklist& checklist = parts_->checklist;
  const std::span<const Entry> entries = checklist.entries();
  std::vector<py::object> owners;
  for (const EntryId id : parts_->written) {
    owners.push_back(borrow(checklist.found(entries[id].owner)));
  }
  Snapshot seen;
  Reader::Fresh fresh;
  Reader reader(seen, fresh);
  {
    const Tracer tracer(reader, reader.keep, Tracer::OfKernel());
    call.unlocked(op);
  }
  for (size_t i = 0; i < owners.size(); ++i) {
    const EntryId id = parts_->written[i];
    const EntryId owner = seen.find(owners[i].ptr());
    TORCH_CHECK(owner == kNoEntry || seen.place(owner, entries[id].access) == kNoEntry,
                "stoker: a custom op has used `", name_of(entries, id),
                "`, which it left alone when it was recorded, and which the compiled function "
                "assigns to only when it ends. Pass that value to the op as an argument.");
  }
}

std::function<void()> Guard::watch_custom_op(driver::Call& any_call, c10::function_ref<void()> op) {
  if (!parts_->has_kernels) {
    return HostGuard::watch_custom_op(any_call, op);
  }
  Call& call = as_python(any_call);
  const py::gil_scoped_acquire gil;
  // If the state differs already, another thread has changed it.
  const auto before = find_objects(call);
  const DeferralScope at_once;
  if (before) {
    run_kernel(call, op);
  } else {
    call.unlocked(op);
  }
  if (!before || find_objects(call) == before) {
    return nullptr;
  }
  auto loan = std::make_unique<Loan>(parts_->checklist.entries(), call.arguments);
  for (EntryId id = 0; id < std::ssize(before->objects); ++id) {
    loan->restore(id, before->objects[id].ptr());
  }
  for (const auto& [group, key, value] : before->hyperparameters) {
    const Access item = Access::item(key.ptr());
    loan->cover(group.ptr(), item);
    item.write(group.ptr(), value.ptr());
  }
  TORCH_CHECK(find_objects(call) == before,
              "stoker: a custom op has changed state that the compiled function reads, which it "
              "left alone when it was recorded: ",
              why_not(call),
              ". Have the op return the new value, or call it outside the function.");
  call.held_back = std::move(loan);
  return [&call] {
    const py::gil_scoped_acquire held;
    call.held_back.reset();
  };
}

bool Guard::refresh_feeds() {
  return parts_->optimizers == nullptr || parts_->optimizers->accepts();
}

std::optional<std::string> Guard::changed_state() {
  if (auto change = parts_->paths.first_change(parts_->checklist.entries())) {
    return change;
  }
  return refresh_feeds() ? std::nullopt : std::optional(parts_->optimizers->why_not());
}

std::string Guard::why_not(driver::Call& any_call) {
  const Arguments& arguments = as_python(any_call).arguments;
  if (std::string reason; !parts_->warnings.hold(&reason)) {
    return reason;
  }
  if (!parts_->checklist.holds(arguments)) {
    return parts_->checklist.difference(arguments);
  }
  return parts_->optimizers == nullptr ? "" : parts_->optimizers->why_not();
}

void Guard::deliver(driver::Call& any_call, std::span<at::Tensor> results) {
  Call& call = as_python(any_call);
  const Ending& ending = parts_->ending;
  const auto supply = [&](Recipe::Kind kind, int32_t index) -> py::object {
    if (kind == Recipe::Kind::kLasting) {
      return call.lasting[index];
    }
    const at::Tensor& tensor = results[index];
    if (kind == Recipe::Kind::kTensor) {
      return checked(THPVariable_Wrap(tensor));
    }
    return checked(ending.is_float[index] ? PyFloat_FromDouble(tensor.item<double>())
                                          : PyLong_FromLongLong(tensor.item<int64_t>()));
  };
  Recipe::Builder builder(ending.recipe, supply);
  call.result = builder.build(ending.result);
  for (const Ending::Store& store : ending.stores) {
    store.access.write(builder.build(store.owner).ptr(), builder.build(store.value).ptr());
  }
  // A recorded call that is delivered has given its own.
  if (!parts_->warnings.empty() && !call.was_observed) {
    parts_->warnings.repeat();
  }
  if (!ending.deferred.empty()) {
    call.deferred.clear();
    for (const Recipe::PieceId work : ending.deferred) {
      call.deferred.push_back(builder.build(work));
    }
    call.complete();
  }
}

int Guard::traverse(visitproc visit, void* argument) const {
  const int status = visit(parts_->keep.list(), argument);
  return status != 0 || parts_->optimizers == nullptr
             ? status
             : parts_->optimizers->traverse(visit, argument);
}

}  // namespace stoker::python
