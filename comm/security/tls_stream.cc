#include "comm/security/tls_stream.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <array>
#include <new>

#include "comm/core/numbers.h"
#include "comm/security/openssl.h"

namespace fusecomm {
namespace {

constexpr size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
// OpenSSL would make a system call for each record. This many bytes share one, and stay in cache.
constexpr size_t kBatchBytes = 256 * kKiB;

absl::Status Closed() { return PeerLost("the connection closed"); }

}  // namespace

struct TlsStream::Callbacks {
  static TlsStream& Of(SSL* session) { return *static_cast<TlsStream*>(SSL_get_app_data(session)); }
  static TlsStream& Of(BIO* bio) { return *static_cast<TlsStream*>(BIO_get_data(bio)); }

  // OpenSSL takes a shared key in the form of a session to resume.
  static SSL_SESSION* SessionOf(SSL* session) {
    constexpr std::array<unsigned char, 2> kAes128GcmSha256 = {0x13, 0x01};
    TlsStream& stream = Of(session);
    const std::optional<Key> key = stream.lookup_(stream.key_name_);
    SSL_SESSION* const shared = key ? SSL_SESSION_new() : nullptr;
    if (shared != nullptr) {
      SSL_SESSION_set1_master_key(shared, BytesOf(key->bytes()), Key::kBytes);
      SSL_SESSION_set_cipher(shared, SSL_CIPHER_find(session, kAes128GcmSha256.data()));
      SSL_SESSION_set_protocol_version(shared, TLS1_3_VERSION);
    }
    return shared;
  }

  static int OfferKey(SSL* session, const EVP_MD* /*hash*/, const unsigned char** name,
                      size_t* name_bytes, SSL_SESSION** shared) {
    *name = BytesOf(Of(session).key_name_);
    *name_bytes = Of(session).key_name_.size();
    *shared = SessionOf(session);
    return *shared != nullptr ? 1 : 0;
  }

  static int FindKey(SSL* session, const unsigned char* name, size_t name_bytes,
                     SSL_SESSION** shared) {
    Of(session).key_name_.assign(reinterpret_cast<const char*>(name), name_bytes);
    *shared = SessionOf(session);
    return *shared != nullptr ? 1 : 0;
  }

  static int Write(BIO* bio, const char* data, size_t bytes, size_t* written) {
    try {
      Of(bio).backlog_.append(data, bytes);
    } catch (const std::bad_alloc&) {
      return 0;
    }
    *written = bytes;
    return 1;
  }

  static int Read(BIO* bio, char* data, size_t bytes, size_t* read) {
    *read = Of(bio).Receive({reinterpret_cast<std::byte*>(data), bytes});
    BIO_clear_retry_flags(bio);
    if (Of(bio).was_empty_) BIO_set_retry_read(bio);
    return *read > 0 ? 1 : 0;
  }

  static const BIO_METHOD* Method() {
    static const BIO_METHOD* const kMethod = [] {
      BIO_METHOD* const method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "fusecomm");
      BIO_meth_set_write_ex(method, Write);
      BIO_meth_set_read_ex(method, Read);
      BIO_meth_set_ctrl(method, [](BIO*, int command, long, void*) {
        return command == BIO_CTRL_FLUSH ? 1L : 0L;
      });
      return method;
    }();
    return kMethod;
  }

  static SSL_CTX* Context() {
    static SSL_CTX* const kContext = []() -> SSL_CTX* {
      StartOpenSsl();
      SSL_CTX* const context = SSL_CTX_new(TLS_method());
      if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
          SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1 ||
          SSL_CTX_set1_groups_list(context, "X25519") != 1)
        return nullptr;
      SSL_CTX_set_num_tickets(context, 0);
      SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
      SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
      SSL_CTX_set_psk_use_session_callback(context, OfferKey);
      SSL_CTX_set_psk_find_session_callback(context, FindKey);
      return context;
    }();
    return kContext;
  }
};

absl::StatusOr<std::unique_ptr<TlsStream>> TlsStream::Create(PrivateSocket socket,
                                                             KeyLookup lookup) {
  std::unique_ptr<TlsStream> stream(new TlsStream(std::move(socket)));
  stream->lookup_ = std::move(lookup);
  stream->session_ = SSL_new(Callbacks::Context());
  BIO* const bio = stream->session_ != nullptr ? BIO_new(Callbacks::Method()) : nullptr;
  if (bio == nullptr) return OpenSslFailure("start a connection");
  BIO_set_data(bio, stream.get());
  BIO_set_init(bio, 1);
  SSL_set_bio(stream->session_, bio, bio);
  SSL_set_app_data(stream->session_, stream.get());
  return stream;
}

absl::StatusOr<std::unique_ptr<TlsStream>> TlsStream::Client(PrivateSocket socket,
                                                             std::string key_name, const Key& key) {
  FUSECOMM_ASSIGN_OR_RETURN(std::unique_ptr<TlsStream> stream,
                            Create(std::move(socket), [key](std::string_view) { return key; }));
  stream->key_name_ = std::move(key_name);
  // No authority is trusted, so a server cannot show a certificate in place of the key.
  SSL_set_verify(stream->session_, SSL_VERIFY_PEER, nullptr);
  SSL_set_connect_state(stream->session_);
  return stream;
}

