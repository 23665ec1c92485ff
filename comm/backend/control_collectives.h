// Small blocking collectives by which the library's own layers keep ranks in step.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "comm/backend/operation.h"

namespace fusecomm {

// A communicator, as the layers below it know it.
class ControlGroup {
 public:
  ControlGroup(int rank, int size) : rank_(rank), size_(size) {}

  int rank() const { return rank_; }
  int size() const { return size_; }

  absl::Status Run(const Call& call) { return Run(call, {}); }
  virtual absl::Status Run(const Call& call, const CallOptions& options) = 0;

 protected:
  ~ControlGroup() = default;

 private:
  const int rank_;
  const int size_;
};

// Every rank's `text`, of any lengths.
absl::StatusOr<std::vector<std::string>> GatherText(ControlGroup& group, std::string_view text);

// `root`'s `text`.
absl::StatusOr<std::string> BroadcastText(ControlGroup& group, std::string_view text, int root);

// OK if `status` is OK on every rank; otherwise the lowest failed rank's, with its number.
absl::Status ShareStatus(ControlGroup& group, const absl::Status& status);

}  // namespace fusecomm
