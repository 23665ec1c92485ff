// Every collective on device memory: NCCL's own where it has one, and otherwise composed from its
// send and recv and our kernels.
#pragma once

#include "comm/backend/nccl/session.h"
#include "comm/core/call.h"
#include "comm/core/copy_list.h"
#include "comm/core/layout.h"
#include "comm/memory/host/reduce.h"

namespace fusecomm::nccl {

class Collectives {
 public:
  // With `reproducible`, every reduction is composed, and so has the fixed order.
  Collectives(Session& session, bool reproducible)
      : session_(session), reproducible_(reproducible) {}

  // Puts the copies, which may be null, and the call between them on the session's stream. Needs
  // the GPU to be current.
  absl::Status Enqueue(const Call& call, const CopyList* before, const CopyList* after);
  // Adds what they write, less what stays as it is.
  void ListOutputs(const Call& call, const CopyList* after, std::vector<cuda::Bytes>& outputs);

 private:
  absl::Status Copy(const CopyList* copies, cuda::Scaling scaling = {}) const;
  absl::Status Move(const Call& call);
  absl::Status Exchange(const std::byte* in, std::byte* out);
  absl::Status Barrier();
  absl::Status ReduceNatively(const Call& call, int type, int op);
  absl::Status ReduceInOrder(const Call& call, const kernels::Reduction& reduction);
  absl::StatusOr<std::byte*> Scratch();

  Session& session_;
  const bool reproducible_;
  Layout layout_;
  std::shared_ptr<std::byte> scratch_;
  std::shared_ptr<std::byte> token_;  // What a barrier reduces.
};

}  // namespace fusecomm::nccl
