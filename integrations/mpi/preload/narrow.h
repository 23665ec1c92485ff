/* Functions with 64-bit counts, for an MPI that lacks them. A program that tests weak symbols, as
 * mpi4py does, finds ours and takes them for the MPI's. */
#ifndef FUSECOMM_INTEGRATIONS_MPI_PRELOAD_NARROW_H_
#define FUSECOMM_INTEGRATIONS_MPI_PRELOAD_NARROW_H_

#include "integrations/mpi/preload/loader.h"

enum { kMostArguments = 9 };

/* Calls `function`, which takes ints. `kinds` has a letter for each argument: "m" is the
 * communicator, "c" a count, "a" an array for each peer, and "l" one for each local rank. */
int CallNarrowed(void* function, const char* kinds, Word arguments[kMostArguments]);

#endif
