// Hands the shared file and every rank's contact around one host, through its first rank.
//
// The three steps never wait for a rank that may have died: the caller runs an exchange among all
// ranks between one step and the next, and that notices deaths.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "comm/os/contact.h"
#include "comm/shm/shared_file.h"

namespace fusecomm::shm {

// Lets a rank's communicators share one contact for each peer, so that descriptors do not run out.
class ContactBook {
 public:
  std::shared_ptr<const Contact> Share(uint64_t process_id, Contact contact);

 private:
  std::mutex mutex_;
  std::map<uint64_t, std::weak_ptr<const Contact>> known_ ABSL_GUARDED_BY(mutex_);
};

struct Neighbourhood {
  SharedFile file;
  std::vector<Contact> contacts;  // By local rank.
};

class Handshake {
 public:
  // Any rank may turn out to be the first of its host. `token` is unique to this rank and attempt.
  absl::Status Open(uint64_t token);

  absl::Status Offer(uint64_t leader_token, int local_rank, const Contact& own, Time deadline);

  // `ranks` are the communicator's numbers of the local ranks.
  absl::StatusOr<Neighbourhood> Complete(int local_rank, std::span<const int> ranks, Time deadline);

 private:
  Descriptor listener_;
  Descriptor to_leader_;
};

}  // namespace fusecomm::shm
