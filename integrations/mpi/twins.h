// Gives the MPI's communicators their twins, and takes them back.
//
// A twin is made inside the call that makes its communicator, where ranks wait for each other
// anyway. That takes milliseconds, so the twins of freed communicators are kept for later ones with
// the same members. A communicator without a twin is left to the MPI.
#pragma once

#include <array>
#include <atomic>

#include "integrations/mpi/twin.h"

namespace fusecomm::mpi {

// Each takes descriptors and memory, which a program with thousands of communicators needs itself.
inline constexpr size_t kMostTwins = 64;

// Every intercepted call searches this, with no lock.
struct TwinTable {
  std::atomic<size_t> used = 0;
  std::array<std::atomic<Handle>, kMostTwins> comms{};
  std::array<Twin*, kMostTwins> twins{};
};
inline constinit TwinTable twin_table;

inline Twin* TwinOf(Handle comm) {
  const size_t used = twin_table.used.load(std::memory_order_acquire);
  for (size_t place = 0; place < used; ++place) {
    if (twin_table.comms[place].load(std::memory_order_acquire) == comm && comm != 0)
      return twin_table.twins[place];
  }
  return nullptr;
}

// Collective over MPI_COMM_WORLD, and first. Returns why that has no twin, or nothing.
std::string StartTwins(const Settings& settings);

// Collective over `comm`, which is new, and may be MPI_COMM_NULL or an intercommunicator.
void MakeTwin(Handle comm);

// Collective over MPI_COMM_WORLD. Raises the failures that no call has raised yet.
Counters EndTwins();

}  // namespace fusecomm::mpi
