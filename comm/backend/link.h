// How send/recv messages travel. A link only carries them; the tag matcher matches them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "comm/core/dtype.h"
#include "comm/core/numbers.h"

namespace fusecomm {

// A message up to this size travels at once. A longer one waits until its recv is posted.
inline constexpr size_t kEagerMessageBytes = 32 * kKiB;

struct Envelope {
  enum class Kind : uint16_t {
    kEager,    // `bytes` bytes follow, for the recv that matches `tag`.
    kOffer,    // The sender has `bytes` bytes for `tag`, under `id`.
    kAccept,   // The receiver has posted the recv for `id`.
    kBody,     // The `bytes` bytes of the accepted `id` follow.
    kTaken,    // Instead of those two: the receiver has read `id` from the sender's memory.
    kClosing,  // The sender starts nothing more. It has started `tag` collectives.
  };

  Envelope() = default;
  Envelope(Kind its_kind, uint32_t its_id, uint64_t its_tag = 0, uint64_t its_bytes = 0,
           DType its_dtype = DType::kUint8)
      : kind(its_kind),
        dtype(static_cast<uint16_t>(its_dtype)),
        id(its_id),
        tag(its_tag),
        bytes(its_bytes) {}

  Kind kind;
  uint16_t dtype;
  uint32_t id;
  uint64_t tag;
  uint64_t bytes;

  size_t payload_bytes() const { return kind == Kind::kEager || kind == Kind::kBody ? bytes : 0; }
};

// What a link reports to.
class LinkListener {
 public:
  // Whether it fits what this rank has sent. A link that a network can disturb asks this first.
  virtual bool Expects(int peer, const Envelope& envelope) = 0;
  // Any kind but kBody. `payload` lasts for the call.
  virtual void Delivered(int peer, const Envelope& envelope, const std::byte* payload) = 0;
  // Where the body that `peer` sends under `id` belongs, and that all of it is there.
  virtual std::byte* BodyTarget(int peer, uint32_t id) = 0;
  virtual void BodyLanded(int peer, uint32_t id) = 0;
  // The link no longer needs the payload that was posted with `token`.
  virtual void Sent(void* token) = 0;

 protected:
  ~LinkListener() = default;
};

class Link {
 public:
  // Envelopes reach each peer in the order of posting. Sent() follows unless `token` is null. The
  // `payload` of an offer stays where it is.
  virtual void Post(int peer, const Envelope& envelope, const std::byte* payload, void* token) = 0;

 protected:
  ~Link() = default;
};

}  // namespace fusecomm
