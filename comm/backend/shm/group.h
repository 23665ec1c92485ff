// The two ways in which local ranks synchronise.
//
// A barrier opens every collective: each rank fills its slot with the call's key and a small
// payload, and waits for all the others. Two slots alternate. That is enough, because nobody
// arrives at the next barrier before it is done with this one's payloads.
//
// Rounds carry what is too large for a slot. All ranks count them alike; each has a ring of stages,
// and raises its `staged` and `reduced` flags to the number of the round.
//
// Slots and stages pass from rank to rank between uses. A core that has read a cache line holds it,
// so filling what one has just read, instead of one's own again, halves the crossings between
// cores.
#pragma once

#include <cstddef>
#include <cstdint>

#include "comm/backend/shm/local_peers.h"
#include "comm/backend/shm/segment.h"
#include "comm/core/health.h"
#include "comm/core/task.h"
#include "comm/memory/host/prefetch.h"
#include "comm/memory/host/reduce.h"

namespace fusecomm::shm {

// Which of `sender`'s cells is for `receiver`, where it has one for each other rank.
inline size_t CellIndex(int sender, int receiver) { return receiver - (receiver > sender ? 1 : 0); }

class Group {
 public:
  Group(const Segment& segment, LocalPeers& local_peers, Health& health)
      : segment_(segment), local_peers_(local_peers), health_(health) {}

  int rank() const { return segment_.rank(); }
  int size() const { return segment_.size(); }
  const Segment& segment() const { return segment_; }
  // Among these ranks, of a call that is for them alone.
  kernels::Reduction ReductionOf(const Call& call) const {
    return kernels::Reduction::Of(call.dtype, call.op, call.scale, size())
        .WatchedBy(call.watcher, local_peers_.ranks().data());
  }

  // A failure of this rank's own, for its peers.
  absl::Status Blame(const absl::Status& failure) const {
    return WithContext(absl::StrCat("rank ", local_peers_.ranks()[rank()]), failure);
  }
  Health& health() const { return health_; }

  // Where this rank's payload for the next barrier goes. `bytes` is at most kSlotBytes.
  std::byte* NextPayload(size_t bytes) const {
    return PayloadIn(SlotOf(rank(), epoch_ + 1), bytes);
  }

  // Await this. It ends once every rank has come with the same call; a difference fails `health`.
  auto Barrier(const Call& call, uint64_t sequence) {
    Arrive(call, sequence);
    return Until([this] { return AllAgree(); });
  }

  // Its two halves.
  void Arrive(const Call& call, uint64_t sequence);
  bool AllAgree();

  // After a barrier.
  void ClaimNextPayload(size_t bytes) const {
    Slot& slot = SlotOf(rank(), epoch_ + 1);
    if (bytes > slot.small_payload.size()) kernels::ClaimForNextWrite(slot.payload.data(), bytes);
  }

  // Whether `peer` has yet to come to the last barrier.
  bool Awaits(int peer) const {
    return SlotOf(peer, epoch_).epoch.load(std::memory_order_relaxed) < epoch_;
  }

  // What `peer` brought to the last barrier.
  const std::byte* Payload(int peer, size_t bytes) const {
    return PayloadIn(SlotOf(peer, epoch_), bytes);
  }

  // The number of the first of `count` new rounds.
  uint64_t TakeRounds(size_t count) { return std::exchange(next_round_, next_round_ + count); }

  // What `peer` fills in a round, if others only read it. It must not be filled before all ranks
  // are done with the round kStageCount earlier.
  std::byte* PassedStage(int peer, uint64_t round) const {
    return segment_.StageOf(Shifted(peer, static_cast<int>(round / kStageCount % size())), round);
  }

  void Raise(Flag RankState::* flag, uint64_t round) {
    (segment_.StateOf(rank()).*flag).Raise(round);
    local_peers_.NoteNews();
  }

  // Await this.
  auto AllReach(Flag RankState::* flag, uint64_t round) const {
    return Until([this, flag, round] { return AllHaveReached(flag, round); });
  }

  // Await this after touching peers' buffers: nobody may reuse its own until all are done.
  auto AllLetGo() {
    ++releases_;
    const bool sound = local_peers_.ReadsAreSound();
    if (sound) Raise(&RankState::released, releases_);
    return Until(
        [this, sound] { return sound && AllHaveReached(&RankState::released, releases_); });
  }

 private:
  bool AllHaveReached(Flag RankState::* flag, uint64_t round) const {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank() && (segment_.StateOf(peer).*flag).Read() < round) return false;
    }
    return true;
  }
  Slot& SlotOf(int peer, uint64_t epoch) const {
    return segment_.StateOf(Shifted(peer, slot_shifts_[epoch % 2])).slots[epoch % 2];
  }
  int Shifted(int peer, int shift) const {
    return peer + shift < size() ? peer + shift : peer + shift - size();
  }
  static std::byte* PayloadIn(Slot& slot, size_t bytes) {
    return bytes <= slot.small_payload.size() ? slot.small_payload.data() : slot.payload.data();
  }

  void FailOnMismatch();

  const Segment& segment_;
  LocalPeers& local_peers_;
  Health& health_;
  uint64_t epoch_ = 0;
  std::array<int, 2> slot_shifts_{};  // Of the last barrier and the next.
  uint64_t sequence_ = 0;
  CallKey key_{};
  int agreeing_ = 0;  // Ranks below this have arrived with the same key.
  uint64_t next_round_ = 1;
  uint64_t releases_ = 0;
};

}  // namespace fusecomm::shm
