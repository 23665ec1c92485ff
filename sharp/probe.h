// Asks NCCL for SHARP, tries it, and brings all ranks to one verdict.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "sharp/policy.h"
#include "sharp/verdict.h"

namespace fusecomm::sharp {

enum class Function : uint8_t { kAllReduce, kReduceScatter, kAllGather };

// The ranks that decide together.
class Group {
 public:
  virtual bool has_failed() const = 0;

  // These three are collective. A start replaces the NCCL communicator of an earlier one.
  virtual absl::Status StartNccl(bool ask_for_sharp) = 0;
  virtual absl::Status RunOnGpus(Function function, size_t bytes) = 0;
  virtual absl::StatusOr<std::vector<std::string>> AllGather(std::string_view text) = 0;

  // These two need a start.
  virtual GroupInfo info() const = 0;
  virtual Evidence& evidence() = 0;

 protected:
  ~Group() = default;
};

// Collective. With Mode::kRequire, any verdict but "active" is a failure.
absl::StatusOr<Verdict> Request(Mode mode, Use use, Group& group);

}  // namespace fusecomm::sharp
