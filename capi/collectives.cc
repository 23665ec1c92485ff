#include <cstddef>

#include "absl/container/inlined_vector.h"
#include "capi/boundary.h"

using namespace fusecomm;
using namespace fusecomm::capi;

namespace {

static_assert(sizeof(Receipt) == sizeof(fusecomm_receipt) &&
              offsetof(Receipt, source) == offsetof(fusecomm_receipt, source));

// `work` is a Call or a span of Messages.
template <typename Work>
absl::Status RunOrStart(fusecomm_comm* comm, const Work& work, const CallOptions& options,
                        fusecomm_request** request) {
  Communicator* lane = comm->comm.get();
  if (options.urgent) [[unlikely]] {
    FUSECOMM_ASSIGN_OR_RETURN(lane, comm->comm->UrgentLane(options.location.memory));
  }
  return request == nullptr ? lane->Run(work, options)
                            : HandOut(lane->Start(work, options), request);
}

fusecomm_status Submit(fusecomm_comm* comm, Call&& call, const fusecomm_call_options* given,
                       fusecomm_request** request) {
  return Guarded([&] {
    if (request != nullptr) *request = nullptr;
    FUSECOMM_REQUIRE(comm);
    if (given == nullptr) return RunOrStart(comm, call, {}, request);
    FUSECOMM_ASSIGN_OR_RETURN(const CallOptions options, ReadCallOptions(given, call));
    // A rank that has no buffer of parts may pass anything for it.
    if (call.collective != Collective::kUnevenAllToAll && HasPairwiseCounts(call.collective) &&
        call.root != comm->comm->rank())
      call.in_displacements = call.out_displacements = nullptr;
    return RunOrStart(comm, call, options, request);
  });
}

fusecomm_status SubmitUneven(fusecomm_comm* comm, Call&& call, const size_t* counts,
                             const size_t* recv_counts, const fusecomm_call_options* given,
                             fusecomm_request** request) {
  if (counts == nullptr || recv_counts == nullptr) {
    if (request != nullptr) *request = nullptr;
    return Report(Invalid(Name(call.collective), ": the counts are null"));
  }
  const size_t size = comm == nullptr ? 0 : comm->comm->size();
  call.counts = {counts, size};
  if (HasPairwiseCounts(call.collective)) call.recv_counts = {recv_counts, size};
  return Submit(comm, std::move(call), given, request);
}

// An uneven gather or scatter, in which this rank's own part has `count` elements.
fusecomm_status SubmitRooted(fusecomm_comm* comm, Call&& call, size_t count, const size_t* counts,
                             const fusecomm_call_options* given, fusecomm_request** request) {
  if (request != nullptr) *request = nullptr;
  absl::InlinedVector<size_t, 32> with_root;
  absl::InlinedVector<size_t, 32> as_root;
  const fusecomm_status status = Guarded([&] {
    FUSECOMM_REQUIRE(comm);
    const int size = comm->comm->size();
    with_root.resize(size);
    as_root.resize(size);
    if (call.root >= 0 && call.root < size) with_root[call.root] = count;
    if (call.root != comm->comm->rank()) return absl::OkStatus();
    if (counts == nullptr) return Invalid(Name(call.collective), ": the root's counts are null");
    if (counts[call.root] != count) {
      return Invalid(Name(call.collective), ": the root's own count is ", count,
                     ", but its entry in the counts is ", counts[call.root]);
    }
    as_root.assign(counts, counts + size);
    return absl::OkStatus();
  });
  if (status != FUSECOMM_OK) return status;
  if (call.collective == Collective::kUnevenScatter) with_root.swap(as_root);
  return SubmitUneven(comm, std::move(call), with_root.data(), as_root.data(), given, request);
}

// Field by field: a temporary would be copied with loads that wait for its narrower stores.
void ReadMessage(const fusecomm_message& given, Message& message) {
  message.is_send = given.is_send != 0;
  message.peer = given.peer;
  message.tag = static_cast<uint64_t>(given.tag);
  message.data = given.data;
  message.count = given.count;
  message.dtype = DType{given.dtype};
  message.receipt = reinterpret_cast<Receipt*>(given.receipt);
}

}  // namespace

fusecomm_status fusecomm_all_reduce(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                    fusecomm_dtype dtype, fusecomm_op op,
                                    const fusecomm_call_options* options,
                                    fusecomm_request** request) {
  return Submit(comm, {Collective::kAllReduce, DType{dtype}, Op{op}, 0, in, out, count}, options,
                request);
}

fusecomm_status fusecomm_reduce(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                fusecomm_dtype dtype, fusecomm_op op, int root,
                                const fusecomm_call_options* options, fusecomm_request** request) {
  return Submit(comm, {Collective::kReduce, DType{dtype}, Op{op}, root, in, out, count}, options,
                request);
}

fusecomm_status fusecomm_reduce_scatter(fusecomm_comm* comm, const void* in, void* out,
                                        size_t count, fusecomm_dtype dtype, fusecomm_op op,
                                        const fusecomm_call_options* options,
                                        fusecomm_request** request) {
  return Submit(comm, {Collective::kReduceScatter, DType{dtype}, Op{op}, 0, in, out, count},
                options, request);
}

fusecomm_status fusecomm_reduce_scatterv(fusecomm_comm* comm, const void* in, void* out,
                                         const size_t* counts, fusecomm_dtype dtype, fusecomm_op op,
                                         const fusecomm_call_options* options,
                                         fusecomm_request** request) {
  return SubmitUneven(comm, {Collective::kReduceScatter, DType{dtype}, Op{op}, 0, in, out}, counts,
                      counts, options, request);
}

