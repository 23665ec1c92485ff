// A pretended NCCL communicator: its start and its end, and how a group of calls becomes a kernel.
// With DOUBLES_DEAD_PEER=error a dead peer is an error, as over sockets; otherwise it is a hang.
// With DOUBLES_MISMATCH=hang collectives that differ hang; otherwise they end with garbage.
// With DOUBLES_PXN=1 messages to other nodes pass through the other ranks of this one.
#pragma once

#include <nccl.h>

#include <list>
#include <optional>
#include <span>
#include <thread>

#include "tests/doubles/device.h"
#include "tests/doubles/fabric.h"
#include "tests/doubles/wire.h"

// Never freed, so that a later use can be reported.
struct ncclComm {
  int rank;
  int size;
  ncclConfig_t config;
  std::optional<fusecomm::doubles::Wire> wire;
  std::optional<fusecomm::doubles::Fabric> fabric;
  ncclResult_t state = ncclSuccess;
  std::thread job;
  std::atomic<int> callers = 0;
  bool aborted = false;
  bool gone = false;
};

namespace fusecomm::doubles {

// The calls between a start and an end, which run together.
struct Group {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  size_t signature = 0;  // Of the latest collective.
  std::vector<Transfer> transfers;
  std::list<std::vector<std::byte>> inboxes;
  std::vector<std::function<void()>> epilogues;
  std::vector<std::span<std::byte>> outputs;
  bool has_algorithms = true;
  std::vector<ncclComm_t> aborted;  // They are freed at its end.
};

// Enters a function that takes a communicator, which is for one thread at a time.
class Use {
 public:
  Use(const char* function, ncclComm_t comm, bool may_be_in_progress = false);
  ~Use() { --comm_->callers; }
  Use(const Use&) = delete;

 private:
  ncclComm_t comm_;
  std::unique_lock<std::mutex> lock_;
};

// Null outside ncclGroupStart and ncclGroupEnd.
Group* OpenGroup();
ncclResult_t Reclaim(ncclComm_t comm);
ncclResult_t Launch(const std::shared_ptr<Group>& group);

}  // namespace fusecomm::doubles
