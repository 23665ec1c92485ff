// What ranks on different hosts tell each other outside collectives: send/recv messages, why they
// leave, and whether they are still there.
//
// A failure spreads by flooding. Each rank that learns of it leaves, and tells every rank that it
// is connected to before it disconnects. So a broken connection means a lost peer
// only if no such message comes with it.
#pragma once

#include <atomic>
#include <list>
#include <vector>

#include "comm/backend/backend.h"
#include "comm/backend/failure_detector.h"
#include "comm/backend/link.h"
#include "comm/core/health.h"
#include "comm/transport/transport.h"

namespace fusecomm::hierarchical {

class ControlMessages final : public Link {
 public:
  ControlMessages(Transport& transport, int size, LinkListener& listener, Health& health)
      : transport_(transport),
        listener_(listener),
        health_(health),
        closed_at_(size),
        has_left_for_good_(size),
        answers_(size) {}

  void Post(int peer, const Envelope& envelope, const std::byte* payload, void* token) override;

  // Handles the messages that have arrived, and reports finished messages.
  bool Progress();

  void NoteFinished(uint64_t finished) { finished_ = finished; }
  bool AnyFinished() const { return finished_ > 0; }
  void NoteStarted(uint64_t started) { started_ = std::max(started_, started); }
  void NoteRegrouping() { is_regrouping_ = true; }
  // Whether it has said that it destroyed the communicator while that worked.
  bool HasLeftForGood(int peer) const { return has_left_for_good_[peer]; }
  // Whether its connection ended without a word from it.
  bool WasCutOff(int peer) const { return !closed_at_[peer] && transport_.LostAt(peer); }
  Departure DepartureOf(int peer) const;
  void Ping(int peer);
  PeerStatus StatusOf(int peer) const { return answers_[peer]; }
  void SendStatus(const StatusMessage& message) {
    Send(message.peer, {.topic = Topic::kStatus}, std::as_bytes(std::span(message.answer)));
  }
  std::vector<StatusMessage> TakeStatuses() { return std::exchange(statuses_, {}); }
  Task Leave(absl::Status reason);

 private:
  enum class Topic : uint64_t { kMessage, kLeaving, kPing, kPong, kStatus };
  struct Header {
    Topic topic;
    uint64_t number;    // kLeaving: the status code, with the message after it. kPong: `started_`.
    uint64_t finished;  // kPong: `finished_`. kLeaving: 1 if it may vote on a successor.
    Envelope envelope;
  };
  // A send with `token`, or else the recv of the body `id`.
  struct Underway : Outstanding {
    void* token;
    int peer;
    uint32_t id;
    std::list<Underway>::iterator position;
  };

  Outstanding& Track(void* token, int peer = 0, uint32_t id = 0);

  Transport& PathOf(const Header& header) const;
  void Send(int peer, const Header& header, std::span<const std::byte> rest = {},
            Outstanding* outstanding = nullptr);
  // False for what no rank would send.
  bool Handle(int peer, const Header& header, std::span<const std::byte> rest);

  Transport& transport_;
  LinkListener& listener_;
  Health& health_;
  uint64_t started_ = 0;
  uint64_t finished_ = 0;
  std::vector<std::optional<Time>> closed_at_;
  std::vector<bool> has_left_for_good_;
  std::atomic<bool> is_regrouping_ = false;
  std::vector<PeerStatus> answers_;
  std::vector<StatusMessage> statuses_;
  std::list<Underway> underway_;
  std::vector<Outstanding*> arrived_;
  Outstanding flushes_;
};

}  // namespace fusecomm::hierarchical
