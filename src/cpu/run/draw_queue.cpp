#include "cpu/run/draw_queue.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "support/rounding.h"

namespace stoker::cpu {
namespace {

/// Dropout's words are a twentieth of the work of a small transformer's forward pass, so one thread
/// keeps ahead of fewer than this.
constexpr int kLeastThreadsToJump = 8;
/// For each thread. A jump takes as long as ten times as many.
constexpr int64_t kLeastWordsToJump = 60'000;
constexpr int64_t kLeastWordsToShare = 1'000'000;

/// It has four significant bits, so that draws of many sizes need few lengths of jump.
int64_t blocks_for_each_thread(int64_t words, int threads) {
  const int64_t blocks =
      divide_up(std::max(divide_up(words, threads), kLeastWordsToJump), random::kBlock);
  return round_up(blocks, std::bit_floor(static_cast<uint64_t>(blocks)) / 8);
}

}  // namespace

const random::Draw& DrawQueue::draw_at(size_t index) const {
  const Command& command = plan_.stages[plan_.draws[index].own].commands.front();
  return std::any_cast<const random::Draw&>(command.step->routine()->draw);
}

c10::SmallVector<void*, 4> DrawQueue::pointers_of(size_t index) const {
  c10::SmallVector<void*, 4> pointers;
  for (const Address& address : plan_.stages[plan_.draws[index].own].commands.front().addresses) {
    pointers.push_back(bases_[address.base] + address.offset);
  }
  return pointers;
}

void DrawQueue::draw_in_parallel() {
  // Where each draw starts in the stream, and where the last one ends.
  c10::SmallVector<int64_t, 32> starts{0};
  size_t end = done_;
  do {
    const random::Draw& draw = draw_at(end++);
    starts.push_back(starts.back() + (draw.count.at(plan_.values) * draw.words_each()));
  } while (end < plan_.draws.size() && plan_.draws[end].earliest <= stage_ &&
           pointers_of(end).end()[-3] == pointers_of(end - 1).back());
  if (starts.back() < kLeastWordsToShare) {
    return;
  }
  const int64_t blocks = blocks_for_each_thread(starts.back(), plan_.threads);
  const int64_t length = blocks * random::kBlock;
  runtime::parallel_tasks(divide_up(starts.back(), length), [&](int64_t part, int /*worker*/) {
    std::optional<random::Drawing> last;
    for (size_t i = 0; i + 1 < starts.size(); ++i) {
      const random::Draw& draw = draw_at(done_ + i);
      const auto element_at = [&](int64_t word) {
        const int64_t element =
            divide_up(std::max<int64_t>(word - starts[i], 0), draw.words_each());
        return std::min(round_up(element, random::kCoinGroup), draw.count.at(plan_.values));
      };
      const int64_t begin = element_at(part * length);
      if (begin == element_at((part + 1) * length)) {
        continue;
      }
      if (!last) {
        last.emplace(draw_at(done_), pointers_of(done_), plan_.values);
        last->skip(part * blocks, starts[i] + (begin * draw.words_each()) - (part * length));
      }
      random::Drawing drawing(draw, pointers_of(done_ + i), plan_.values, *last, begin,
                              element_at((part + 1) * length));
      while (!drawing.advance()) {
      }
      last.emplace(drawing);
    }
  });
  done_ = end;
}

bool DrawQueue::enter(const Stage& stage) {
  stage_ = &stage - plan_.stages.data();
  if (due_ == plan_.draws.size() || plan_.draws[due_].own != stage_) {
    return false;
  }
  if (++due_ > done_ && plan_.threads >= kLeastThreadsToJump) {
    draw_in_parallel();
  }
  while (done_ < due_) {
    advance();
  }
  return true;
}

bool DrawQueue::has_work() const {
  return plan_.threads < kLeastThreadsToJump && done_ < plan_.draws.size() &&
         plan_.draws[done_].earliest <= stage_;
}

/// Whether no other stage lies between the next draw that is due and this one.
bool DrawQueue::is_urgent() const {
  return std::cmp_equal(plan_.draws[done_].own - plan_.draws[due_].own, done_ - due_);
}

void DrawQueue::advance() {
  if (!drawing_) {
    drawing_.emplace(draw_at(done_), pointers_of(done_), plan_.values);
  }
  if (drawing_->advance()) {
    drawing_.reset();
    ++done_;
  }
}

}  // namespace stoker::cpu
