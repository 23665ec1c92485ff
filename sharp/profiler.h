// Gets our profiler plug-in into NCCL, and its evidence out.
#pragma once

#include <mutex>
#include <string>

#include "sharp/algorithm_counts.h"

namespace fusecomm::sharp {

// NCCL looks for a profiler when a communicator starts, only in the environment, and never again if
// it finds none. So every start, with SHARP or without, happens inside one of these: it sets
// NCCL_PROFILER_PLUGIN unless the user has, and unsets it afterwards.
class ProfilerOffer {
 public:
  ProfilerOffer();
  ProfilerOffer(const ProfilerOffer&) = delete;
  ~ProfilerOffer();
};

// Counts for the NCCL communicator that is given name(). It must outlive that.
class ProfilerSubscription {
 public:
  ProfilerSubscription();
  ProfilerSubscription(const ProfilerSubscription&) = delete;
  ~ProfilerSubscription();

  const char* name() const { return name_.c_str(); }
  const AlgorithmCounts& counts() const { return counts_; }

 private:
  std::string name_;
  AlgorithmCounts counts_{};
};

// Why a ProfilerSubscription may have heard nothing.
std::string WhyNoEvidence();

}  // namespace fusecomm::sharp
