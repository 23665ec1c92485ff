// A rank's connection to its launcher, which tells other hosts when the rank has ended. That lets a
// job survive the only rank of a host. witness.h has the other side.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/membership/quorum.h"
#include "comm/os/mutex.h"
#include "comm/os/private_socket.h"
#include "comm/transport/tcp/endpoint.h"

namespace fusecomm {

inline constexpr const char* kWitnessVariable = "FUSECOMM_WITNESS";

// One rank of one communicator, and whom to tell of its end.
struct Enlistment {
  struct Recipient {
    int rank;
    int port;
    std::vector<std::string> hosts;
  };

  std::string Encode() const;
  static std::optional<Enlistment> Decode(std::string_view bytes);
  std::string name() const { return absl::StrCat(endpoints.name, "/", rank); }

  tcp::Endpoints endpoints;
  int rank;
  std::vector<Recipient> recipients;
};

// A frame has one of these, the enlistment's name, and a text.
enum class WitnessTopic : uint64_t {
  kEnlist,   // The text is the Enlistment.
  kVote,     // The text is the vote.
  kDismiss,  // Nobody needs to hear of its end.
  kEnd,      // It will never vote again. The end of the connection says so for all of them.
  kGiveUp,   // The job has failed for good, so no rank is to be replaced. It has no name.
};

class WitnessLink {
 public:
  // Without a launcher that offers it, this does nothing and succeeds.
  absl::Status Tell(WitnessTopic topic, const std::string& name, std::string_view text = "");

 private:
  Mutex mutex_;
  bool has_tried_ ABSL_GUARDED_BY(mutex_) = false;
  PrivateSocket socket_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

// An enlistment that the launcher holds for as long as this lives.
class Enlisted {
 public:
  Enlisted(WitnessLink& witness, const Enlistment& enlistment);
  Enlisted(const Enlisted&) = delete;
  ~Enlisted() { witness_.Tell(last_word_, name_).IgnoreError(); }

  absl::Status RecordVote(Vote vote);
  // Its end will be no news: the communicator has worked until then, or has a successor.
  void Dismiss() { last_word_ = WitnessTopic::kDismiss; }

 private:
  WitnessLink& witness_;
  const std::string name_;
  WitnessTopic last_word_ = WitnessTopic::kEnd;
};

}  // namespace fusecomm
