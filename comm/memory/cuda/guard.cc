#include "comm/memory/cuda/guard.h"

#include <mutex>

namespace fusecomm::cuda {

absl::StatusOr<MappedWord> Guards::TakeWord() {
  // Allocating may wait for the GPU, so there are enough for a full launch queue on many streams.
  constexpr size_t kWordsAtOnce = 16384;
  const MutexLock lock(words_mutex_);
  if (spare_words_.empty()) {
    MappedWord first;
    FUSECOMM_RETURN_IF_ERROR(driver_.AllocateMapped(kWordsAtOnce * sizeof(uint32_t),
                                                    reinterpret_cast<void**>(&first.on_host),
                                                    reinterpret_cast<void**>(&first.on_device)));
    for (size_t i = 0; i < kWordsAtOnce; ++i)
      spare_words_.push_back({first.on_host + i, first.on_device + i});
  }
  const MappedWord word = spare_words_.back();
  spare_words_.pop_back();
  word.Store(0);
  return word;
}

absl::StatusOr<bool> Guards::HasPassed(const StreamEvent& event) {
  const std::unique_lock lock(asking_mutex_, std::try_to_lock);
  if (!lock.owns_lock() || closed_ > 0) return false;
  return event.HasPassed();
}

absl::StatusOr<std::unique_ptr<Guard>> Guard::Create(Guards& guards, Kind kind) {
  FUSECOMM_ASSIGN_OR_RETURN(const MappedWord before, guards.TakeWord());
  FUSECOMM_ASSIGN_OR_RETURN(const MappedWord passed, guards.TakeWord());
  return std::unique_ptr<Guard>(new Guard(guards, kind, before, passed));
}

Guard::Guard(Guards& guards, Kind kind, MappedWord before, MappedWord passed)
    : guards_(guards),
      kind_(kind),
      before_(before),
      passed_(passed),
      is_closed_(kind == Kind::kClosed),
      is_unfinished_(kind != Kind::kCaptured) {
  if (is_unfinished_) ++guards_.unfinished_;
  if (!is_closed_) return;
  const MutexLock lock(guards_.asking_mutex_);
  ++guards_.closed_;
}

Guard::~Guard() {
  Finish();
  if (kind_ == Kind::kCaptured || passes() == 0) return;  // A kernel may yet use the words.
  const MutexLock lock(guards_.words_mutex_);
  guards_.spare_words_.insert(guards_.spare_words_.end(), {before_, passed_});
}

absl::Status Guard::LaunchStart(const Launcher& launcher, Stream stream) const {
  return launcher.Guard({.count = before_.on_device}, {}, stream);
}

absl::Status Guard::Launch(const Launcher& launcher, const MappedWord* failed,
                           std::span<const Bytes> outputs, Stream stream) const {
  return launcher.Guard({.opened = kind_ == Kind::kClosed ? before_.on_device : nullptr,
                         .failed = failed != nullptr ? failed->on_device : nullptr,
                         .count = passed_.on_device},
                        outputs, stream);
}

void Guard::Open() {
  if (!is_closed_.exchange(false)) return;
  before_.Store(1);
  --guards_.closed_;
}

void Guard::Finish() {
  Open();
  if (is_unfinished_.exchange(false)) --guards_.unfinished_;
}

}  // namespace fusecomm::cuda
