// What python/fusecomm/jax/_native.py calls. Texts last until the thread's next call.
#include <stdexcept>

#include "integrations/jax/job.h"
#include "integrations/jax/mpi.h"
#include "integrations/jax/xla.h"

namespace fusecomm::jax {
namespace {
thread_local std::string returned_text;
}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Sends the MPI collectives of the loaded jaxlib at `path` to us. Returns why not, or "".
const char* fusecomm_jax_attach(const char* path) {
  try {
    const Symbols jaxlib = SymbolsOfJaxlib(path);
    WrapXlaMethods(jaxlib);
    BindMpi(jaxlib);
    return "";
  } catch (const std::exception& error) {
    return (returned_text = error.what()).c_str();
  }
}

// Returns why it has failed, or "".
const char* fusecomm_jax_start(fusecomm_comm* all, const int64_t* devices, int log) {
  TheJob().Start(all, std::span(devices, fusecomm_comm_size(all)), log);
  return (returned_text = TheJob().failure()).c_str();
}

void fusecomm_jax_abort(const char* reason) { TheJob().Abort(reason); }

bool fusecomm_jax_stop(double seconds) { return TheJob().Stop(seconds); }
}
#pragma GCC visibility pop

}  // namespace fusecomm::jax
