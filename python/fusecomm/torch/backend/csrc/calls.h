// The C ABI's collectives on tensors. Each adds its requests to a work's state.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "work_state.h"

namespace fusecomm::pytorch {

using Tensors = std::vector<at::Tensor>;
using Counts = std::vector<size_t>;

Counts CountsOf(const Tensors& tensors);

// For send_recv. The tensor must be dense.
fusecomm_message MessageOf(const at::Tensor& tensor, bool is_send, int peer, int tag);

// `in` and `out` are dense buffers of the work's state. `counts` are by rank; none means equal
// parts.
class Calls {
 public:
  Calls(fusecomm_comm* comm, WorkState& state, std::chrono::milliseconds timeout)
      : comm_(comm),
        rank_(fusecomm_comm_rank(comm)),
        size_(fusecomm_comm_size(comm)),
        state_(state),
        timeout_(timeout) {}

  void AllReduce(const at::Tensor& in, const at::Tensor& out, const c10d::ReduceOp& op);
  void SparseAllReduce(const at::Tensor& tensor, const c10d::ReduceOp& op);
  void Reduce(const at::Tensor& in, const at::Tensor& out, const c10d::ReduceOp& op, int root);
  void ReduceScatter(const at::Tensor& in, const at::Tensor& out, const c10d::ReduceOp& op,
                     const Counts& counts = {});
  void AllGather(const at::Tensor& in, const at::Tensor& out, const Counts& counts = {});
  void Broadcast(const at::Tensor& buffer, int root);
  void Gather(const at::Tensor& in, const at::Tensor& out, int root);
  void Scatter(const at::Tensor& in, const at::Tensor& out, int root);
  void AllToAll(const at::Tensor& in, const at::Tensor& out, const Counts& sent,
                const Counts& received);
  void Barrier();
  void SendRecv(const std::vector<fusecomm_message>& messages);

 private:
  const fusecomm_call_options* Options();
  at::Tensor Widened(const at::Tensor& in);
  at::Tensor Narrowing(const at::Tensor& out);
  at::Tensor Premultiplied(const at::Tensor& in, const c10d::ReduceOp& op);
  at::Tensor Apart(const at::Tensor& in, const at::Tensor& out,
                   std::optional<int64_t> in_place_offset);
  void CheckParts(const at::Tensor& part, const at::Tensor& whole, const Counts& counts) const;

  fusecomm_comm* comm_;
  int rank_;
  int size_;
  WorkState& state_;
  std::chrono::milliseconds timeout_;
  fusecomm_call_options options_{};
};

}  // namespace fusecomm::pytorch
