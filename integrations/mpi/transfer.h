// An MPI collective as one call of fusecomm.
#pragma once

#include "integrations/mpi/queue.h"
#include "integrations/mpi/staging.h"

namespace fusecomm::mpi {

// Make it, and call Deliver(), on a thread that is inside an MPI call.
class Transfer final : public Operation {
 public:
  enum class Mode {
    kCompare,  // Moves nothing, so that ranks only compare the label.
    kBlocking,
    kNonBlocking,
    kEarlyReturn,  // For a rank that only gives data. It is done with the buffers at once.
  };

  Transfer(const Call& call, const Signature& signature, int rank, Mode mode);

  fusecomm_status Start(fusecomm_comm* comm, fusecomm_request** request) override;
  // After it has succeeded.
  void Deliver();

  // For an all-reduce.
  void AllowFusion(uint64_t digest);

  Label label;

 private:
  Collective collective_;
  int root_;
  Reduction reduction_{FUSECOMM_UINT8, FUSECOMM_SUM};
  size_t element_bytes_ = 1;
  Staged in_;
  Staged out_;
  Buffer recv_;
  bool owns_type_ = false;
};

}  // namespace fusecomm::mpi
