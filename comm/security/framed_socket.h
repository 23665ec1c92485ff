// Whole messages over a TLS stream: a length of eight bytes, and then that many.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "comm/os/deadline.h"
#include "comm/security/tls_stream.h"

namespace fusecomm {

// Takes the first frame off `buffer` if it is all there. Refuses one longer than `limit`.
absl::StatusOr<std::optional<std::string>> TakeFrame(std::string& buffer, size_t limit);

class FramedSocket {
 public:
  FramedSocket() = default;
  explicit FramedSocket(std::unique_ptr<TlsStream> stream) : stream_(std::move(stream)) {}

  bool valid() const { return stream_ != nullptr; }
  TlsStream& stream() const { return *stream_; }
  pollfd awaited() const { return valid() ? stream_->awaited() : pollfd{.fd = -1}; }
  // For other traffic. It has read nothing beyond the last frame that it gave.
  std::unique_ptr<TlsStream> Release() { return std::move(stream_); }

  // All of these fail with PeerLost once the connection is lost.
  absl::Status Send(std::string_view frame, Deadline& deadline) const;
  absl::StatusOr<std::string> Receive(size_t limit, Deadline& deadline);
  // These two never wait. The first is for a short frame, which the socket has room for.
  absl::Status TrySend(std::string_view frame) const;
  absl::StatusOr<std::optional<std::string>> TryReceive(size_t limit);

 private:
  std::unique_ptr<TlsStream> stream_;
  std::string buffer_;
};

}  // namespace fusecomm