fusecomm_status fusecomm_all_gather(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                    fusecomm_dtype dtype, const fusecomm_call_options* options,
                                    fusecomm_request** request) {
  return Submit(comm, {Collective::kAllGather, DType{dtype}, {}, 0, in, out, count}, options,
                request);
}

fusecomm_status fusecomm_all_gatherv(fusecomm_comm* comm, const void* in, void* out,
                                     const size_t* counts, fusecomm_dtype dtype,
                                     const fusecomm_call_options* options,
                                     fusecomm_request** request) {
  return SubmitUneven(comm, {Collective::kAllGather, DType{dtype}, {}, 0, in, out}, counts, counts,
                      options, request);
}

fusecomm_status fusecomm_broadcast(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                   fusecomm_dtype dtype, int root,
                                   const fusecomm_call_options* options,
                                   fusecomm_request** request) {
  return Submit(comm, {Collective::kBroadcast, DType{dtype}, {}, root, in, out, count}, options,
                request);
}

fusecomm_status fusecomm_gather(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                fusecomm_dtype dtype, int root,
                                const fusecomm_call_options* options, fusecomm_request** request) {
  return Submit(comm, {Collective::kGather, DType{dtype}, {}, root, in, out, count}, options,
                request);
}

fusecomm_status fusecomm_gatherv(fusecomm_comm* comm, const void* in, size_t count, void* out,
                                 const size_t* counts, fusecomm_dtype dtype, int root,
                                 const fusecomm_call_options* options, fusecomm_request** request) {
  return SubmitRooted(comm, {Collective::kUnevenGather, DType{dtype}, {}, root, in, out}, count,
                      counts, options, request);
}

fusecomm_status fusecomm_scatterv(fusecomm_comm* comm, const void* in, const size_t* counts,
                                  void* out, size_t count, fusecomm_dtype dtype, int root,
                                  const fusecomm_call_options* options,
                                  fusecomm_request** request) {
  return SubmitRooted(comm, {Collective::kUnevenScatter, DType{dtype}, {}, root, in, out}, count,
                      counts, options, request);
}

fusecomm_status fusecomm_scatter(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                 fusecomm_dtype dtype, int root,
                                 const fusecomm_call_options* options, fusecomm_request** request) {
  return Submit(comm, {Collective::kScatter, DType{dtype}, {}, root, in, out, count}, options,
                request);
}

fusecomm_status fusecomm_alltoall(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                  fusecomm_dtype dtype, const fusecomm_call_options* options,
                                  fusecomm_request** request) {
  return Submit(comm, {Collective::kAllToAll, DType{dtype}, {}, 0, in, out, count}, options,
                request);
}

fusecomm_status fusecomm_alltoallv(fusecomm_comm* comm, const void* in, const size_t* send_counts,
                                   void* out, const size_t* recv_counts, fusecomm_dtype dtype,
                                   const fusecomm_call_options* options,
                                   fusecomm_request** request) {
  return SubmitUneven(comm, {Collective::kUnevenAllToAll, DType{dtype}, {}, 0, in, out},
                      send_counts, recv_counts, options, request);
}

fusecomm_status fusecomm_barrier(fusecomm_comm* comm, const fusecomm_call_options* options,
                                 fusecomm_request** request) {
  return Submit(comm, {Collective::kBarrier}, options, request);
}

fusecomm_status fusecomm_send(fusecomm_comm* comm, const void* data, size_t count,
                              fusecomm_dtype dtype, int peer, int64_t tag,
                              const fusecomm_call_options* options, fusecomm_request** request) {
  const fusecomm_message message{1, peer, tag, const_cast<void*>(data), count, dtype, nullptr};
  return fusecomm_send_recv(comm, &message, 1, options, request);
}

fusecomm_status fusecomm_recv(fusecomm_comm* comm, void* data, size_t count, fusecomm_dtype dtype,
                              int peer, int64_t tag, fusecomm_receipt* receipt,
                              const fusecomm_call_options* options, fusecomm_request** request) {
  const fusecomm_message message{0, peer, tag, data, count, dtype, receipt};
  return fusecomm_send_recv(comm, &message, 1, options, request);
}

fusecomm_status fusecomm_send_recv(fusecomm_comm* comm, const fusecomm_message* messages,
                                   size_t count, const fusecomm_call_options* options,
                                   fusecomm_request** request) {
  return Guarded([&] {
    if (request != nullptr) *request = nullptr;
    FUSECOMM_REQUIRE(comm);
    if (count > 0) FUSECOMM_REQUIRE(messages);
    absl::InlinedVector<Message, 2> copies;
    copies.reserve(count);
    for (const fusecomm_message& given : std::span(messages, count)) {
      if (given.tag < 0) return Invalid("the tag is ", given.tag, "; it must not be negative");
      ReadMessage(given, copies.emplace_back());
    }
    const std::span<const Message> batch(copies.data(), count);
    if (options == nullptr) return RunOrStart(comm, batch, {}, request);
    Call extras;
    FUSECOMM_ASSIGN_OR_RETURN(const CallOptions known, ReadCallOptions(options, extras));
    if (extras.scale != 1) return Invalid("a scale applies only to reductions");
    return RunOrStart(comm, batch, known, request);
  });
}
