// The MPI functions that XLA calls, on the C ABI.
//
// jaxlib has MPItrampoline built in, which calls MPI through a table of variables. It fills them
// from a library only while jaxlib is being loaded, and most programs import JAX before they call
// us. So we fill in the ones that XLA uses.
#pragma once

#include "integrations/jax/symbols.h"

namespace fusecomm::jax {

// Throws std::runtime_error if this jaxlib lacks one of them.
void BindMpi(const Symbols& jaxlib);

}  // namespace fusecomm::jax
