// The rendezvous's framing: a length of eight bytes, and then that many.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/core/numbers.h"
#include "comm/os/socket.h"

namespace fusecomm {

// A table is a frame with an entry of each rank, or else with the sender's failure.
inline constexpr size_t kMaxEntryBytes = 256 * kKiB;
std::string EncodeTable(const std::vector<std::string>& entries);
absl::StatusOr<std::vector<std::string>> DecodeTable(std::string_view frame, int size);

// Takes the first frame off `buffer` if it is all there. Refuses one longer than `limit`.
absl::StatusOr<std::optional<std::string>> TakeFrame(std::string& buffer, size_t limit);

class FramedSocket {
 public:
  FramedSocket() = default;
  explicit FramedSocket(Descriptor socket) : socket_(std::move(socket)) {}

  bool valid() const { return socket_.valid(); }
  int fd() const { return socket_.get(); }

  absl::Status Send(std::string_view frame, Time deadline) const;
  // Never blocks. Fails with PeerLost once the other side has closed.
  absl::StatusOr<std::optional<std::string>> TryReceive(size_t limit);
  absl::StatusOr<std::string> Receive(size_t limit, Time deadline);

 private:
  Descriptor socket_;
  std::string buffer_;
};

}  // namespace fusecomm
