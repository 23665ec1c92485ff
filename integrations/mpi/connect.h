// Makes a fusecomm communicator over one of the MPI's.
#pragma once

#include <array>
#include <string>

#include "fusecomm.h"
#include "integrations/mpi/library.h"

namespace fusecomm::mpi {

struct Connection {
  fusecomm_comm* comm = nullptr;  // Null on all ranks if any has failed.
  std::string error;              // Only on a rank that knows the cause.
  bool is_on_shared_memory = false;
  // The time of a non-blocking call is hidden in the program's own work, where the tuner cannot
  // see it. Off shared memory, the MPI may have a much faster network than ours.
  bool suits_non_blocking_calls = false;
};

// Collective.
Connection Connect(Handle comm);

// Collective. Each value becomes its maximum over the ranks.
template <size_t kCount>
void Maximise(std::array<int64_t, kCount>& values, Handle comm) {
  std::array<int64_t, kCount> own = values;
  pmpi.Allreduce(own.data(), values.data(), kCount, pmpi.int64, pmpi.max, comm);
}

}  // namespace fusecomm::mpi
