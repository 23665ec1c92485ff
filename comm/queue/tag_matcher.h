// Matches sends with recvs, in order for each peer and tag, over whichever link reaches the peer.
//
// A short message travels at once, and is kept if it comes before its recv. A long one is offered,
// and travels when the receiver accepts it, straight into the recv's buffer.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "comm/backend/backend.h"
#include "comm/backend/operation.h"
#include "comm/core/health.h"
#include "comm/queue/match_list.h"

namespace fusecomm {

class TagMatcher final : public LinkListener {
 public:
  TagMatcher(int rank, Health& health) : rank_(rank), health_(health) {}
  void Connect(ControlChannel* channel) { channel_ = channel; }

  void Post(Operation& batch);
  // Forgets a batch of recvs, unless one has met its message.
  bool Withdraw(Operation& batch);

  // Batches whose transfers are all done. The caller empties it.
  std::vector<Operation*>& finished() { return finished_; }

  // A rank that starts nothing more says so to the peers from which it still awaits a message, and
  // answers those that say it. Otherwise two that await each other would wait until their
  // deadlines.
  void BeginClosing(const Pending& pending, int size, uint64_t collectives);
  // The failure of an operation that can therefore never complete, if there is one.
  absl::Status CheckClosing(const Pending& pending, int size) const;

  // Forgets every transfer. The links must have let go.
  void Clear();

 private:
  using Transfer = Operation::Transfer;
  struct Unexpected {
    int peer;
    Envelope envelope;
    std::vector<std::byte> payload;
  };

  bool Expects(int peer, const Envelope& envelope) override;
  void Delivered(int peer, const Envelope& envelope, const std::byte* payload) override;
  std::byte* BodyTarget(int peer, uint32_t id) override;
  void BodyLanded(int peer, uint32_t id) override;
  void Sent(void* token) override { Complete(*static_cast<Transfer*>(token)); }

  void PostSend(Transfer& send);
  void PostRecv(Transfer& recv);
  void Match(Transfer& recv, int peer, const Envelope& envelope, const std::byte* payload);
  void SayClosing(int peer);
  void Complete(Transfer& transfer);

  int rank_;
  Health& health_;
  ControlChannel* channel_ = nullptr;
  uint32_t next_id_ = 0;
  MatchList<Transfer*> unmatched_;  // Recvs.
  MatchList<Unexpected> unexpected_;
  // Here the id of the offer takes the place of the tag.
  MatchList<Transfer*> offered_;  // Sends.
  std::map<std::pair<int, uint32_t>, Transfer*>
      accepted_;  // Recvs, by their peer and the offer's id.
  std::vector<Operation*> finished_;

  std::optional<uint64_t> closing_after_;  // So many collectives.
  std::map<int, uint64_t> closing_peers_;  // Likewise.
  std::set<int> told_;
  std::map<int, size_t> unexpected_offers_;  // By peer.
};

}  // namespace fusecomm
