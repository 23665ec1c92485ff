// Compares the calls that were left to the MPI uncompared, when they have led to a stall.
//
// A rank that stays in one call sends that call's record to its two neighbours, and waits for
// theirs. If the ranks disagree, then two neighbours do, and the one that is further on finds the
// other's call in its log. The pending recvs also let `fusecomm status` see who is awaited.
#pragma once

#include <chrono>
#include <vector>

#include "integrations/mpi/call_log.h"
#include "integrations/mpi/communicator.h"

namespace fusecomm::mpi {

class Watchdog {
 public:
  static constexpr std::chrono::milliseconds kInterval{200};

  Watchdog(Communicator& comm, const CallLog& log);
  ~Watchdog();

  // Once in each interval. It sends and receives only if some rank `may_skip` comparisons.
  void Tick(bool has_pending_operations, bool may_skip);

  // Whether the communicator failed a while ago, but the MPI has not let this rank out of its call.
  bool IsStuckInMpi() const;

 private:
  struct Neighbour {
    int rank = 0;
    fusecomm_request* send = nullptr;
    fusecomm_request* recv = nullptr;
    CallLog::Record sent{};
    CallLog::Record received{};
  };

  void Tell(Neighbour& neighbour);
  void Listen(Neighbour& neighbour);
  void StopListening(Neighbour& neighbour);
  void Compare(const Neighbour& neighbour);
  bool Finish(fusecomm_request*& request);

  Communicator& comm_;
  const CallLog& log_;
  std::vector<Neighbour> neighbours_;
  uint64_t count_at_last_tick_ = 0;
  int ticks_stuck_ = 0;
};

}  // namespace fusecomm::mpi
