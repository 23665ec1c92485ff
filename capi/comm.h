// What the ways of making a communicator share.
#pragma once

#include "capi/boundary.h"

namespace fusecomm::capi {

absl::StatusOr<Settings> Override(Settings settings, const fusecomm_comm_options& options);

// For one that is made from `parent`. Also checks the pointers, and clears `*group`.
absl::StatusOr<Settings> GroupSettings(const fusecomm_comm* parent,
                                       const fusecomm_comm_options* given, fusecomm_comm** group);

absl::Status HandOut(absl::StatusOr<std::shared_ptr<Communicator>> created, fusecomm_comm** comm);

// Whether the options name a way of meeting other than the rendezvous.
inline bool HasOtherStartUp(const fusecomm_comm_options& options) {
  return options.store != nullptr || options.bootstrap != nullptr || options.unique_id != nullptr;
}

}  // namespace fusecomm::capi
