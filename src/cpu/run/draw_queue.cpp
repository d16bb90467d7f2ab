#include "cpu/run/draw_queue.h"

#include <utility>

namespace stoker::cpu {

bool DrawQueue::enter(const Stage& stage) {
  stage_ = &stage - plan_.stages.data();
  if (due_ == plan_.draws.size() || plan_.draws[due_].own != stage_) {
    return false;
  }
  for (++due_; done_ < due_;) {
    advance();
  }
  return true;
}

bool DrawQueue::has_work() const {
  return done_ < plan_.draws.size() && plan_.draws[done_].earliest <= stage_;
}

/// Whether no other stage lies between the next draw that is due and this one.
bool DrawQueue::is_urgent() const {
  return std::cmp_equal(plan_.draws[done_].own - plan_.draws[due_].own, done_ - due_);
}

void DrawQueue::advance() {
  if (!drawing_) {
    const Command& command = plan_.stages[plan_.draws[done_].own].commands.front();
    c10::SmallVector<void*, 4> pointers;
    for (const Address& address : command.addresses) {
      pointers.push_back(bases_[address.base] + address.offset);
    }
    drawing_.emplace(std::any_cast<const random::Draw&>(command.step->routine()->draw), pointers,
                     plan_.values);
  }
  if (drawing_->advance()) {
    drawing_.reset();
    ++done_;
  }
}

}  // namespace stoker::cpu
