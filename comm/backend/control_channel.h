// How a rank reaches its peers outside the order of the collectives. Needs the engine's lock.
#pragma once

#include <string>
#include <vector>

#include "comm/backend/link.h"

namespace fusecomm {

// It carries tagged messages and word of failures, and shows when a peer has gone.
class ControlChannel {
 public:
  virtual Link& LinkTo(int peer) = 0;
  // Moves bytes; those of send/recv at least if `messages`. Returns whether any moved.
  virtual bool Progress(bool messages) = 0;
  // So that peers know whether they still need this rank.
  virtual void NoteFinished(uint64_t sequence) = 0;
  // Wakes sleeping peers if there is news for them, and takes up a failure that a peer has found.
  virtual void Notify() = 0;
  // After the sleep that Backend::PrepareToSleep() has announced.
  virtual void Awaken() = 0;

 protected:
  ~ControlChannel() = default;
};

// For `fusecomm status`.
struct StatusMessage {
  int peer;
  std::string answer;  // Empty in a question.
};

// For looking into a communicator that spans hosts.
class OtherHosts {
 public:
  // The peers that this rank has connected to, and what it has sent to them.
  virtual int connections() const = 0;
  virtual uint64_t sent_bytes() const = 0;
  virtual void SendStatusMessage(const StatusMessage& message) = 0;
  virtual std::vector<StatusMessage> TakeStatusMessages() = 0;

 protected:
  ~OtherHosts() = default;
};

}  // namespace fusecomm
