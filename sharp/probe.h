// Asks NCCL for SHARP, tries it, and brings all ranks to one verdict.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "sharp/findings.h"

namespace fusecomm::sharp {

// The ranks that decide together.
class Group {
 public:
  virtual bool has_failed() const = 0;

  // These three are collective, and fail on all ranks or none. The first starts NCCL with SHARP.
  virtual absl::Status Start() = 0;
  virtual absl::Status Run(std::vector<Probe> probes) = 0;
  virtual absl::StatusOr<std::vector<std::string>> AllGather(std::string_view text) = 0;

  // These three need a start, which the first undoes.
  virtual void Discard() = 0;
  virtual GroupInfo info() const = 0;
  virtual Evidence& evidence() = 0;

 protected:
  ~Group() = default;
};

// Collective. With Mode::kRequire, any verdict but "active" is a failure.
absl::StatusOr<Verdict> Request(Mode mode, Use use, bool reproducible, Group& group);

}  // namespace fusecomm::sharp
