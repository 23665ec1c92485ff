#include "comm/shm/group.h"

#include <vector>

namespace fusecomm::shm {

void Group::Arrive(const Call& call, uint64_t sequence) {
  Slot& slot = SlotOf(rank(), ++meeting_);
  int& next_shift = slot_shifts_[(meeting_ + 1) % 2];
  next_shift = Shifted(next_shift, 1);
  sequence_ = sequence;
  key_ = KeyOf(call, sequence);
  agreeing_ = 0;
  if (key_.details_hash != 0) slot.details = DetailsOf(call);
  slot.key = key_;
  slot.meeting.store(meeting_, std::memory_order_release);
  neighbours_.NoteNews();
}

bool Group::AllAgree() {
  for (; agreeing_ < size(); ++agreeing_) {
    if (agreeing_ == rank()) continue;
    const Slot& slot = SlotOf(agreeing_, meeting_);
    if (slot.meeting.load(std::memory_order_acquire) != meeting_) return false;
    if (slot.key != key_) [[unlikely]] {
      FailOnMismatch();
      return false;
    }
  }
  return true;
}

void Group::FailOnMismatch() {
  std::vector<int> ranks;
  std::vector<Signature> signatures;
  for (int peer = 0; peer < size(); ++peer) {
    const Slot& slot = SlotOf(peer, meeting_);
    if (slot.meeting.load(std::memory_order_acquire) != meeting_) continue;
    ranks.push_back(neighbours_.ranks()[peer]);
    signatures.push_back({slot.key, slot.key.details_hash != 0 ? slot.details : CallDetails()});
  }
  health_.Fail(DescribeMismatch(sequence_, ranks, signatures));
}

}  // namespace fusecomm::shm
