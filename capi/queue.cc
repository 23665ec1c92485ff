#include "fusion/queue.h"

#include "capi/boundary.h"
#include "fusion/plan/plan.h"

using namespace fusecomm;
using namespace fusecomm::capi;

struct fusecomm_queue {
  std::shared_ptr<FusionQueue> queue;
};

fusecomm_status fusecomm_queue_create(fusecomm_comm* comm, const fusecomm_queue_options* options,
                                      fusecomm_queue** queue) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(queue);
    *queue = nullptr;
    FUSECOMM_REQUIRE(comm);
    FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_queue_options known, ReadSized(options));
    FUSECOMM_ASSIGN_OR_RETURN(const BufferLocation location,
                              LocationOf(known.memory, known.stream));
    FUSECOMM_ASSIGN_OR_RETURN(
        std::shared_ptr<FusionQueue> created,
        FusionQueue::Create(comm->comm,
                            known.bucket_bytes == 0 ? kDefaultBucketBytes : known.bucket_bytes,
                            location));
    *queue = new fusecomm_queue{std::move(created)};
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_queue_all_reduce(fusecomm_queue* queue, const void* in, void* out,
                                          size_t count, fusecomm_dtype dtype, fusecomm_op op,
                                          const fusecomm_call_options* options,
                                          fusecomm_request** request) {
  return Guarded([&] {
    if (request != nullptr) *request = nullptr;
    FUSECOMM_REQUIRE(queue);
    Call call{Collective::kAllReduce, DType{dtype}, Op{op}, 0, in, out, count};
    if (options != nullptr) FUSECOMM_RETURN_IF_ERROR(ReadCallOptions(options, call).status());
    FUSECOMM_ASSIGN_OR_RETURN(RequestPtr submitted, queue->queue->Submit(call));
    return request == nullptr ? submitted->Wait() : HandOut(std::move(submitted), request);
  });
}

fusecomm_status fusecomm_queue_flush(fusecomm_queue* queue) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(queue);
    return queue->queue->Flush();
  });
}

fusecomm_status fusecomm_queue_destroy(fusecomm_queue* queue) {
  return DestroyHandle(queue, queue != nullptr && queue->queue->comm().inherited(),
                       [&] { return queue->queue->Drain(); });
}
