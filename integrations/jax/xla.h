// Everything that depends on XLA's private C++ interfaces.
//
// XLA's CPU collectives can run over MPI, but its MPI calls leave things out. A split does not list
// the group's members, so the splits of two different groups can meet and give wrong sums. Counts
// are cut to 32 bits, a bool is passed as a byte, and float16 is refused. So we wrap the virtual
// methods that make those calls. Each wrapper notes its arguments for the calling thread, and then
// calls XLA's own method. Methods are found by their full signatures, so that a jaxlib in which
// they have changed is refused.
#pragma once

#include <vector>

#include "fusecomm.h"
#include "integrations/jax/symbols.h"

namespace fusecomm::jax {

// The symbols that this file and mpi.h need.
Symbols SymbolsOfJaxlib(const char* path);

// Throws std::runtime_error if this jaxlib is not as expected. Call it once.
void WrapXlaMethods(const Symbols& jaxlib);

// The global device ids of the group that this thread is making, in the order of their ranks.
const std::vector<int64_t>& DevicesOfNewGroup();

// One rank's part of the collective that this thread is running.
struct Operand {
  fusecomm_dtype dtype;
  size_t count;

  size_t bytes() const { return count * fusecomm_dtype_bytes(dtype); }
};
Operand CurrentOperand();

}  // namespace fusecomm::jax
