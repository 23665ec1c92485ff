// Gets our profiler plug-in into NCCL, and its evidence out.
#pragma once

#include <mutex>
#include <string>

#include "sharp/algorithm_counts.h"

namespace fusecomm::sharp {

// NCCL looks for its plugins when the process's first communicator starts, and never again. This
// loads our profiler under the name that it tries by default, unless the user has one of their own.
// And since NCCL before 2.30 forgets NCCL_NET_PLUGIN when its last communicator goes, it has NCCL
// keep that plugin, through a variable.
void PreparePlugins();

// The same for one start of ours, after which the variable goes again.
class PluginScope {
 public:
  PluginScope();
  PluginScope(const PluginScope&) = delete;
  ~PluginScope();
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
