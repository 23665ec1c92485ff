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
  return request == nullptr ? comm->comm->Run(work, options)
                            : HandOut(comm->comm->Start(work, options), request);
}

fusecomm_status Submit(fusecomm_comm* comm, Call&& call, const fusecomm_call_options* given,
                       fusecomm_request** request) {
  return Guarded([&] {
    if (request != nullptr) *request = nullptr;
    FUSECOMM_REQUIRE(comm);
    if (given == nullptr) return RunOrStart(comm, call, {}, request);
    FUSECOMM_ASSIGN_OR_RETURN(const CallOptions options, ReadCallOptions(given, call));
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
  if (call.collective == Collective::kUnevenAllToAll) call.recv_counts = {recv_counts, size};
  return Submit(comm, std::move(call), given, request);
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
