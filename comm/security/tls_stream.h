// TLS 1.3 over a non-blocking socket. Both sides prove a shared key, beside an ephemeral X25519
// exchange; there are no certificates. The cipher is AES-128-GCM.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/os/private_socket.h"
#include "comm/security/key.h"

struct ssl_st;

namespace fusecomm {

// Nothing here waits. A connection that is closed or reset gives PeerLost, and one whose bytes
// were changed on their way gives DataLoss.
class TlsStream {
 public:
  using Bytes = std::span<const std::byte>;
  // The key of that name, which the client sends in the clear.
  using KeyLookup = std::function<std::optional<Key>(std::string_view name)>;

  static absl::StatusOr<std::unique_ptr<TlsStream>> Client(PrivateSocket socket,
                                                           std::string key_name, const Key& key);
  static absl::StatusOr<std::unique_ptr<TlsStream>> Server(PrivateSocket socket, KeyLookup lookup);
  TlsStream(const TlsStream&) = delete;
  ~TlsStream();

  const Descriptor& socket() const { return socket_.descriptor(); }
  // What to wait for before the next call.
  pollfd awaited() const;
  const std::string& key_name() const { return key_name_; }

  // Whether it is complete. PermissionDenied if the other side is there, but lacks the key.
  absl::StatusOr<bool> Handshake();
  // Whether a server has accepted its client's first message, which a stranger could only replay.
  bool has_answered() const { return has_answered_; }

  // From here on the stream carries bulk data; without `encrypt`, as plain bytes. Both sides must
  // call it at the same place in the stream, with no backlog.
  void BeginData(bool encrypt);

  // Takes some of the bytes of `parts`, at most four, and returns how many.
  absl::StatusOr<size_t> Write(std::span<const Bytes> parts);
  // Bytes that were taken, but that the socket had no room for. Write() and Flush() pass them on.
  bool has_backlog() const { return backlog_sent_ < backlog_.size(); }
  absl::Status Flush();

  // 0 if nothing has arrived.
  absl::StatusOr<size_t> Read(std::span<std::byte> target);

  // AES-GCM is safe for 2^24.5 records under one key (RFC 8446, 5.5), which a job soon sends.
  uint64_t records_per_key = uint64_t{1} << 22;

 private:
  struct Callbacks;

  explicit TlsStream(PrivateSocket socket) : socket_(std::move(socket)) {}
  static absl::StatusOr<std::unique_ptr<TlsStream>> Create(PrivateSocket socket, KeyLookup lookup);

  absl::StatusOr<size_t> Encrypt(std::span<const Bytes> parts);
  absl::Status EncryptRecords(Bytes bytes);
  absl::StatusOr<size_t> Send(std::span<const Bytes> parts) const;
  size_t Receive(std::span<std::byte> target);

  PrivateSocket socket_;
  ssl_st* session_ = nullptr;
  KeyLookup lookup_;
  std::string key_name_;
  bool has_answered_ = false;
  bool is_plain_ = false;
  bool was_empty_ = false;  // The socket, at the last Receive().
  bool is_closed_ = false;
  uint64_t records_ = 0;  // Under the present key.
  std::vector<std::byte> joined_;
  std::string backlog_;
  size_t backlog_sent_ = 0;
};

}  // namespace fusecomm
