// Hands the shared file and every rank's handles around one host, through its first rank.
//
// The three steps never wait for a rank that may have died: the caller runs an exchange among all
// ranks between one step and the next, and that notices deaths.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "comm/backend/shm/shared_file.h"
#include "comm/os/mutex.h"
#include "comm/os/process_handles.h"

namespace fusecomm::shm {

// Lets a rank's communicators share one set of handles for each peer, so that descriptors do not
// run out.
class ProcessHandleCache {
 public:
  std::shared_ptr<const ProcessHandles> Share(uint64_t process_id, ProcessHandles handles);

 private:
  Mutex mutex_;
  std::map<uint64_t, std::weak_ptr<const ProcessHandles>> known_ ABSL_GUARDED_BY(mutex_);
};

struct LocalResources {
  SharedFile file;
  std::vector<ProcessHandles> processes;  // By local rank.
};

class Handshake {
 public:
  // Any rank may turn out to be the first of its host. `token` is unique to this rank and attempt.
  absl::Status Open(uint64_t token);

  absl::Status Offer(uint64_t leader_token, int local_rank, const ProcessHandles& own,
                     Time deadline);

  // `ranks` are the communicator's numbers of the local ranks.
  absl::StatusOr<LocalResources> Complete(int local_rank, std::span<const int> ranks,
                                          Time deadline);

 private:
  Descriptor listener_;
  Descriptor to_leader_;
};

}  // namespace fusecomm::shm
