#include "comm/backend/shm/group.h"

#include <vector>

namespace fusecomm::shm {

void Group::Arrive(const Call& call, uint64_t sequence) {
  Slot& slot = SlotOf(rank(), ++epoch_);
  int& next_shift = slot_shifts_[(epoch_ + 1) % 2];
  next_shift = Shifted(next_shift, 1);
  sequence_ = sequence;
  const CallKey key = KeyOf(call, sequence);
  if (key.details_hash != 0) segment_.StateOf(rank()).details[epoch_ % 2] = DetailsOf(call);
  slot.key = key;
  slot.epoch.store(epoch_, std::memory_order_release);
  key_ = key;
  agreeing_ = 0;
  local_peers_.NoteNews();
}

bool Group::AllAgree() {
  for (; agreeing_ < size(); ++agreeing_) {
    if (agreeing_ == rank()) continue;
    const Slot& slot = SlotOf(agreeing_, epoch_);
    if (slot.epoch.load(std::memory_order_acquire) != epoch_) return false;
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
    const Slot& slot = SlotOf(peer, epoch_);
    if (slot.epoch.load(std::memory_order_acquire) != epoch_) continue;
    ranks.push_back(local_peers_.ranks()[peer]);
    signatures.push_back({slot.key, slot.key.details_hash != 0
                                        ? segment_.StateOf(peer).details[epoch_ % 2]
                                        : CallDetails()});
  }
  health_.Fail(DescribeMismatch(sequence_, ranks, signatures));
}

}  // namespace fusecomm::shm
