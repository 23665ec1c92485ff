// A new communicator for the ranks that are left of a failed one.
#pragma once

#include <memory>

#include "comm/bootstrap/join_listener.h"
#include "comm/communicator.h"

namespace fusecomm {

struct Regrouping {
  // A rank that stays silent for this long is left out, if the others have a quorum.
  Duration patience;
  Settings settings;
  std::vector<int> excluded;  // They count as dead.
};

// Every survivor calls it. It aborts `failed` if that has not failed yet.
absl::StatusOr<std::shared_ptr<Communicator>> Shrink(Communicator& failed, const Regrouping& how);

// Whether every rank's `vote` is yes. All survivors get the same answer, whoever dies meanwhile.
struct Agreement {
  bool is_yes;
  std::shared_ptr<Communicator> shrunk;  // If `comm` has failed.
};
absl::StatusOr<Agreement> Agree(Communicator& comm, bool vote, const Regrouping& how);

// What these and Grow() do once `old` has no more work. If all ranks are growing, one's `joiner`
// becomes a rank, unless it fails first.
absl::StatusOr<std::shared_ptr<Communicator>> Regroup(Communicator& old, const Regrouping& how,
                                                      bool is_growing, Joiner joiner);

}  // namespace fusecomm
