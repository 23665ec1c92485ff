#include "comm/security/framed_socket.h"

#include <array>

#include "comm/core/wire.h"

namespace fusecomm {
namespace {

constexpr size_t kHeaderBytes = sizeof(uint64_t);

}  // namespace

absl::StatusOr<std::optional<std::string>> TakeFrame(std::string& buffer, size_t limit) {
  if (buffer.size() < kHeaderBytes) return std::nullopt;
  const uint64_t length = WireReader(buffer).Number();
  if (length > limit) return Mismatch("what it sent is not fusecomm's protocol");
  if (buffer.size() - kHeaderBytes < length) return std::nullopt;
  std::string frame = buffer.substr(kHeaderBytes, length);
  buffer.erase(0, kHeaderBytes + length);
  return frame;
}

absl::Status FramedSocket::Send(std::string_view frame, Deadline& deadline) const {
  const std::string whole = WireWriter().Text(frame).bytes();
  for (TlsStream::Bytes rest = std::as_bytes(std::span(whole));;) {
    FUSECOMM_ASSIGN_OR_RETURN(const size_t taken, stream_->Write({&rest, 1}));
    rest = rest.subspan(taken);
    if (!stream_->has_backlog()) {
      if (rest.empty()) return absl::OkStatus();
      continue;
    }
    if (deadline.passed()) return TimedOut("no answer");
    pollfd room{.fd = stream_->socket().get(), .events = POLLOUT};
    deadline.Poll({&room, 1});
  }
}

absl::Status FramedSocket::TrySend(std::string_view frame) const {
  Deadline at_once({});
  return Send(frame, at_once);
}

absl::StatusOr<std::optional<std::string>> FramedSocket::TryReceive(size_t limit) {
  for (;;) {
    FUSECOMM_ASSIGN_OR_RETURN(std::optional<std::string> frame, TakeFrame(buffer_, limit));
    if (frame) return frame;
    std::array<char, 16384> chunk;
    // Its length reads as zero until that is all there.
    const size_t lacking = kHeaderBytes + WireReader(buffer_).Number() - buffer_.size();
    const absl::StatusOr<size_t> bytes = stream_->Read(
        std::as_writable_bytes(std::span(chunk)).first(std::min(lacking, chunk.size())));
    if (!bytes.ok()) return PeerLost(bytes.status().message());
    if (*bytes == 0) return std::nullopt;
    buffer_.append(chunk.data(), *bytes);
  }
}

absl::StatusOr<std::string> FramedSocket::Receive(size_t limit, Deadline& deadline) {
  for (;;) {
    FUSECOMM_ASSIGN_OR_RETURN(std::optional<std::string> frame, TryReceive(limit));
    if (frame) return *std::move(frame);
    if (deadline.passed()) return TimedOut("no answer");
    pollfd news{.fd = stream_->socket().get(), .events = POLLIN};
    deadline.Poll({&news, 1});
  }
}

}  // namespace fusecomm
