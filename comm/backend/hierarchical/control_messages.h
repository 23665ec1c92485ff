// What ranks on different hosts tell each other outside collectives: send/recv messages, why they
// leave, and whether they are still there.
//
// A failure spreads by flooding. Each rank that learns of it leaves, and tells every rank that it
// is connected to or has heard from before it disconnects. So a broken connection means a lost peer
// only if no such message comes with it.
#pragma once

#include <list>
#include <vector>

#include "comm/backend/backend.h"
#include "comm/backend/failure_detector.h"
#include "comm/backend/link.h"
#include "comm/backend/ucx/worker.h"
#include "comm/core/health.h"

namespace fusecomm::hierarchical {

class ControlMessages final : public Link {
 public:
  ControlMessages(ucx::Worker& worker, int size, LinkListener& listener, Health& health)
      : worker_(worker),
        listener_(listener),
        health_(health),
        closed_at_(size),
        heard_from_(size),
        answers_(size) {}

  void Post(int peer, const Envelope& envelope, const std::byte* payload, void* token) override;

  // Handles the messages that have arrived, and reports finished messages.
  bool Progress();

  void NoteFinished(uint64_t finished) { finished_ = finished; }
  bool AnyFinished() const { return finished_ > 0; }
  void NoteStarted(uint64_t started) { started_ = std::max(started_, started); }
  // From now on, the peer's death shows, and it says so when it leaves.
  void Watch(int peer);
  Departure DepartureOf(int peer) const;
  void Ping(int peer);
  PeerStatus StatusOf(int peer) const { return answers_[peer]; }
  void SendStatus(const StatusMessage& message) {
    Send(message.peer, {.topic = Topic::kStatus}, std::as_bytes(std::span(message.answer)));
  }
  std::vector<StatusMessage> TakeStatuses() { return std::exchange(statuses_, {}); }
  Task Leave(absl::Status reason);

 private:
  enum class Topic : uint64_t { kMessage, kLeaving, kPing, kPong, kWatching, kStatus };
  struct Header {
    Topic topic;
    uint64_t number;    // kLeaving: the status code, with the message after it. kPong: `started_`.
    uint64_t finished;  // kPong: `finished_`.
    Envelope envelope;
  };
  // A send with `token`, or else the recv of the body `id`.
  struct Underway : ucx::Outstanding {
    void* token;
    int peer;
    uint32_t id;
    std::list<Underway>::iterator position;
  };

  ucx::Outstanding& Track(void* token, int peer = 0, uint32_t id = 0);

  void Send(int peer, const Header& header, std::span<const std::byte> rest = {},
            ucx::Outstanding* outstanding = nullptr);
  void Handle(int peer, const Header& header, std::span<const std::byte> rest);

  ucx::Worker& worker_;
  LinkListener& listener_;
  Health& health_;
  uint64_t started_ = 0;
  uint64_t finished_ = 0;
  std::vector<std::optional<Time>> closed_at_;
  std::vector<bool> heard_from_;  // UCX does not say who has connected to this rank.
  std::vector<PeerStatus> answers_;
  std::vector<StatusMessage> statuses_;
  std::list<Underway> underway_;
  std::vector<ucx::Outstanding*> arrived_;
  ucx::Outstanding flushes_;
};

}  // namespace fusecomm::hierarchical
