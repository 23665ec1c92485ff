// FUSECOMM_TRACE: one file, in the JSON format that Perfetto reads, to which all ranks add.
#pragma once

#include <string>
#include <vector>

#include "comm/os/clock.h"
#include "comm/os/descriptor.h"
#include "comm/os/mutex.h"
#include "comm/os/status.h"

namespace fusecomm {

// The file is whole JSON whenever no rank holds its lock.
class Tracer {
 public:
  // Null without the variable. The process's first call names its rank, and rank 0 empties the
  // file; no rank has anything to add before it has met rank 0.
  static absl::StatusOr<Tracer*> OfThisProcess(int rank);

  // Something that ends now.
  void Record(std::string_view category, std::string_view name, Time start, size_t bytes);
  void Flush();

 private:
  Tracer(Descriptor file, int rank);
  void FlushLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Descriptor file_;
  const int rank_;
  const uint32_t fork_generation_;
  const Duration wall_clock_lead_;  // Hosts share no other clock.

  Mutex mutex_;
  std::string events_ ABSL_GUARDED_BY(mutex_);
  // Perfetto drops what overlaps on one track, so each event takes the first that is free.
  struct Track {
    bool compute;
    Time busy_until;
  };
  std::vector<Track> tracks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fusecomm
