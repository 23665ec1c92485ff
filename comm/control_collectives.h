// Small blocking collectives by which the library's own layers keep ranks in step.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "comm/communicator.h"

namespace fusecomm {

// Every rank's `text`, of any lengths.
absl::StatusOr<std::vector<std::string>> GatherText(Communicator& comm, std::string_view text);

// `root`'s `text`.
absl::StatusOr<std::string> BroadcastText(Communicator& comm, std::string_view text, int root);

// OK if `status` is OK on every rank; otherwise the lowest failed rank's, with its number.
absl::Status ShareStatus(Communicator& comm, const absl::Status& status);

}  // namespace fusecomm
