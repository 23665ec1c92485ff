// How one communicator's messages travel between hosts.
#pragma once

#include <poll.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/core/numbers.h"
#include "comm/core/task.h"
#include "comm/os/clock.h"
#include "comm/os/status.h"

namespace fusecomm {

// The most that the chunked collectives send as one message.
inline constexpr size_t kMessageBytes = 256 * kKiB;

// Messages of one channel from one sender are matched in order.
using Channel = uint64_t;
inline constexpr Channel kControlChannel = 0;
inline constexpr Channel kSignatureChannel = 1;
inline constexpr Channel kFirstBulkChannel = 2;
constexpr Channel BodyChannel(uint32_t id) { return (Channel{1} << 32) | id; }
constexpr bool CarriesCollectives(Channel channel) {
  return channel != kControlChannel && channel < BodyChannel(0);
}

// Counts transfers that have not succeeded yet. It must outlive them, or the transport's Close().
struct Outstanding {
  size_t count = 0;
  // If set, it is put on this list when the count reaches zero.
  std::vector<Outstanding*>* when_done = nullptr;

  void NoteSuccess() {
    if (--count == 0 && when_done != nullptr) when_done->push_back(this);
  }
  // Await this.
  auto Done() const {
    return Until([this] { return count == 0; });
  }
};

// For one thread at a time. Nothing here waits.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual const char* name() const = 0;

  // Sending and receiving do this too. From then on, the peer's end shows in LostAt().
  virtual void Connect(int peer) = 0;
  // Whether either side has asked for the connection.
  virtual bool IsUsed(int peer) const = 0;
  // Since when it has been closed, refused or broken. That does not prove the peer dead.
  virtual std::optional<Time> LostAt(int peer) const = 0;
  // Such as "cannot be reached (why)". Empty if nothing is wrong, or if it looks like a death.
  virtual std::string FaultOf(int peer) const = 0;
  // Fails if this rank is short of something, so that its own trouble may look like a peer's.
  virtual absl::Status CheckOwnResources() const = 0;

  // A transfer of no bytes is skipped. One that fails stays outstanding, and its peer is lost.
  virtual void Send(int peer, Channel channel, const std::byte* data, size_t bytes,
                    Outstanding& outstanding) = 0;
  // The message may be shorter than `bytes`.
  virtual void Recv(int peer, Channel channel, std::byte* data, size_t bytes,
                    Outstanding& outstanding) = 0;
  // One message of two parts. `head` is copied. Without `outstanding`, so is `rest`, and the
  // message may be lost unnoticed.
  virtual void SendJoined(int peer, Channel channel, std::span<const std::byte> head,
                          std::span<const std::byte> rest, Outstanding* outstanding) = 0;
  // Ends when the peer's host has everything sent so far, or the peer is lost.
  virtual void Flush(int peer, Outstanding& outstanding) = 0;

  // What is sent on kControlChannel needs no recv.
  struct ControlMessage {
    int sender;
    std::span<const std::byte> bytes;  // Until the next call.
  };
  virtual std::optional<ControlMessage> NextControlMessage() = 0;

  // For word of trouble, which must not wait for the data's path to be set up or to drain. Control
  // messages that are sent there arrive here, in any order with those sent here.
  virtual Transport& side_path() { return *this; }

  // Whether a transfer of a collective with `peer` is outstanding.
  virtual bool CollectiveNeeds(int peer) const = 0;
  virtual uint64_t sent_bytes() const = 0;

  // While the result lives, transfers within `memory` need no preparation of their own.
  virtual std::shared_ptr<void> Register(std::span<std::byte> /*memory*/) { return nullptr; }

  // Does a bounded amount of work, and returns whether there was any.
  virtual bool Progress() = 0;
  // Adds the descriptors that signal news, and returns until when it may sleep at the most.
  virtual absl::StatusOr<Time> PrepareToSleep(std::vector<pollfd>& descriptors) = 0;

  // Drops all transfers and connections. Only the accessors work afterwards.
  virtual void Close() = 0;
  virtual bool closed() const = 0;
};

}  // namespace fusecomm
