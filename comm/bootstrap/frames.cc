#include "comm/bootstrap/frames.h"

#include <array>

#include "comm/core/wire.h"

namespace fusecomm {

std::string EncodeTable(const std::vector<std::string>& entries) {
  WireWriter table;
  table.Status(absl::OkStatus());
  for (const std::string& entry : entries) table.Text(entry);
  return table.bytes();
}

absl::StatusOr<std::vector<std::string>> DecodeTable(std::string_view frame, int size) {
  WireReader reader(frame);
  FUSECOMM_RETURN_IF_ERROR(reader.Status());
  std::vector<std::string> entries(size);
  for (std::string& entry : entries) entry = reader.Text();
  return entries;
}

absl::StatusOr<std::optional<std::string>> TakeFrame(std::string& buffer, size_t limit) {
  constexpr size_t kHeaderBytes = sizeof(uint64_t);
  if (buffer.size() < kHeaderBytes) return std::nullopt;
  const uint64_t length = WireReader(buffer).Number();
  if (length > limit) return Mismatch("what it sent is not fusecomm's protocol");
  if (buffer.size() - kHeaderBytes < length) return std::nullopt;
  std::string frame = buffer.substr(kHeaderBytes, length);
  buffer.erase(0, kHeaderBytes + length);
  return frame;
}

absl::Status FramedSocket::Send(std::string_view frame, Time deadline) const {
  return SendAll(socket_, WireWriter().Text(frame).bytes(), deadline);
}

absl::StatusOr<std::optional<std::string>> FramedSocket::TryReceive(size_t limit) {
  for (;;) {
    FUSECOMM_ASSIGN_OR_RETURN(std::optional<std::string> frame, TakeFrame(buffer_, limit));
    if (frame) return frame;
    std::array<char, 16384> chunk;
    const ssize_t bytes = recv(fd(), chunk.data(), chunk.size(), 0);
    if (bytes > 0) {
      buffer_.append(chunk.data(), bytes);
    } else if (bytes < 0 && errno == EAGAIN) {
      return std::nullopt;
    } else if (bytes == 0 || errno != EINTR) {
      return PeerLost("the connection closed");
    }
  }
}

absl::StatusOr<std::string> FramedSocket::Receive(size_t limit, Time deadline) {
  for (;;) {
    FUSECOMM_ASSIGN_OR_RETURN(std::optional<std::string> frame, TryReceive(limit));
    if (frame) return *std::move(frame);
    if (!WaitUntilReady(fd(), POLLIN, deadline)) return TimedOut("no answer");
  }
}

}  // namespace fusecomm
