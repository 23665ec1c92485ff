// MPI_Iallreduce's requests, and the functions that test and wait for requests.
//
// Ours are generalized requests of the MPI, so they mix with its own in any array. Only a thread
// inside an MPI call may complete one. While any is outstanding, each wait therefore becomes a loop
// that makes progress, completes what is done, and asks the MPI's matching test.
#pragma once

#include <functional>

#include "integrations/mpi/intercepted.h"
#include "integrations/mpi/twin.h"

namespace fusecomm::mpi {

// `in_mpi` starts the same call in the MPI, and writes its request to the given address.
int StartAllReduce(Twin& twin, const Call& call, const std::function<int(void*)>& in_mpi,
                   void* request);

void InterceptWaits(fusecomm_mpi_redirect redirect);

}  // namespace fusecomm::mpi
