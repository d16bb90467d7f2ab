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
    const auto address = [&](size_t access) {
      const Address& location = command.addresses[access];
      return bases_[location.base] + location.offset;
    };
    drawing_.emplace(std::any_cast<const random::Draw&>(command.step->routine()->draw), address(0),
                     address(1), address(2));
  }
  if (drawing_->advance()) {
    drawing_.reset();
    ++done_;
  }
}

}  // namespace stoker::cpu