absl::StatusOr<std::unique_ptr<TlsStream>> TlsStream::Server(PrivateSocket socket,
                                                             KeyLookup lookup) {
  FUSECOMM_ASSIGN_OR_RETURN(std::unique_ptr<TlsStream> stream,
                            Create(std::move(socket), std::move(lookup)));
  SSL_set_accept_state(stream->session_);
  return stream;
}

TlsStream::~TlsStream() { SSL_free(session_); }

pollfd TlsStream::awaited() const {
  return {.fd = socket_.fd(), .events = static_cast<short>(POLLIN | (has_backlog() ? POLLOUT : 0))};
}

absl::StatusOr<bool> TlsStream::Handshake() {
  was_empty_ = false;
  const bool is_complete = SSL_do_handshake(session_) == 1;
  const absl::Status flushed = Flush();  // Also an alert, which tells the other side why.
  if (is_complete && SSL_session_reused(session_) == 1) {
    if (!flushed.ok()) return flushed;
    return true;
  }
  if (!is_complete && was_empty_) {
    has_answered_ = SSL_session_reused(session_) == 1;
    return false;
  }
  const std::string reason = TakeOpenSslReason();
  if (is_closed_) return Closed();
  return Error(absl::StatusCode::kPermissionDenied, reason);
}

// Until now OpenSSL has read one record at a time, and so nothing of what follows. Its buffer stays
// at the size of one, since it moves all that is left there after each.
void TlsStream::BeginData(bool encrypt) {
  is_plain_ = !encrypt;
  if (encrypt) SSL_set_read_ahead(session_, 1);
}

absl::StatusOr<size_t> TlsStream::Send(std::span<const Bytes> parts) const {
  std::array<iovec, 4> vectors;
  std::ranges::transform(parts, vectors.begin(), [](Bytes part) {
    return iovec{const_cast<std::byte*>(part.data()), part.size()};
  });
  const msghdr message{.msg_iov = vectors.data(), .msg_iovlen = parts.size()};
  const ssize_t sent = parts.size() == 1
                           ? send(socket_.fd(), parts[0].data(), parts[0].size(), MSG_NOSIGNAL)
                           : sendmsg(socket_.fd(), &message, MSG_NOSIGNAL);
  if (sent < 0 && errno != EAGAIN && errno != EINTR) return Closed();
  return std::max<ssize_t>(sent, 0);
}

size_t TlsStream::Receive(std::span<std::byte> target) {
  const ssize_t bytes = recv(socket_.fd(), target.data(), target.size(), 0);
  was_empty_ = bytes < 0 && (errno == EAGAIN || errno == EINTR);
  is_closed_ = bytes <= 0 && !was_empty_;
  return std::max<ssize_t>(bytes, 0);
}

absl::Status TlsStream::Flush() {
  if (!has_backlog()) return absl::OkStatus();
  const Bytes rest = std::as_bytes(std::span(backlog_)).subspan(backlog_sent_);
  FUSECOMM_ASSIGN_OR_RETURN(const size_t sent, Send({&rest, 1}));
  backlog_sent_ += sent;
  if (!has_backlog()) backlog_.resize(backlog_sent_ = 0);
  return absl::OkStatus();
}

absl::Status TlsStream::EncryptRecords(Bytes bytes) {
  if (bytes.empty()) return absl::OkStatus();
  if (records_ >= records_per_key && SSL_key_update(session_, SSL_KEY_UPDATE_NOT_REQUESTED) == 1)
    records_ = 0;
  records_ += CeilDiv(bytes.size(), kRecordBytes);
  size_t written = 0;
  return SSL_write_ex(session_, bytes.data(), bytes.size(), &written) == 1
             ? absl::OkStatus()
             : OpenSslFailure("encrypt a message");
}

// A record costs as much as copying some KiB, so short parts share one.
absl::StatusOr<size_t> TlsStream::Encrypt(std::span<const Bytes> parts) {
  constexpr size_t kLongestJoinedBytes = 8 * kKiB;
  size_t taken = 0;
  joined_.clear();
  for (; !parts.empty() && parts[0].size() <= kLongestJoinedBytes; parts = parts.subspan(1)) {
    joined_.insert(joined_.end(), parts[0].begin(), parts[0].end());
    taken += parts[0].size();
  }
  FUSECOMM_RETURN_IF_ERROR(EncryptRecords(joined_));
  if (parts.empty()) return taken;
  const Bytes batch = parts[0].first(std::min(parts[0].size(), kBatchBytes));
  FUSECOMM_RETURN_IF_ERROR(EncryptRecords(batch));
  return taken + batch.size();
}

absl::StatusOr<size_t> TlsStream::Write(std::span<const Bytes> parts) {
  if (is_plain_) return Send(parts);
  FUSECOMM_RETURN_IF_ERROR(Flush());
  if (has_backlog()) return 0;
  FUSECOMM_ASSIGN_OR_RETURN(const size_t taken, Encrypt(parts));
  FUSECOMM_RETURN_IF_ERROR(Flush());
  return taken;
}

absl::StatusOr<size_t> TlsStream::Read(std::span<std::byte> target) {
  size_t bytes = 0;
  was_empty_ = false;
  if (is_plain_) {
    bytes = Receive(target);
  } else if (SSL_read_ex(session_, target.data(), target.size(), &bytes) != 1 && !was_empty_) {
    const std::string reason = TakeOpenSslReason();
    if (is_closed_) return Closed();
    Flush().IgnoreError();
    return Error(absl::StatusCode::kDataLoss, "TLS: ", reason);
  }
  if (is_closed_) return Closed();
  return bytes;
}

}  // namespace fusecomm
