// This process's communicators: the world, and a group for each list of devices that XLA uses.
#pragma once

#include <list>
#include <mutex>
#include <shared_mutex>
#include <span>
#include <string>
#include <vector>

#include "fusecomm.h"

namespace fusecomm::jax {

struct Group {
  std::vector<int> members;  // Their ranks in the world, which are JAX's process indices.
  int rank = 0;
  fusecomm_comm* comm = nullptr;  // Null if the job has failed or stopped.
  std::mutex turn;                // A communicator takes collectives from one thread at a time.
};

// Any thread may call it. The first failure in any group aborts all the others, so that the ranks
// that were waiting for this one report the same cause.
class Job {
 public:
  // Collective, and takes over `all`. `devices` has each rank's global device id, and `log` is a
  // descriptor for fusecomm_log_to_descriptor(). If it fails, failure() says why.
  void Start(fusecomm_comm* all, std::span<const int64_t> devices, int log);
  // Fails the job, and so ends pending calls. `reason` completes "rank N ...".
  void Abort(const std::string& reason);
  // Destroys every communicator. Unless the job has failed, it waits up to `seconds` (0: the
  // timeout) for the other ranks to stop too. Returns whether they all have.
  bool Stop(double seconds);

  // Collective among the devices' processes. XLA ignores errors here, so they show in Run().
  Group& MakeGroup(std::span<const int64_t> devices);
  void DestroyGroup(Group& group);

  // Calls `collective` with the group's communicator. If that fails, failure() says why.
  template <typename Collective>
  bool Run(Group& group, Collective collective) {
    const std::shared_lock alive(lifetime_);
    const std::lock_guard lock(group.turn);
    if (group.comm != nullptr && collective(group.comm) == FUSECOMM_OK) return true;
    Fail(Explain(fusecomm_last_error(), group.members));
    return false;
  }

  // The first failure, with ranks numbered as in the world; or nothing.
  std::string failure();

 private:
  static std::string Explain(const std::string& message, std::span<const int> members);
  // The context is the Group, or null for the world.
  static void Log(fusecomm_log_level level, const char* message, void* context);
  // Needs `lifetime_`.
  void Fail(const std::string& message);

  std::shared_mutex lifetime_;      // Shared to use a communicator, and exclusive to destroy one.
  fusecomm_comm* world_ = nullptr;  // Only for forming groups.
  fusecomm_comm* exit_ = nullptr;   // It outlasts the others, whose end tells peers not to wait.
  std::vector<int64_t> devices_;
  intptr_t log_ = -1;

  std::mutex mutex_;  // Guards what follows.
  std::list<Group> groups_;
  std::string failure_;
};

Job& TheJob();

}  // namespace fusecomm::jax
