// Takes long messages straight from their senders' memory, with one copy and without their help:
// always from bucket memory, and from other memory where that is allowed and has been faster.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "comm/backend/shm/arena.h"
#include "comm/backend/shm/local_peers.h"
#include "comm/backend/shm/method_choice.h"
#include "comm/memory/host/output_writer.h"

namespace fusecomm::shm {

// Senders are given by local rank.
class DirectReads {
 public:
  // Where a message lies in its sender. It travels with the offer.
  struct Origin {
    Place place;
    uint64_t address;
  };
  struct Outcome {
    int sender;
    uint32_t id;
    bool landed;  // Otherwise the sender must send it after all.
  };

  DirectReads(const Segment& segment, Arena& arena, LocalPeers& local_peers)
      : segment_(segment), arena_(arena), local_peers_(local_peers), senders_(segment.size()) {}

  Origin OriginOf(const std::byte* data, size_t bytes) const {
    return {arena_.Locate(data, bytes).place, reinterpret_cast<uintptr_t>(data)};
  }

  void NoteOffer(int sender, uint32_t id, const Origin& origin, size_t bytes);
  // Whether one has yet to land.
  bool HasOfferFrom(int sender) const { return !senders_[sender].messages.empty(); }
  // Returns whether it will read the message. If not, call NoteLanded() once that has come.
  // `is_exchange` says that this rank has a long message under way to the sender too.
  bool Begin(int sender, uint32_t id, std::byte* target, bool is_exchange);
  void NoteLanded(int sender, uint32_t id);

  bool busy() const { return !reading_.empty(); }
  // While busy. Reads a bounded amount.
  std::optional<Outcome> Progress();

 private:
  struct Message {
    Origin origin;
    size_t bytes;
    std::optional<Time> begun;  // If its time is to count.
  };
  struct Sender {
    std::map<uint32_t, Message> messages;
    MethodChoice attaching{/*margin=*/0.9F, /*uses_between_trials=*/64};
    bool may_attach = true;
  };
  struct Read {
    int sender;
    uint32_t id;
    std::byte* target;
    size_t done = 0;
  };

  const Segment& segment_;
  Arena& arena_;
  LocalPeers& local_peers_;
  std::vector<Sender> senders_;
  std::deque<Read> reading_;
  kernels::OutputWriter writer_;
};

}  // namespace fusecomm::shm
