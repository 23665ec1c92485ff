#include "integrations/mpi/transfer.h"

namespace fusecomm::mpi {
namespace {

Collective WithEqualParts(Collective collective) {
  using enum Collective;
  switch (collective) {
    case kReduceScatter:
      return kReduceScatterBlock;
    case kAllgatherv:
      return kAllgather;
    case kAlltoallv:
      return kAlltoall;
    case kGatherv:
      return kGather;
    case kScatterv:
      return kScatter;
    default:
      return collective;
  }
}

}  // namespace

Transfer::Transfer(const Call& call, const Signature& signature, int rank, Mode mode)
    : collective_(mode == Mode::kCompare ? WithEqualParts(call.collective) : call.collective),
      root_(call.root),
      in_(mode == Mode::kCompare ? Buffer() : call.send),
      out_(mode == Mode::kCompare ? Buffer() : call.recv),
      recv_(call.recv) {
  if (mode == Mode::kCompare) return;
  if (signature.op != Op::kNone) {
    reduction_ = *ReductionOf(signature.element, signature.op);
    element_bytes_ = signature.element.bytes;
  }
  if (mode == Mode::kEarlyReturn) in_.Separate();
  if (!call.is_in_place && in_.Overlaps(out_)) (out_.bytes() < in_.bytes() ? out_ : in_).Separate();
  in_.CopyIn(call.send);

  if (ComesFromRoot(collective_) && rank == root_ && (call.is_in_place || in_.is_separate())) {
    // The root's own part is delivered here, and is in place for fusecomm.
    out_ = in_.Part(collective_ == Collective::kBcast ? 0 : rank);
    if (!call.is_in_place) Unpack(out_.data(), call.recv);
  } else if (mode == Mode::kNonBlocking && out_.is_separate()) {
    // The program may free its datatype before the call is complete.
    owns_type_ = pmpi.Type_dup(call.recv.type, &recv_.type) == 0;
  }
}

void Transfer::AllowFusion(uint64_t digest) {
  // Alone, a null buffer is refused by name.
  if (in_.bytes() > 0 && in_.data() != nullptr && out_.data() != nullptr)
    fusable = {in_.data(), out_.data(), in_.bytes(), reduction_, digest};
}

void Transfer::Deliver() {
  out_.CopyOut(recv_);
  if (owns_type_) pmpi.Type_free(&recv_.type);
}

fusecomm_status Transfer::Start(fusecomm_comm* comm, fusecomm_request** request) {
  const fusecomm_call_options given{.struct_size = sizeof(given),
                                    .label = label.c_str(),
                                    .in_displacements = in_.offsets(),
                                    .out_displacements = out_.offsets()};
  const bool is_plain = label.empty() && in_.offsets() == nullptr && out_.offsets() == nullptr;
  const fusecomm_call_options* const options = is_plain ? nullptr : &given;
  const auto [dtype, op] = reduction_;
  std::byte* const in = in_.data();
  std::byte* const out = out_.data();
  const size_t sent = in_.part_bytes() >> std::countr_zero(element_bytes_);
  const size_t received = out_.part_bytes();

  using enum Collective;
  switch (collective_) {
    case kAllreduce:
    case kIallreduce:
      return fusecomm_all_reduce(comm, in, out, sent, dtype, op, options, request);
    case kReduce:
      return fusecomm_reduce(comm, in, out, sent, dtype, op, root_, options, request);
    case kReduceScatterBlock:
      return fusecomm_reduce_scatter(comm, in, out, sent, dtype, op, options, request);
    case kReduceScatter: {
      std::vector<size_t> counts = in_.sizes();
      for (size_t& count : counts) count /= element_bytes_;
      return fusecomm_reduce_scatterv(comm, in, out, counts.data(), dtype, op, options, request);
    }
    case kAllgather:
      return fusecomm_all_gather(comm, in, out, received, dtype, options, request);
    case kAllgatherv:
      return fusecomm_all_gatherv(comm, in, out, out_.sizes().data(), dtype, options, request);
    case kAlltoall:
      return fusecomm_alltoall(comm, in, out, received, dtype, options, request);
    case kAlltoallv:
      return fusecomm_alltoallv(comm, in, in_.sizes().data(), out, out_.sizes().data(), dtype,
                                options, request);
    case kBcast:
      return fusecomm_broadcast(comm, in, out, received, dtype, root_, options, request);
    case kGather:
      return fusecomm_gather(comm, in, out, sent, dtype, root_, options, request);
    case kGatherv:
      return fusecomm_gatherv(comm, in, sent, out, out_.sizes().data(), dtype, root_, options,
                              request);
    case kScatter:
      return fusecomm_scatter(comm, in, out, received, dtype, root_, options, request);
    case kScatterv:
      return fusecomm_scatterv(comm, in, in_.sizes().data(), out, received, dtype, root_, options,
                               request);
    case kBarrier:
    case kEnd:
      break;
  }
  return fusecomm_barrier(comm, options, request);
}

}  // namespace fusecomm::mpi
