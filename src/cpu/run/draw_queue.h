#pragma once

// Note [Drawing ahead]
// Each word of the twister follows from earlier ones, so a draw is serial work. But it needs
// nothing except the generator's state, and so can run beside the stages before its own, as their
// side job. Its own stage does whatever is left. The schedule says how early each draw may start,
// and gives its results memory from then on.
//
// Many threads would outrun that one. They all stop at the first draw that is due, and share the
// words of all that may have started by then. See Note [Jumping ahead].

#include <optional>

#include "cpu/random/draw.h"
#include "cpu/run/plan.h"
#include "runtime/parallel.h"

namespace stoker::cpu {

/// The draws of one run of a plan, in order.
class DrawQueue final : public runtime::SideJob {
 public:
  DrawQueue(const Plan& plan, std::span<std::byte* const> bases) : plan_(plan), bases_(bases) {}

  /// Called before each stage. Completes the stage and returns true if it is a draw.
  bool enter(const Stage& stage);

 private:
  bool has_work() const override;
  bool is_urgent() const override;
  void advance() override;

  const random::Draw& draw_at(size_t index) const;
  c10::SmallVector<void*, 4> pointers_of(size_t index) const;
  /// Completes some draws on all threads, if that pays.
  void draw_in_parallel();

  const Plan& plan_;
  std::span<std::byte* const> bases_;
  int64_t stage_ = 0;
  /// How many draws are complete, and how many have reached their own stage.
  size_t done_ = 0;
  size_t due_ = 0;
  std::optional<random::Drawing> drawing_;
};

}  // namespace stoker::cpu
