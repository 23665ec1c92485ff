#include "comm/bootstrap/hello.h"

#include "comm/core/wire.h"
#include "comm/membership/secret.h"

namespace fusecomm {
namespace {

constexpr std::string_view kMagic = "fusecomm";
constexpr const char* kKeyName = "job";

absl::Status Await(pollfd news, Deadline& deadline) {
  if (deadline.passed()) return TimedOut("no answer");
  deadline.Poll({&news, 1});
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReceiveSalt(const PrivateSocket& socket, const SocketAddress& address,
                                        Deadline& deadline) {
  std::string greeting(kMagic.size() + kSaltBytes, '\0');
  for (size_t received = 0; received < greeting.size();) {
    FUSECOMM_RETURN_IF_ERROR(Await({.fd = socket.fd(), .events = POLLIN}, deadline));
    const ssize_t bytes = recv(socket.fd(), &greeting[received], greeting.size() - received, 0);
    if (bytes == 0 || (bytes < 0 && errno != EAGAIN && errno != EINTR))
      return PeerLost("the connection to ", address.text, " closed");
    received += std::max<ssize_t>(bytes, 0);
  }
  if (greeting.starts_with(kMagic)) return greeting.substr(kMagic.size());
  return Mismatch("what answers at ", address.text,
                  " is another program, or an older release of fusecomm");
}

}  // namespace

std::string Hello::Encode() const {
  WireWriter writer;
  writer.Number(version).Number(rank).Number(size);
  return writer.Number(job_hash).Number(milliseconds_left).Text(job_ids).bytes();
}

Hello Hello::Decode(std::string_view frame) {
  WireReader reader(frame);
  return {reader.Number(), reader.Number(), reader.Number(),
          reader.Number(), reader.Number(), std::string(reader.Text())};
}

absl::StatusOr<Acceptor> AcceptorFor(Descriptor listener, std::string_view secret,
                                     size_t expected) {
  const std::string salt = SaltFor(secret);
  FUSECOMM_ASSIGN_OR_RETURN(const Key key, KeyOfSecret(secret, salt));
  const auto lookup = [key = key.For(kKeyName)](std::string_view name) {
    return name == kKeyName ? std::optional(key) : std::nullopt;
  };
  return Acceptor(std::move(listener), lookup, absl::StrCat(kMagic, salt), expected);
}

absl::StatusOr<FramedSocket> ProveSecret(Descriptor connection, const SocketAddress& address,
                                         std::string_view secret, Deadline& deadline) {
  PrivateSocket socket(std::move(connection));
  FUSECOMM_ASSIGN_OR_RETURN(const std::string salt, ReceiveSalt(socket, address, deadline));
  FUSECOMM_ASSIGN_OR_RETURN(const Key key, KeyOfSecret(secret, salt));
  FUSECOMM_ASSIGN_OR_RETURN(std::unique_ptr<TlsStream> stream,
                            TlsStream::Client(std::move(socket), kKeyName, key.For(kKeyName)));
  for (;;) {
    const absl::StatusOr<bool> is_complete = stream->Handshake();
    if (absl::IsPermissionDenied(is_complete.status())) {
      return Mismatch("the job at ", address.text,
                      " has refused this process, since its key differs. Unless that is another "
                      "job, ",
                      kHowToShareASecret);
    }
    FUSECOMM_RETURN_IF_ERROR(is_complete.status());
    if (*is_complete) return FramedSocket(std::move(stream));
    FUSECOMM_RETURN_IF_ERROR(Await(stream->awaited(), deadline));
  }
}

}  // namespace fusecomm
