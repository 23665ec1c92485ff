// What a connection is bound to. Its TLS key is that of one rank of one communicator, so the
// handshake fails anywhere else; the first frame then names the rank at the other end.
#pragma once

#include <optional>
#include <string>

#include "comm/core/wire.h"
#include "comm/security/key.h"

namespace fusecomm::tcp {

struct Endpoint {
  std::string name;
  Key key;
};

// The endpoints of one communicator for one purpose. Its key opens nothing else of the job's.
struct Endpoints {
  static Endpoints Of(const Key& job_key, const std::string& name) {
    return {name, job_key.For(name)};
  }
  Endpoint OfRank(int rank) const {
    std::string own = absl::StrCat(name, "/", rank);
    return {own, key.For(own)};
  }

  std::string name;
  Key key;
};

struct Hello {
  uint64_t rank = 0;
  // Set if this is not that rank, but a witness of its end. The connection has then done its job.
  std::optional<uint64_t> last_vote;

  std::string Encode() const {
    WireWriter writer;
    writer.Number(rank);
    return (last_vote ? writer.Number(*last_vote) : writer).bytes();
  }
  static std::optional<Hello> Decode(std::string_view frame) {
    WireReader reader(frame);
    Hello hello{reader.Number()};
    if (!reader.done()) hello.last_vote = reader.Number();
    return reader.ok() && reader.done() ? std::optional(hello) : std::nullopt;
  }
};

// The replies to a hello.
inline constexpr std::string_view kAccepted = "accepted";
inline constexpr std::string_view kCrossed = "crossed";  // With one the other way, which is kept.
inline constexpr std::string_view kLost = "lost";        // The two had a connection before.

}  // namespace fusecomm::tcp
